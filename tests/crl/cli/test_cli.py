import re
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from crl.cli import app
from crl.reproduce.catalog import EXPERIMENTS


def crl(*words):
    return CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "200"})


def test_help_names_every_experiment_without_loading_torch():
    assert all(name in crl("reproduce", "--help").output for name in EXPERIMENTS)
    program = "import sys, crl.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["reproduce", "figure"], "Choose from: parameters"),
        (["reproduce", "spare", "--system", "bounce"], "does not use the system 'bounce'"),
        (["reproduce", "ball-drops", "--data", "absent"], "Point --data"),
        (["demo", "-o", __file__], "Cannot write to"),
        (["demo", "-o", ".", "--device", "gpu"], 'device must be "cpu", "cuda"'),
    ],
)
def test_bad_arguments(words, message):
    result = crl(*words)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.slow
def test_demo(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "crl.reproduce.demo._SETTINGS", {"max_steps": 500, "n_restarts": 1, "kind": "one_step"}
    )
    result = crl("demo", "-o", tmp_path)
    mcc, f1 = map(float, re.search(r"MCC ([\d.]+), and F1 ([\d.]+)", result.output).groups())
    assert mcc > 0.95
    assert f1 > 0.9
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_reproduce_prints_the_committed_results_beside_the_published_ones(root, tmp_path):
    shutil.copy(root / "bench" / "results" / "sample-efficiency.csv", tmp_path)
    result = crl("reproduce", "sample-efficiency", "-o", tmp_path)
    assert "published (400)" in result.output
    assert re.search(r"^mcc .* 0\.622 ", result.output, re.MULTILINE)

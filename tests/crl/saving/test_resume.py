import itertools
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from crl import training
from crl.cli import app
from crl.saving import journal

from .fits import answers, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("kind", "steps", "settings"),
    [("parameters", 24, {}), ("parameters", 40, {"recipe": "paper"}), ("mixing", 36, {})],
    ids=str,
)
def test_interrupted_again_and_again_it_reaches_the_same_bits(kind, steps, settings, tmp_path, monkeypatch):
    expected, descend, calls = answers(fit(kind, steps, settings)), training._descend, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) % 17 == 0:
            raise KeyboardInterrupt
        return descend(*arguments)

    monkeypatch.setattr(journal, "SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(training, "_descend", interrupted)
    for attempt in range(50):  # noqa: B007
        try:
            model = fit(kind, steps, settings, checkpoint=tmp_path / "checkpoint")
            break
        except KeyboardInterrupt:
            pass
    assert attempt >= 2
    np.testing.assert_equal(answers(model), expected)
    with pytest.raises(ValueError, match="no checkpoint of this data, these settings"):
        fit(kind, steps + 1, settings, checkpoint=tmp_path / "checkpoint")


@pytest.mark.slow
def test_the_command_survives_ctrl_c_and_kill(tmp_path, monkeypatch):
    def crl(*words):
        return CliRunner().invoke(app, list(words))

    monkeypatch.chdir(tmp_path)
    crl("simulate", "regimes", "-o", "x.csv", "-n", "3", "--steps", "40")
    command = ["mixing", "--regime", "a=x_regime_0.csv", "--regime", "b=x_regime_1.csv", "--on", "x.csv"]
    command += ["--restarts", "1", "--max-steps", "90"]
    checkpoint = tmp_path / "run" / "checkpoint.safetensors"
    for sent, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0
        with subprocess.Popen(
            [sys.executable, "-m", "crl", *command, "-o", "run", "--resume"],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while process.poll() is None and not (
                checkpoint.exists() and checkpoint.stat().st_mtime_ns > before
            ):
                time.sleep(0.01)
            process.send_signal(sent)
        assert process.returncode == code
    assert "--resume" in crl(*command, "-o", "run").output
    assert crl(*command, "-o", "run", "--resume").exit_code == crl(*command, "-o", "whole").exit_code == 0
    assert (tmp_path / "run" / "mixing.csv").read_text() == (tmp_path / "whole" / "mixing.csv").read_text()
    assert not checkpoint.exists()

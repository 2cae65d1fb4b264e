import re
import runpy
import subprocess
import sys

import pytest


@pytest.fixture
def learn(root, tmp_path):
    script = root / "examples" / "learn_graph.py"
    return lambda *words: subprocess.run(
        [sys.executable, script, *words], capture_output=True, text=True, cwd=tmp_path
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "was not found"),
        ("a\n" + "1\n2\n" * 9, "at least two channels"),
        ("a,b\n" + "1,2\n2,1\n" * 3, "has 6 frames, and each needs 8"),
    ],
)
def test_a_bad_file_gives_its_cause_and_no_traceback(root, tmp_path, monkeypatch, text, message):
    if text:
        (tmp_path / "x.csv").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(root / "examples")
    monkeypatch.setattr(sys, "argv", ["learn_graph.py", "x.csv"])
    with pytest.raises(SystemExit, match=f"^Cannot use x.csv: .*{message}"):
        runpy.run_path(root / "examples" / "learn_graph.py", run_name="__main__")


@pytest.mark.slow
def test_it_recovers_the_simulated_graph(learn, tmp_path):
    assert "9 of the 9 true edges, 0 false" in learn("--steps", "3000").stdout
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_predicts_walking_with_a_sparse_graph(learn, recordings):
    text = learn(recordings / "cmu-mocap" / "walk_joints.csv", "--steps", "1500").stdout
    assert float(re.search(r"error: ([\d.]+) times", text)[1]) < 0.6
    assert float(re.search(r"([\d.]+) of 132 possible", text)[1]) < 132 / 4

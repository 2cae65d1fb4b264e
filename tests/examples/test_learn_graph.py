import re
import runpy
import subprocess
import sys

import pytest
import torch

CLEAN = "trial,frame,a,b\n" + "".join(f"{n // 9},{n},{n * n / 4},{-n / 2}\n" for n in range(18))


@pytest.fixture
def read(root, tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "recording.csv").write_bytes(text.encode(encoding))
        return runpy.run_path(root / "examples" / "recordings.py")["read_csv"](path, 8)

    return read


@pytest.fixture
def learn(root, tmp_path):
    script = root / "examples" / "learn_graph.py"
    return lambda *words: subprocess.run(
        [sys.executable, script, *words], capture_output=True, text=True, cwd=tmp_path
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("My walks\n\n" + CLEAN.replace("trial", "Trial") + "\n,,,\n", "utf-8"),
        (CLEAN.replace("\n", ",checked\n"), "utf-8"),
    ],
    ids=["BOM and CRLF", "decimal commas", "tabs", "title and blank rows", "remarks"],
)
def test_other_ways_to_save_a_file_read_alike(read, text, encoding):
    found = read(text, encoding)
    assert found.channels == ["a", "b"]
    torch.testing.assert_close(found.trials, read(CLEAN).trials)
    assert found.trials[1][0].tolist() == [20.25, -4.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        (CLEAN.partition("\n")[2], "needs a header"),
        (CLEAN.replace("2.25", "NaN"), "line 5 has 'NaN' for a"),
        (CLEAN + "1,18,3\n", "line 20 has 3 cells"),
        (CLEAN + "2,18,3,4\n", "trial 2 has 1 frames"),
    ],
    ids=["empty", "no header", "NaN", "cut short", "short trial"],
)
def test_a_bad_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_missing_file_gives_no_traceback(learn):
    done = learn("absent.csv")
    assert done.returncode == 1
    assert done.stderr.startswith("Cannot use absent.csv")


@pytest.mark.slow
def test_it_recovers_the_simulated_graph(learn, tmp_path):
    assert "9 of the 9 true edges, 0 false" in learn().stdout
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_predicts_walking_with_a_sparse_graph(learn, recordings):
    text = learn(recordings / "cmu-mocap" / "walk_joints.csv").stdout
    assert float(re.search(r"error: ([\d.]+) times", text)[1]) < 0.6
    assert float(re.search(r"([\d.]+) of 132 possible", text)[1]) < 132 / 4

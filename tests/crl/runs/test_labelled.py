"""`crl mixing` on one long recording, with a column of labels, a table of intervals, or neither."""

import shlex

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from crl.cli import app

from ..mechanisms.sensors import ORDER, person

QUICK = "--restarts 1 --max-steps 3"


def table(seed):
    x, labels = person(seed, frames=150)
    return pd.DataFrame(x, columns=["x", "y", "z"]).assign(time=np.arange(len(x)) / 50, Activity=labels)


def run(line):
    return CliRunner().invoke(app, shlex.split(line))


@pytest.fixture(autouse=True)
def _recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(0).to_csv("day.csv", index=False)


def leaders(folder):
    return pd.read_csv(f"{folder}/mixing.csv")[sorted(set(ORDER))].idxmax(axis=1)


def test_a_column_of_labels_with_gaps_and_other_spellings(tmp_path):
    day, new = table(0), table(1)
    day.loc[::7, "Activity"] = day["Activity"].str.upper() + " "
    day.loc[100:140, "Activity"], day.loc[400:420, "Activity"] = None, "0"
    day.loc[700:800, "z"] = np.nan
    day.rename(columns={"x": "<i>x"}).to_csv("day.csv", index=False)
    new.rename(columns={"x": "<i>x"}).drop(columns="y").to_csv("new.csv", index=False)
    result = run(f"mixing day.csv --label activity --unlabelled 0 --encoder identity -o run {QUICK}")
    assert result.exit_code == 0, result.output
    assert np.mean(leaders("run") == table(0)["Activity"]) > 0.95
    segments = pd.read_csv("run/segments.csv")
    assert segments.query("end - start > 1")["regime"].tolist() == ORDER
    assert (segments["end"].iloc[-1], segments["end_frame"].iloc[-1]) == (24, 1200)
    report = (tmp_path / "run" / "report.html").read_text()
    assert all(text in report for text in ("confusion matrix", "<td>LDA</td>", "depends on &lt;i&gt;x"))

    result = run("apply run new.csv -o new")
    assert "Went on without columns where they are missing: new (y)" in result.output
    assert np.mean(leaders("new") == new["Activity"]) > 0.85

    table(0).rename(columns={"x": "<i>x"})[:333].to_csv("start.csv", index=False)
    for name in ("day", "start"):
        assert run(f"apply run {name}.csv -o live-{name} --causal").exit_code == 0
    whole, start = (pd.read_csv(f"live-{name}/mixing.csv")["sit"] for name in ("day", "start"))
    np.testing.assert_allclose(whole[:333], start, atol=1e-4)
    assert "--causal" in (tmp_path / "live-day" / "report.html").read_text()


def test_intervals_in_seconds_clock_times_or_rows_give_what_the_column_gives(tmp_path):
    files = {
        "seconds": "Notes of Monday\n\nStart (s);End (s);Label\n"
        + "".join(f"{3 * n},0;{3 * n + 3},0;{name}\n" for n, name in enumerate(ORDER)),
        "clock": "file,from,to,activity\n"
        + "".join(f"day.csv,0:00:{3 * n:02},0:00:{3 * n + 3:02},{name}\n" for n, name in enumerate(ORDER)),
        "rows": "start_frame,end_frame,regime\n"
        + "".join(f"{150 * n},{150 * n + 150},{name}\n" for n, name in enumerate(ORDER)),
    }
    assert run(f"mixing --on day.csv --label Activity -o column {QUICK}").exit_code == 0
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
        result = run(f"mixing day.csv --intervals {name}.csv -o {name} {QUICK}")
        assert result.exit_code == 0, result.output
        assert (tmp_path / name / "mixing.csv").read_text() == (
            tmp_path / "column" / "mixing.csv"
        ).read_text()


def test_no_labels():
    result = run(f"mixing day.csv --n-regimes 4 -o run {QUICK}")
    assert result.exit_code == 0, result.output
    found = pd.read_csv("run/segments.csv", dtype=str).astype({"start": float, "end": float})
    assert found.query("end - start > 1")["regime"].tolist() == list("01231032")


@pytest.mark.parametrize(
    ("options", "intervals", "message"),
    [
        ("day.csv", "", "one of --regime, --label"),
        ("day.csv --label Activity --n-regimes 2", "", "one of --regime, --label"),
        ("--label Activity", "", "Name the recordings"),
        ("day.csv --label posture", "", "no column 'posture'"),
        ("day.csv --label x", "", "there are 1,200"),
        ("day.csv --label Activity --jump-rate 2", "", "jump_rate must be"),
        ("day.csv --intervals i.csv", "a,b,regime\n0,1,x\n1,2,y\n", "needs start and end"),
        ("day.csv --intervals i.csv", "start,end,regime\n0,600,x\n600,1200,y\n", "start_frame and end_frame"),
        ("day.csv --intervals i.csv", "start,end,regime\n0,9,x\n8,20,y\n", "overlaps 'x'"),
        ("day.csv --intervals i.csv", "start,end,regime\n0,9,x\n20,9,y\n", "line 3"),
        ("day.csv --intervals i.csv", "start,end,regime\nat 0,9,x\n9,12,y\n12,20,x\n", "line 2"),
        ("day.csv --intervals i.csv", "file,start,end,regime\nday,0,9,x\nnight,9,20,y\n", "'night'"),
    ],
)
def test_mistakes_are_named(options, intervals, message, tmp_path):
    (tmp_path / "i.csv").write_text(intervals)
    result = run(f"mixing {options} -o run {QUICK}")
    assert (result.exit_code, message in " ".join(result.output.split())) == (2, True), result.output

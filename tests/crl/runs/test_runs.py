"""The commands that take a user's files, and the tutorials."""

import html
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from crl import io, load, metrics
from crl.cli import app
from crl.systems import simulate
from crl.training.step import Step

QUICK = "--restarts 1 --max-steps 3"
NASTY = "=1+<img src=x onerror=alert(1)>$\\x$[bold]\x1b"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def crl(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), env={"COLUMNS": "200"}, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def follow(tutorial, shortcut):
    for block in re.findall(r"```console\n(.*?)```", tutorial.read_text(), re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            crl(line.removeprefix("crl ") + f" {shortcut}" * (line.split()[1] in ("params", "mixing")))


@pytest.mark.slow
def test_the_tutorial_on_parameters(root):
    follow(root / "docs" / "tutorial-parameters.md", "--restarts 1 --max-steps 150")
    found, true = pd.read_csv("run/parameters.csv"), pd.read_csv("truth.csv")
    assert list(found) == [
        "recording",
        "parameter_0",
        "parameter_1",
        "parameter_0_std",
        "parameter_1_std",
        "misfit",
        "outside",
    ]
    assert found["recording"].tolist() == [f"sites:{n}" for n in range(500)]
    assert metrics.pearson_mcc(true.iloc[:, 1:].rank(), found.iloc[:, 1:3].rank()) > 0.9
    assert len(pd.read_csv("new/parameters.csv")) == 10


@pytest.mark.slow
def test_the_tutorial_on_gait(root, recordings):
    Path("cmu-mocap").symlink_to(recordings / "cmu-mocap")
    follow(root / "docs" / "tutorial-mixing.md", "--restarts 1 --max-steps 600")
    table = pd.read_csv("gait/mixing.csv")
    assert list(table) == ["recording", "frame", "time", "walk", "run", "walk_std", "run_std", "outside"]
    assert table["frame"].tolist() == list(range(len(io.read_amc("cmu-mocap/127_04.amc").values)))
    np.testing.assert_allclose(table["time"], table["frame"] / 120, atol=1e-8)
    np.testing.assert_allclose(table["walk"] + table["run"], 1, atol=1e-7)
    assert table["run"][200] < 0.3 < 0.8 < table["run"].iloc[-1]
    assert table["outside"][:100].all()
    assert table["outside"][240:].mean() < 0.2
    assert "starts as walk, and turns to run" in Path("gait/report.html").read_text()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet", "npz", "h5", "mat"])
def test_a_simulation_reads_back(suffix):
    crl(f"simulate motor -o m.{suffix} -n 3 --steps 8")
    data, runs = io.read(f"m.{suffix}"), simulate("motor", 3, n_steps=8)
    order = [data.columns.index(name) for name in runs.token_names]
    np.testing.assert_allclose(np.array(data.X)[..., order], runs.states, rtol=1e-6)
    np.testing.assert_allclose(data.inputs, runs.inputs, rtol=1e-6)
    assert "--overwrite" in crl(f"simulate motor -o m.{suffix}", 2)


def test_edges_are_forbidden_and_required_by_their_columns_names():
    crl("simulate motor -o m.csv -n 8 --steps 20")
    edges = "--forbid current=load_speed --require 'input_0 = shaft_torque'"
    crl(f"params m.csv -o run --lag 1 {QUICK} {edges}")
    data = io.read("m.csv")
    graphs, place = load("run").local_graphs(data.X, data.inputs), data.token_names.index
    assert not graphs[..., place("load_speed"), place("current")].any()
    assert graphs[..., place("shaft_torque"), -1].all()
    assert "SOURCE=TARGET" in crl("params m.csv -o other --forbid current", 2)
    assert "'curent'" in crl("params m.csv -o other --forbid curent=load_speed", 2)

    crl("simulate regimes -o r.csv -n 4 --steps 30")
    line = f"mixing --regime a=r_regime_0.csv --regime b=r_regime_1.csv --on r.csv {QUICK} --forbid x0=x1"
    assert "--encoder identity" in crl(f"{line} -o learnt", 2)
    crl(f"{line} -o columns --encoder identity --gates state")
    assert not load("columns").graphs()[:, 1, [0, 4]].any()


def test_objects_from_a_table_equal_those_of_an_array():
    hint = crl("simulate springs -o s.csv -n 3").split("Read it with:")[1]
    crl("simulate springs -o s.npz -n 3")
    table, array = (
        re.search("Columns.*\nObjects.*", crl(f"inspect {words}"))[0] for words in (f"s.csv {hint}", "s.npz")
    )
    assert table == array


@pytest.mark.parametrize("kind", ["parameters", "mixing"])
def test_names_stay_text_and_the_report_repeats_the_run(kind):
    rng = np.random.default_rng(0)
    names = [f"{NASTY}{n}.csv" for n in range(4)]
    for name in names:
        pd.DataFrame(rng.normal(size=(40, 2)), columns=[NASTY, "@b"]).to_csv(name, index=False)
    words = ["params", *names, "--n-params", "1"]
    if kind == "mixing":
        words = [
            "mixing",
            "--regime",
            f"+<b>$={names[0]}",
            "--regime",
            f"@b={names[1]}",
            "--on",
            names[2],
        ]
    assert "\x1b" not in crl(f"{shlex.join(words)} -o run {QUICK}")

    page, tags = Path("run/report.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert html.escape(NASTY) in page
    assert all(a["src"].startswith("data:") and "onerror" not in a for tag, a in tags if tag == "img")
    table = pd.read_csv(f"run/{kind}.csv")
    assert not any(text.startswith(tuple("=+-@")) for text in (*table.columns, *table["recording"]))

    command = html.unescape(re.search("<pre>crl (.*)</pre>", page)[1])
    assert "--overwrite" in crl(command, 2)
    assert "nothing to resume" in crl(f"{command} --resume")
    Path(f"run/{kind}.csv").unlink()
    crl(f"{command} --overwrite")
    pd.testing.assert_frame_equal(pd.read_csv(f"run/{kind}.csv"), table)
    assert "holds a fitted run" in crl(f"apply run {shlex.quote(names[0])} -o run --overwrite", 2)


def test_a_diverged_fit_says_so_and_has_its_own_exit_code(monkeypatch):
    crl("simulate local_particle -o x.npy -n 8")
    monkeypatch.setattr(Step, "take", lambda *_: False)
    crl("params x.npy -o run --restarts 1", 3)
    assert "Training stopped early" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.csv", "absent.csv was not found"),
        ("inspect x.csv --time clock", "no column 'clock'"),
        ("inspect x.csv --columns x,z", "no column 'z'"),
        ("inspect x.csv --rate -1", "rate must be a positive"),
        ("inspect x.csv --object a=x,y --object b=vx", "a has 2, b has 1"),
        ("params x.csv -o run", "takes at least 5, and there are 3"),
        ("params x.csv -o run --device tpu", "device must be"),
        ("mixing --regime x.csv --on x.csv -o run", "NAME=FILES"),
        ("mixing --regime a=x.csv --on x.csv -o run", "2 to 64 regimes"),
        ("mixing --regime a=x.csv --regime b=. --on x.csv -o run", "in two regimes"),
        ("mixing --regime a=x.csv --regime time=x.csv --on x.csv -o run", "Rename the regime"),
        ("apply . x.csv -o run", "lacks run.json"),
        ("simulate pendulum -o p.csv", "Choose from"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(line, message):
    crl("simulate local_particle -o x.csv -n 3")
    assert message in crl(line, 2)
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_tutorial_on_measured_curves(root, recordings):
    Path("Theoph.csv").symlink_to(recordings / "pharmacokinetics" / "Theoph.csv")
    follow(root / "docs" / "tutorial-curves.md", "")
    table, report = pd.read_csv("theoph/parameters.csv"), Path("theoph/report.html").read_text()
    assert table[["recording", "Dose", "Wt"]].iloc[0].tolist() == ["Theoph:1", 4.02, 79.6]
    assert not table["outside"].any()
    assert "The fit can be trusted" in report
    assert "PCA with 2 components" in report
    assert "Frames: 11 a recording" in report


def test_doses_in_rows_of_their_own_mixed_schedules_and_labels_reach_the_table():
    rng, rows = np.random.default_rng(0), []
    for subject in range(8):
        label = [NASTY, "placebo"][subject % 2]
        rows += [(subject, time, np.nan, 50, label) for time in (0, 2)]
        rows += [
            (subject, time, rng.uniform(1, 2), 0, label)
            for time in ([0, 1, 2, 5, 24], [0.5, 3, 12])[subject % 2]
        ]
    table = pd.DataFrame(rows, columns=["subject", "time (h)", "conc", "amount", "arm"])
    table.sort_values(["subject", "time (h)"], kind="stable").to_csv("pk.csv", index=False)
    assert "as they were recorded" in crl("inspect pk.csv --inputs amount")
    assert "Frames: 5 to 7" in crl(
        f"params pk.csv --inputs amount --n-params 1 --log-scale conc -o run {QUICK}"
    )
    crl("apply run pk.csv -o new")
    fitted, applied = (pd.read_csv(f"{folder}/parameters.csv") for folder in ("run", "new"))
    pd.testing.assert_frame_equal(fitted, applied)
    assert [arm[:3] for arm in fitted["arm"]] == ["'=1", "pla"] * 4
    assert load("run")._model.units.events.all()


def test_apply_marks_noise_as_outside():
    crl("simulate dual_particle -o d.npz -n 40")
    crl("params d.npz -o run --restarts 1 --max-steps 30")
    data = io.read("d.npz")
    noise = np.random.default_rng(0).normal(size=(4, 24, 8))
    np.savez("noise.npz", states=noise, columns=data.columns, time=data.times[0])
    assert "Do not rely on the values of 4 of the 4" in crl("apply run noise.npz -o new")
    table = pd.read_csv("new/parameters.csv")
    assert table["outside"].all()
    assert (table.filter(like="_std") >= 1).all(axis=None)
    assert 'class="good"' not in Path("new/report.html").read_text()

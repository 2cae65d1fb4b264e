"""A command replaces only files that it wrote itself, all of them or none, under a lock."""

import errno
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from matplotlib.figure import Figure
from typer.testing import CliRunner

from crl import load
from crl.cli import app
from crl.runs import commands, settings
from crl.runs.figures import Picture
from crl.storage.locking import locked

SAMPLES = Path(__file__).parents[1] / "samples"
QUICK = "--restarts 1 --max-steps 1 --lag 1"
PARAMS = f"params alice.csv --n-params 1 {QUICK}"
MIXING = f"mixing --regime a=alice.csv --regime b=bob.csv --on carol.csv {QUICK}"
RUN = {"parameters.csv", "report.html", "model.safetensors", "run.json"}


def crl(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), env={"COLUMNS": "200"}, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern) if path.is_file()}


def record(path, seed):
    x = np.random.default_rng(seed).normal(size=48).cumsum()
    pd.DataFrame({"trial": np.repeat(range(4), 12), "x": x}).to_csv(path, index=False)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Recordings, a run and its answer for one of them. Drawing would take most of the time."""
    with pytest.MonkeyPatch.context() as patch:
        for name, nothing in {"fits": (None, ""), "effects": (None, ""), "details": []}.items():
            patch.setattr(f"crl.runs.parameter_plots.{name}", lambda *_, nothing=nothing: nothing)
        patch.setattr("crl.runs.mixing_plots.to_picture", lambda _: Picture("", 1))
        with pytest.MonkeyPatch.context() as place:
            place.chdir(folder := tmp_path_factory.mktemp("study"))
            for seed, name in enumerate(["alice", "bob", "carol"]):
                record(f"{name}.csv", seed)
            crl(f"{PARAMS} -o run")
            crl("apply run bob.csv -o out")
        yield folder


@pytest.fixture(autouse=True)
def _in_a_copy(study, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(study, tmp_path / "study"))


@pytest.fixture
def quick_demo(monkeypatch):
    def run(seed, device):
        names = ("parameters", "graph", "interventions", "training")
        return {f"{name}.png": Figure((1 + seed, 1)) for name in names}

    monkeypatch.setattr("crl.reproduce.demo.run", run)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        *((f"{PARAMS} -o mine --overwrite", name) for name in (*sorted(RUN), "checkpoint.safetensors")),
        (f"{PARAMS} -o mine --resume", "run.json"),
        (f"{MIXING} -o mine --overwrite", "mixing.csv"),
        ("apply run bob.csv -o mine --overwrite", "report.html"),
        ("simulate regimes -o mine/x.csv --overwrite", "x_regime_2.csv"),
        ("simulate motor -o mine/x.csv --truth mine/t.csv --overwrite", "t.csv"),
        ("demo -o mine", "graph.png"),
    ],
)
def test_a_users_file_in_the_way_is_named_and_kept(line, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("my work")
    assert f"{name} was not written by this command" in crl(line, 2)
    assert contents("mine") == {name: b"my work"}


def test_an_edited_table_and_a_model_saved_from_python_are_the_users():
    with open("out/parameters.csv", "a") as table:
        table.write("by hand,1,1\n")
    assert "parameters.csv was not written" in crl("apply run bob.csv -o out --overwrite", 2)
    Path("mine").mkdir()
    load("run").save("mine/model.safetensors")
    assert "model.safetensors was not written" in crl(f"{PARAMS} -o mine --overwrite", 2)


def test_overwriting_removes_the_old_table_and_nothing_else():
    mine = dict.fromkeys([".report.2024.html", ".run.1.json", "notes.txt"], b"my work")
    for name, text in mine.items():
        Path("run", name).write_bytes(text)
    Path("run/report.html").chmod(0o600)
    crl(f"{MIXING} -o run --overwrite")
    assert set(contents("run", "[!.]*")) == RUN - {"parameters.csv"} | {
        "mixing.csv",
        "segments.csv",
        "notes.txt",
    }
    assert mine.items() <= contents("run").items()
    assert Path("run/report.html").stat().st_mode & 0o777 == 0o600

    before = contents("run")
    assert "nothing to resume" in crl(f"{MIXING} -o run --resume")
    assert "other recordings" in crl(f"{MIXING} --on bob.csv -o run --resume", 2)
    assert "other recordings" in crl(f"{MIXING} --active b --active a -o run --resume", 2)
    assert "among the recordings" in crl("params run/mixing.csv --n-params 1 -o run --overwrite", 2)
    assert contents("run") == before


def test_recordings_named_like_a_result_outlive_the_run():
    crl("simulate predator_prey -o out/mixing.csv -n 4 --steps 8")
    recordings = Path("out/mixing.csv").read_bytes()
    crl(f"params out/mixing.csv --n-params 1 {QUICK} -o out --overwrite")
    assert Path("out/mixing.csv").read_bytes() == recordings
    assert pd.read_csv("out/parameters.csv")["recording"].tolist() == [f"mixing:{n}" for n in range(4)]


def test_a_file_that_comes_during_the_command_is_kept(monkeypatch):
    def read(*arguments, **options):
        Path("new/report.html").write_text("my work")
        return original(*arguments, **options)

    original = commands.read
    monkeypatch.setattr(commands, "read", read)
    assert "report.html was not written" in crl("apply run bob.csv -o new", 2)
    assert contents("new") == {"report.html": b"my work"}


def test_resume_accepts_only_the_same_recordings_and_options():
    before = contents("run")
    assert "nothing to resume" in crl(f"{PARAMS.replace('alice', './alice')} -o run/ --resume")
    assert "other recordings or options" in crl(f"{PARAMS} --seed 1 -o run --resume", 2)
    assert "holds a run already" in crl(f"{PARAMS} -o out --resume", 2)
    Path("run/parameters.csv").unlink()
    crl(f"{PARAMS} -o run --resume")
    assert Path("run/parameters.csv").read_bytes() == before["parameters.csv"]
    record("alice.csv", 7)
    assert "other recordings or options" in crl(f"{PARAMS} -o run --resume", 2)


def test_a_stored_run_without_receipts_or_fingerprint_is_kept_until_it_is_overwritten():
    shutil.copytree(SAMPLES / "version-1" / "parameters", "old")
    shutil.copy(SAMPLES / "parameters.csv", ".")
    line = "params parameters.csv --n-params 1 --lag 2 --restarts 1 --max-steps 20 -o old --resume"
    shutil.copy("run/report.html", "old")
    before, table = contents("old"), pd.read_csv("parameters.csv")
    table.assign(x=table["x"] ** 2).to_csv("parameters.csv", index=False)  # The model gives the same table.
    assert "does not record what it was fitted to" in crl(line, 2)
    assert contents("old") == before
    crl(f"{PARAMS} -o old --overwrite")
    assert Path("old/parameters.csv").read_bytes() == Path("run/parameters.csv").read_bytes()


def test_the_report_of_apply_names_no_training_file():
    report = Path("out/report.html").read_text()
    assert "crl apply run bob.csv" in report
    assert "alice" not in report


@pytest.mark.parametrize(
    ("first", "second", "folder"),
    [
        (None, f"params bob.csv --n-params 1 {QUICK} -o run --overwrite", "run"),
        (None, "apply run carol.csv -o out --overwrite", "out"),
        ("simulate motor -n 2 -o s/x.npz --truth s/t.csv", "{} --seed 1 --overwrite", "s"),
        ("demo -o pictures", "{} --seed 1", "pictures"),
    ],
)
def test_a_full_disk_keeps_all_earlier_results(first, second, folder, quick_demo, monkeypatch):
    def fsync(descriptor):
        """The second result does not fit."""
        drafts = sorted(Path(folder).glob(".[!.]*.crl-new.*"))
        if len(drafts) > 1 and os.path.samestat(os.fstat(descriptor), drafts[1].stat()):
            raise OSError(errno.ENOSPC, "No space left on device")

    if first:
        crl(first)
    before, names = contents(folder, "[!.]*"), set(contents(folder))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert f"Cannot write to {folder}" in crl(second.format(first), 2)
    assert before.items() <= contents(folder).items()
    assert set(contents(folder)) - {"checkpoint.safetensors"} == names
    crl(second.format(first))
    assert all(contents(folder)[name] != old for name, old in before.items())


@pytest.mark.parametrize(
    ("line", "path"),
    [
        (f"{PARAMS} -o run --overwrite", "run/report.html"),
        (f"{MIXING} -o new --resume", "new/report.html"),
        ("apply run bob.csv -o out --overwrite", "out/report.html"),
        ("simulate motor -o x.csv --truth t.csv", "t.csv"),
        ("demo -o new", "new/graph.png"),
        ("reproduce spare -o new", "new/spare.csv"),
    ],
)
def test_a_second_writer_is_turned_away(line, path):
    with locked([Path(path)]):
        assert f"Another process is writing {path}" in crl(line, 2)


def test_a_run_holds_its_folder_while_it_reads(monkeypatch):
    def read(*_, **__):
        raise ValueError(crl("apply run bob.csv -o new", 2))

    monkeypatch.setattr(commands, "read_views", read)
    assert "Another process is writing new/" in crl(f"{PARAMS} -o new", 2)


@pytest.mark.parametrize("truth", ["x.csv", "run/../x.csv", "link.csv", "x_regime_1.csv"])
def test_two_results_of_a_simulation_cannot_share_a_file(truth):
    Path("link.csv").symlink_to("x.csv")
    assert "are the same file" in crl(f"simulate regimes -o x.csv --truth {truth} --overwrite", 2)
    assert not contents(".", "x*")


def test_a_demo_knows_a_whole_set_of_pictures_without_receipts(quick_demo):
    assert "training.png to first\n" in crl("demo -o first")
    shutil.copytree("first", "copy", ignore=shutil.ignore_patterns(".*"))
    crl("demo -o copy --seed 1")
    assert contents("copy")["graph.png"] != contents("first")["graph.png"]
    shutil.copy("first/graph.png", "out")
    assert "graph.png was not written" in crl("demo -o out", 2)


def test_no_flipped_bit_changes_the_settings():
    path = Path("run/run.json")
    whole, sound = path.read_bytes(), settings.read(path)
    for place, byte in enumerate(whole):
        path.write_bytes(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            found = settings.read(path)
        except ValueError:
            continue
        assert found == sound


@pytest.mark.parametrize("change", [{"rate": 0.0}, {"rate": None}, {"columns": "x"}, {"window": -1}])
def test_impossible_settings_without_a_checksum_are_refused(change):
    path = shutil.copytree(SAMPLES / "version-1" / "parameters", Path("old")) / "run.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"layout": fields["layout"] | change}))
    assert "run.json is damaged" in crl("apply old bob.csv -o new", 2)


def test_a_model_from_another_run_is_refused():
    shutil.copy(SAMPLES / "version-1" / "parameters" / "model.safetensors", "run")
    assert "from different runs" in crl("apply run bob.csv -o new", 2)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors"])
def test_a_new_fit_mends_a_damaged_run(name):
    Path("run", name).write_bytes(Path("run", name).read_bytes()[:30])
    assert f"{name} is damaged" in crl("apply run bob.csv -o new", 2)
    crl(f"{PARAMS} -o run --overwrite")
    assert load("run").n_params == 1
    assert settings.read(Path("run/run.json")).layout.columns == ("x",)


def test_another_programs_checkpoint_is_kept():
    safetensors.numpy.save_file({"weight": np.ones(1)}, "out/checkpoint.safetensors")
    assert "checkpoint.safetensors was not written" in crl(f"{PARAMS} -o out --overwrite", 2)
    crl("apply run bob.csv -o out --overwrite")
    assert safetensors.numpy.load_file("out/checkpoint.safetensors") == {"weight": 1}

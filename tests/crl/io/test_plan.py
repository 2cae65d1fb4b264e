"""The plan says what became of every column, counts what was left out, and carries over to other files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from crl.cli import app
from crl.io import formats, read
from crl.io.formats.base import Format
from crl.io.plan import Layout
from crl.io.reading import read_dataset
from crl.io.table import Table
from crl.runs import settings

SAMPLES = Path(__file__).parents[1] / "samples"
TIME = np.arange(20) / 4
DROPS = pd.DataFrame(
    {"drop": np.repeat([1, 2], 20), "time": np.tile(TIME, 2), "x": np.sin(3 * np.arange(40.0))}
)


def saved_again(plan, path):
    settings.write(path, settings.Settings("crl params", plan, [], "problem", "model"))
    return settings.read(path).plan


def test_every_column_has_a_role_and_a_reason():
    data = read(DROPS.assign(row=range(40), input_0=np.arange(40) % 3, gain=2, operator="Ann"))
    assert set(data.plan.columns) == {
        ("drop", "trial", "time_restarts"),
        ("time", "time", "name"),
        ("x", "value", "numbers"),
        ("row", "ignored", "row_numbers"),
        ("input_0", "input", "name"),
        ("gain", "ignored", "constant"),
        ("operator", "label", "no_numbers"),
    }
    assert (data.plan.layout.rate, data.plan.rate_reason, data.plan.recorded_rates) == (4, "signal", (4, 4))


def test_options_override_the_plan():
    data = read(DROPS.assign(y=DROPS["x"] ** 2), trial="drop", time="time", columns="y", rate=2)
    assert {name: reason for name, _, reason in data.plan.columns} == {
        "drop": "option",
        "time": "option",
        "y": "option",
        "x": "not_chosen",
    }
    assert (data.plan.layout.rate, data.plan.rate_reason) == (2, "option")


def test_what_is_left_out_is_counted_and_inspect_prints_it(tmp_path):
    frame = DROPS.iloc[[0, 1, 2, 2, 2, *range(3, 24)]].rename(columns={"drop": "trial"})
    frame.loc[[0, 1, 10], "x"] = np.nan
    frame.loc[19, "time"] = np.nan
    (tmp_path / "a.csv").write_text(frame.to_csv(index=False) + "Exported on Monday\n")
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0")
    assert read(tmp_path).plan.counts == {
        "other_files": 1,
        "footer": 1,
        "headers": 1,
        "empty_recordings": 1,
        "rows_without_time": 1,
        "repeated_rows": 2,
        "incomplete_ends": 2,
        "short_gaps": 1,
        "short_pieces": 4,
    }
    printed = CliRunner().invoke(app, ["inspect", str(tmp_path), "--rate", "4"]).output
    assert "trial     trial (known by its name)" in printed
    assert "Left out stretches of under 6 frames: 4 rows" in printed


def test_a_saved_plan_comes_back_the_same(tmp_path):
    plan = read(DROPS.assign(gain=2).drop(7)).plan
    assert plan.counts == {"short_gaps": 1}
    assert saved_again(plan, tmp_path / "run.json") == plan


def test_neither_the_report_nor_the_saved_plan_names_what_was_kept_out(tmp_path):
    DROPS.assign(diagnosis="flu").drop(7).to_csv(tmp_path / "alice.csv", index=False)
    data = read(tmp_path / "alice.csv", columns="x")
    saved_again(data.plan, tmp_path / "run.json")
    text = (tmp_path / "run.json").read_text()
    assert json.loads(text)["plan"]["columns_not_chosen"] == 1
    assert "diagnosis" in data.explain()
    assert "diagnosis" not in text + str(data)
    assert "alice" not in text


def test_an_earlier_plan_tells_the_trials_where_the_new_table_cannot():
    interleaved = read(DROPS.sort_values(["time", "drop"]), like=read(DROPS))
    np.testing.assert_array_equal(np.concatenate(interleaved.X)[:, 0], DROPS["x"])
    assert interleaved.groups == ["table:1", "table:2"]
    assert ("drop", "trial", "earlier_plan") in interleaved.plan.columns
    assert "drop" not in str(interleaved)


@pytest.mark.parametrize(("option", "recorded"), [(None, 4), ("elapsed", 8)])
def test_an_earlier_plan_chooses_the_clock_unless_an_option_does(option, recorded):
    two_clocks = DROPS.assign(elapsed=np.arange(40) / 8).iloc[:, ::-1]
    assert read(two_clocks, time=option, like=read(DROPS)).plan.recorded_rates == (recorded, recorded)


def test_a_new_format_needs_one_entry(tmp_path, monkeypatch):
    def tables(path, key, notes):
        yield Table(str(path), ["level"], [np.frombuffer(path.read_bytes()[4:], np.uint8)], rate=50)

    logger = Format((".log8",), lambda head: head.content.startswith(b"LOG8"), tables)
    monkeypatch.setattr(formats, "FORMATS", (logger, *formats.FORMATS))
    (tmp_path / "a.log8").write_bytes(b"LOG8" + bytes(range(8)))
    data = read(tmp_path / "a.log8")
    assert (data.X[0][:, 0].tolist(), data.rate) == (list(range(8)), 50)


def test_labels_and_covariates_describe_each_recording():
    frame = DROPS.assign(
        mass=DROPS["drop"] / 4, ball=DROPS["drop"].map({1: "golf", 2: "tennis"}), heat=range(40)
    )
    data = read(frame, labels="heat", ignore="ba*")
    assert data.labels.to_dict("list") == {"heat": [0, 20], "mass": [0.25, 0.5]}
    assert (data.columns, data.plan.names("covariate")) == (("x",), ["mass", "heat"])
    assert read(frame).labels["ball"].to_dict() == {"table:1": "golf", "table:2": "tennis"}


def test_units_are_planned_saved_and_held_against_other_files(tmp_path):
    for unit in ("mm", "cm"):
        lines = DROPS[:20].to_csv(index=False).replace("\n", f"\n,ms,{unit}\n", 1)
        (tmp_path / unit).write_text("Rig 2\n" + lines)
    data = read(tmp_path / "mm")
    assert (data.plan.units, data.plan.shapes) == ({"time": "ms", "x": "mm"}, (("2-3", ",", "long", None),))
    assert all(
        words in data.explain() for words in ("x [mm]", "header is in lines 2-3", "Of 23 rows, 20 reach")
    )
    assert saved_again(data.plan, tmp_path / "run.json") == data.plan
    with pytest.raises(ValueError, match="'x' in cm, where the other recordings have it in mm"):
        read(tmp_path / "cm", like=data)
    assert read(tmp_path / "cm", like=data, units={"x": "mm"}).rate == 4000


def test_a_file_holds_options_and_typed_ones_override_it(tmp_path):
    DROPS.assign(y=DROPS["x"] ** 2).to_csv(table := tmp_path / "a.csv", index=False)
    (plan := tmp_path / "plan.toml").write_text(
        'trial = "drop"\nignore = ["y"]\nfile-rate = 3\n[units]\ntime = "min"\n'
    )
    data = read(table, plan=plan)
    assert (data.columns, data.rate) == (("x",), pytest.approx(4 / 60, rel=1e-4))
    assert read(table, plan=plan, ignore="x").columns == ("y",)
    printed = (
        CliRunner().invoke(app, ["inspect", str(table), "--plan", str(plan), "--unit", "time=ms"]).output
    )
    assert "Rate: 4000 frames" in printed
    assert "Columns: 1 (x)" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time: t", "is not TOML"),
        ('colums = ["x"]', "no use for 'colums'"),
        ('rate = "fast"', "rate must be"),
        ("units = 3", "units must be a table"),
        ('header = "3-1"', "header must be"),
        ('separator = ";;"', "separator must be"),
        ('layout = "wide"', "layout must be"),
        ('units = {time = "furlongs"}', "no unit of time"),
    ],
)
def test_a_faulty_plan_is_named(content, message, tmp_path):
    (plan := tmp_path / "plan.toml").write_text(content)
    with pytest.raises(ValueError, match=message):
        read(DROPS, plan=plan)


def test_one_sheet_of_a_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"mass": [1, 2], "size": [5, 3]}).to_excel(book, sheet_name="balls", index=False)
        DROPS.to_excel(book, sheet_name="Drops", index=False)
    with pytest.raises(ValueError, match="--sheet"):
        read(path)
    data = read(path, sheet="drops")
    assert (data.groups, data.plan.counts["unused_sheets"]) == (["a:Drops:1", "a:Drops:2"], 1)


def test_a_released_run_with_a_rate_of_its_own_serves_the_files_that_it_was_fitted_to(tmp_path):
    fields = json.loads((SAMPLES / "version-1" / "parameters" / "run.json").read_text())
    fields["layout"] |= {"rate": 8, "timed": True}
    (path := tmp_path / "run.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="would be invented"):
        read_dataset(DROPS, Layout(), settings.read(path).plan)
    path.write_text(json.dumps({**fields, "command": fields["command"] + " --rate 8.0"}))
    data = read_dataset(DROPS, Layout(), settings.read(path).plan)
    np.testing.assert_allclose(data.X[0][::2, 0], DROPS["x"][:20], atol=1e-12)

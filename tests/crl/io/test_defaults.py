"""With no option, the reader keeps the data, or stops and names the option that decides."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from crl.cli import app
from crl.io import read

TIME = np.arange(40) / 10
X = np.sin(5 * TIME)
WAVE = pd.DataFrame({"time": TIME, "x": X})


def stopwatch(first, name="time", spelling=lambda n: f"{n // 60:02}:{n % 60:02}"):
    return pd.DataFrame({name: [spelling(n) for n in range(first, first + 40)], "x": X})


def test_a_time_with_one_colon_needs_its_meaning(tmp_path):
    stopwatch(40).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match=r"line 2: is '00:40' minutes .* --clock mm:ss"):
        read(path)
    assert read(path, clock="hh:mm").rate == pytest.approx(1 / 60, rel=1e-4)
    assert read(path, like=read(path, clock="mm:ss")).plan.recorded_rates == (1, 1)
    assert "Rate: 1 frames" in CliRunner().invoke(app, ["inspect", str(path), "--clock", "mm:ss"]).output
    with pytest.raises(ValueError, match="clock must be"):
        read(path, clock="minutes")


@pytest.mark.parametrize(
    ("frame", "rate"),
    [
        (stopwatch(40, "Time (mm:ss)"), 1),
        (stopwatch(40, "Time [h:mm]"), 1 / 60),
        (stopwatch(5990, "min:sec"), 1),
        (stopwatch(3580, spelling=lambda n: f"{n // 60 % 60:02}:{n % 60:02}.0"), 1),
        (stopwatch(3580, spelling=lambda n: "1:" * (n >= 3600) + f"{n // 60 % 60:02}:{n % 60:02}"), 1),
    ],
)
def test_a_file_can_say_what_its_clock_counts(frame, rate):
    data = read(frame)
    assert data.rate == pytest.approx(rate, rel=1e-4)
    np.testing.assert_array_equal(data.X[0][:, 0], X)


@pytest.mark.parametrize(("name", "empty"), [("y", False), ("y", True), ("input_0", False)])
def test_a_column_that_only_the_first_file_lacks(name, empty):
    frames = [WAVE.assign(**{name: np.nan}) if empty else WAVE, WAVE.assign(**{name: X**2})]
    with pytest.raises(ValueError, match=f"DataFrame 0 has no numbers for {name}, .* --columns"):
        read(frames)
    assert read(frames, columns="x").groups == ["table_0", "table_1"]


def test_a_label_that_the_first_file_lacks_does_no_harm():
    labelled = pd.concat([WAVE.assign(trial=n, dose=n / 2) for n in (1, 2)])
    data = read([WAVE, labelled])
    assert (data.columns, len(data.X), data.notes) == (("x",), 3, ["Left out constant columns: dose"])


@pytest.mark.parametrize(("scale", "offset"), [(3e-13, 0), (1e-30, 0), (1, 1e13)])
def test_small_units_and_large_offsets_are_not_constant(scale, offset):
    field = offset + scale * np.cos(5 * TIME)
    data = read(WAVE.assign(field=field, y=np.sin(6 * TIME), gain=0.1 * TIME + 7 - TIME / 10))
    assert data.columns == ("field", "x", "y")
    np.testing.assert_array_equal(data.X[0][:, 0], field)


def test_the_rate_does_not_depend_on_the_units():
    time = np.arange(2000) / 100
    frame = pd.DataFrame({"time": time, "slow": np.sin(time), "fast": np.sin(30 * time)})
    assert read(frame.assign(fast=1e-11 * frame["fast"])).rate == read(frame).rate > 20


NOISE = np.random.default_rng(0).normal(size=40)


def test_rounding_errors_are_left_out_unless_they_are_asked_for_or_have_a_unit():
    frame = WAVE.assign(y=X**2, z=1e-16 * NOISE)
    assert ("z", "ignored", "rounding") in read(frame).plan.columns
    for data in (read(frame, columns="*"), read(frame.rename(columns={"z": "z (J)"}))):
        np.testing.assert_array_equal(data.X[0][:, 2], frame["z"])


@pytest.mark.parametrize("field", [3e-13 * NOISE, 1e-20 * np.sin(15 * TIME), 1e-20 * (X + 0.3 * NOISE)])
def test_a_fast_or_noisy_signal_in_small_units_is_kept(field):
    np.testing.assert_array_equal(read(WAVE.assign(y=X**2, z=field)).X[0][:, 2], field)


def test_the_files_of_a_folder_are_known_by_their_content(tmp_path):
    for name in ["dose_0.5", "dose_1", "dose_2", "dose_2.5", "dose_4.asc", "dose_1.bak", "dose_2~"]:
        WAVE.to_csv(tmp_path / name, index=False)
    WAVE.to_parquet(tmp_path / "dose_8.out")
    for n in range(9):
        WAVE.to_json(tmp_path / f"about_{n}.json", indent=1)
        (tmp_path / f"plot_{n}.py").write_text("import os\nrate = 10\nprint(os.name)\nprint(rate)\n")
    data = read(tmp_path)
    assert data.groups == [f"dose_{dose}" for dose in (0.5, 1, 2, 2.5, 4, 8)]
    np.testing.assert_allclose(data.X, [X[:, None]] * 6)
    assert data.plan.counts == {"other_files": 18, "backups": 2, "headers": 5}


def test_a_table_of_settings_does_not_outvote_recordings_of_an_unknown_extension(tmp_path):
    (tmp_path / "animals.csv").write_text("weight,age\n20,3\n22,4\n")
    for name in ("b.lvm", "c.lvm"):
        WAVE.to_csv(tmp_path / name, sep="\t", index=False)
    data = read(tmp_path)
    assert (data.groups, data.plan.counts) == (["b", "c"], {"unlike_files": 1, "headers": 2})


COOLING = (20 + 60 * np.exp(-TIME / 3)).round(3)


@pytest.mark.parametrize("name", ["T", "T_s", "T_h", "t", "t_s", "step", "index"])
@pytest.mark.parametrize("time", [None, "time"])
def test_a_measurement_named_like_a_clock_or_a_counter(name, time):
    frame = pd.concat([pd.DataFrame({name: COOLING + n}).join(WAVE).assign(trial=n) for n in range(3)])
    data = read(frame, time=time, rate=10)
    assert (data.columns, data.plan.recorded_rates) == ((name, "x"), (10, 10))
    np.testing.assert_array_equal(data.X[2][:, 0], COOLING + 2)


@pytest.mark.parametrize("columns", [{"T": 20 + 3 * TIME}, {"step": np.arange(40) // 8}])
def test_a_ramp_and_a_staircase_are_measurements(columns):
    data = read(pd.DataFrame(columns).join(WAVE), rate=10)
    assert (data.columns, data.plan.recorded_rates) == ((*columns, "x"), (10, 10))


def test_a_second_clock_and_a_counter_are_no_measurements():
    assert read(WAVE.assign(t_ms=1000 * TIME, step=range(40), index=range(5, 45))).columns == ("x",)


def test_a_lone_capital_t_is_the_time_if_its_steps_are_even():
    assert read(WAVE.rename(columns={"time": "T"})).rate == 10
    beside_t = read(pd.DataFrame({"T": COOLING, "t": TIME}))
    assert (beside_t.columns, beside_t.rate) == (("T",), 10)
    assert read(pd.DataFrame({"T": 20 + TIME, "t": TIME + 0.02 * X})).columns == ("T",)
    frame = pd.DataFrame({"T": COOLING, "x": X})
    with pytest.raises(ValueError, match=r"is 'T' the time.*--time T.*--columns"):
        read(frame)
    np.testing.assert_array_equal(read(frame, columns=["T", "x"]).X[0], frame)


def animals(name, labels):
    parts = [
        pd.DataFrame({name: label, "trial": trial, "row": range(40), "x": X + n})
        for n, label in enumerate(labels)
        for trial in (1, 2)
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize(
    ("name", "labels", "order"),
    [
        ("cage", "ABC", ["cage", "trial"]),
        ("cage", "ABC", ["trial", "cage"]),
        ("cage", "ABC", ["row", "trial"]),
        ("cage", [7, 8, 9], ["cage", "trial"]),
        ("Mouse ID", [7, 8, 9], ["trial", "Mouse ID"]),
    ],
)
def test_the_same_trial_of_several_animals_is_not_joined(name, labels, order):
    frame = animals(name, labels).sort_values(order, kind="stable").drop(columns="row")
    with pytest.raises(ValueError, match=f"--trial '?{name}'? --trial trial. If not, say --trial trial"):
        read(frame)
    apart = read(frame, trial=[name, "trial"])
    assert [len(x) for x in apart.X] == [40] * 6
    np.testing.assert_array_equal(apart.X[apart.groups.index(f"table:{labels[2]}:2")][:, 0], X + 2)
    assert read(frame, trial="trial").groups == ["table:1", "table:2"]


def test_animals_are_not_joined_by_a_running_clock_or_for_want_of_trials():
    frame = animals("mouse", "ABC").drop(columns="row")
    for joined in (frame.assign(time=np.arange(240) / 10), frame.drop(columns="trial")):
        with pytest.raises(ValueError, match="--trial mouse"):
            read(joined)


def test_phases_and_states_do_not_split_a_trial():
    trials = pd.concat([WAVE.assign(trial=n) for n in (1, 2)], ignore_index=True)
    phases = trials.assign(phase=np.where(trials["time"] < 2, "rest", "stimulus"))
    states = trials.assign(foot=np.where(trials["x"] > 0, "stance", "swing")).drop(columns="time")
    assert read(phases).groups == read(states).groups == ["table:1", "table:2"]


@pytest.mark.parametrize("placeholder", [-999, -9999, 9999])
@pytest.mark.parametrize("signal", [X, np.full(40, 3) + (TIME > 3), 2e4 + 6e3 * TIME])
def test_placeholders_do_not_reach_the_fit(placeholder, signal):
    frame = WAVE.assign(x=signal.astype(float))
    frame.loc[[10, 11, 20], "x"] = placeholder
    data = read(frame, rate=10)
    np.testing.assert_array_equal(data.X, read(frame.replace(placeholder, np.nan), rate=10).X)
    np.testing.assert_allclose(data.X[0][:, 0], signal, atol=0.1)
    assert data.plan.counts == {"placeholders": 3, "short_gaps": 3}
    np.testing.assert_array_equal(read(frame, rate=10, missing=()).X[0][:, 0], frame["x"])


def test_a_signal_may_pass_through_a_placeholder():
    data = read(WAVE.assign(x=np.arange(-1019, -979)), rate=10)
    assert (data.X[0][20, 0], data.notes) == (-999, [])


def test_a_dead_channel_is_left_out_and_a_dead_trial_too():
    trials = pd.concat([WAVE.assign(trial=1), WAVE.assign(trial=2, x=-999)]).assign(dead=-999)
    data = read(trials)
    assert (data.columns, data.groups) == (("x",), ["table:1"])
    assert data.plan.counts == {"placeholders": 40, "incomplete_ends": 40, "empty_recordings": 1}


def test_the_option_missing_names_the_placeholders(tmp_path):
    WAVE.assign(x=np.where(TIME == 2, 0, 5 + X)).to_csv(path := tmp_path / "a.csv", index=False)
    blanked = read(path, missing=[0])
    assert read(path, like=blanked).X[0][20, 0] == pytest.approx(5 + X[20], abs=0.03)
    assert read(path, like=blanked, missing=()).X[0][20, 0] == 0
    for words, said in {"-1,0": "as missing: 1 cell", "none": "Rate: 10", "inf": "finite numbers"}.items():
        assert said in CliRunner().invoke(app, ["inspect", str(path), "--missing", words]).output


def test_a_clock_of_text_may_have_empty_cells():
    frame = stopwatch(40).astype({"time": "string"})
    frame.loc[0, "time"] = pd.NA
    np.testing.assert_array_equal(read(frame, clock="mm:ss").X[0][:, 0], X[1:])


@pytest.mark.parametrize(("name", "order"), [("cage", ["cage", "trial"]), ("mouse", ["time", "trial"])])
def test_a_time_that_starts_again_tells_the_animals_apart(name, order):
    frame = animals(name, [7, 8, 9]).rename(columns={"row": "time"}).sort_values(order, kind="stable")
    data = read(frame)
    assert sorted(data.groups) == [f"table:{animal}:{trial}" for animal in (7, 8, 9) for trial in (1, 2)]
    np.testing.assert_array_equal(data.X[data.groups.index("table:9:2")][:, 0], X + 2)
    assert read(frame, like=data).groups == data.groups


def test_the_phases_of_an_untimed_trial_do_not_split_it():
    frame = pd.DataFrame(
        {"trial": np.repeat([1, 2], 40), "phase": ["rest"] * 20 + ["go"] * 60, "x": [*X, *X]}
    )
    np.testing.assert_array_equal(read(frame).X, [X[:, None]] * 2)


@pytest.mark.parametrize(
    "frame",
    [
        WAVE.assign(**{"dwell time": 80 - COOLING**2 / 80}),
        pd.DataFrame({"x": np.arange(40), "y": X, "time": TIME}),
        pd.DataFrame({"T (K)": 300 + TIME, "x": X}),
        pd.DataFrame({"step": 1 * (TIME > 2), "x": X}),
    ],
)
def test_a_rising_measurement_is_neither_a_clock_nor_a_counter(frame):
    values = frame.drop(columns="time", errors="ignore")
    data = read(frame)
    np.testing.assert_array_equal(data.X[0], values[list(data.columns)])
    assert len(data.columns) == 2


def test_a_ramp_named_t_may_be_a_temperature():
    with pytest.raises(ValueError, match="is 'T' the time"):
        read(pd.DataFrame({"T": 300 + TIME, "x": X}))


def test_the_day_of_a_trial_is_a_label():
    data = read(pd.concat([pd.DataFrame({"date": f"2024-03-1{n}", "trial": n, "x": X}) for n in (3, 4)]))
    np.testing.assert_array_equal(data.X, [X[:, None]] * 2)
    assert data.labels["date"].tolist() == ["2024-03-13", "2024-03-14"]

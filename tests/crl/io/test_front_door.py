"""Every format, and every way of saving a table, gives what the clean file gives."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from crl.io import building, read
from crl.io.formats import arrays

TIME = np.arange(20) / 4
X = np.round([np.stack([1500 * np.sin(3 * TIME + n), np.cos(4 * TIME) - n], 1) for n in range(2)], 3)
TABLE = pd.DataFrame(
    {"trial": np.repeat([0, 1], 20), "time": np.tile(TIME, 2), "a": X[..., 0].ravel(), "b": X[..., 1].ravel()}
)
CSV = TABLE.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CSV.splitlines()
NAMED = {"states": X, "time": TIME, "columns": np.array(["a", "b"])}


def text(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


def lines(*rows):
    return text("\n".join(rows))


def table(frame, **options):
    return text(frame.to_csv(index=False, **options))


def stamped(spelling):
    stamps = pd.Timestamp("2024-03-01 23:59:58") + pd.to_timedelta(TABLE["time"], "s")
    return table(TABLE.assign(time=stamps.dt.strftime(spelling)))


def binary(save):
    def write(path):
        with path.open("w+b") as file:
            save(file)

    return write


def hdf5(contents):
    def save(file):
        with h5py.File(file, "w") as target:
            target.update(contents)

    return binary(save)


def sheets(file):
    with pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame({"Notes": ["by hand"]}).to_excel(book, sheet_name="about", index=False)
        for n, part in TABLE.groupby("trial"):
            part.iloc[:, 1:].to_excel(book, sheet_name=str(n), index=False, startrow=2)


SAME = {
    "clean": text(CSV),
    "tabs": table(TABLE, sep="\t"),
    "spaces": text(CSV.replace(",", "   ")),
    "decimal commas": table(TABLE, sep=";", decimal=","),
    "quoted decimal commas": table(TABLE, decimal=","),
    "thousands": table(TABLE.assign(a=TABLE["a"].map("{:,.3f}".format))),
    "BOM and CRLF": text(CSV.replace("\n", "\r\n"), "utf-8-sig"),
    "UTF-16": text(CSV, "utf-16"),
    "title": lines("Größe, am Montag", "rate,4", "", HEADER, *ROWS),
    "units": lines(HEADER, ",s,mm,m/s", *ROWS),
    "blank rows": lines(HEADER, "", *ROWS[:7], ",,,", *ROWS[7:], "", ""),
    "comments and footer": lines(
        "# rig 2", HEADER, *ROWS[:3], "# 1,2,3,4", *ROWS[3:], "Total,,5,6", "Exported"
    ),
    "joined files": lines(HEADER, *ROWS[:20], HEADER, *ROWS[20:]),
    "a row twice": lines(HEADER, ROWS[0], *ROWS),
    "newest first": table(TABLE.sort_values(["trial", "time"], ascending=[True, False])),
    "interleaved": table(TABLE.sort_values(["time", "trial"])),
    "capitals": lines(HEADER.upper(), *ROWS),
    "reordered": table(TABLE.iloc[:, ::-1]),
    "pandas index": text(TABLE.to_csv()),
    "labels": table(TABLE.assign(subject_name="16_15", gain=2.5)),
    "merged cells": table(TABLE.assign(trial=TABLE["trial"].where(TABLE["time"] == 0))),
    "trials by another name": table(TABLE.rename(columns={"trial": "Drop #"})),
    "milliseconds": table(TABLE.assign(time=1000 * TABLE["time"]).rename(columns={"time": "Time [ms]"})),
    "Unix time": table(TABLE.assign(time=1.7e12 + 1000 * TABLE["time"])),
    "spreadsheet days": table(
        TABLE.assign(time=45000 + TABLE["time"] / 86400).rename(columns={"time": "Date"})
    ),
    "ISO dates": stamped("%Y-%m-%dT%H:%M:%S.%fZ"),
    "day first": stamped("%d.%m.%Y %H:%M:%S,%f"),
    "month first": stamped("%m/%d/%Y %I:%M:%S.%f %p"),
    "clock": stamped("%H:%M:%S.%f"),
    "XLSX": binary(lambda file: TABLE.to_excel(file, index=False, engine="openpyxl")),
    "sheets": binary(sheets),
    "Parquet": binary(TABLE.to_parquet),
    "NPZ": binary(lambda file: np.savez(file, **NAMED)),
    "NPZ of columns": binary(lambda file: np.savez(file, **TABLE)),
    "structured NPY": binary(lambda file: np.save(file, TABLE.to_records(index=False))),
    "MAT": binary(lambda file: savemat(file, NAMED)),
    "MAT of columns": binary(lambda file: savemat(file, {"log": TABLE.to_dict("list")})),
    "HDF5": hdf5({"x": X, "rate": 4, "columns": [b"a", b"b"]}),
    "HDF5 groups": hdf5({"0/data": X[0], "1/data": X[1], "fs": 4, "names": [b"a", b"b"]}),
}


@pytest.fixture
def saved(tmp_path):
    def saved(write, name="walk.csv"):  # The extension is wrong for most.
        write(tmp_path / name)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("name", SAME)
def test_the_same_recordings(name, saved):
    data = read(saved(SAME[name]))
    np.testing.assert_allclose(data.X, X, rtol=1e-12)
    assert ([name.lower() for name in data.columns], data.rate) == (["a", "b"], 4)
    assert data.groups == ["walk:0", "walk:1"]


def test_a_folder_of_trials_and_other_things(saved, tmp_path):
    saved(table(TABLE.iloc[:20, 1:]), "t2.csv")
    saved(table(TABLE.iloc[20:, :0:-1].rename(columns=str.upper)), "t10.CSV")
    for name, content in (("notes.txt", "ball weight\nred 5\nblue 6"), ("photo.png", ""), ("log.csv", "ok")):
        saved(text(content), name)
    data = read(tmp_path)
    assert data.groups == ["t2", "t10"]
    np.testing.assert_array_equal(data.X, X)
    assert all(name in str(data) for name in ("notes.txt", "photo.png", "log.csv"))


def test_options_choose_the_roles():
    frame = TABLE.set_axis(["who", "clock", "p.x", "p.y"], axis=1).assign(
        **{"q.x": 1.0, "q.y": np.tile(TIME, 2), "u": np.arange(40)}
    )
    data = read(
        frame, trial="who", time="clock", inputs="U", objects={"p": ["p.*"], "q": ["q.x", "q.y"]}, window=8
    )
    assert [x.shape for x in data.X] == [(8, 2, 2), (12, 2, 2)] * 2
    assert data.groups == ["table:0"] * 2 + ["table:1"] * 2
    np.testing.assert_array_equal(np.concatenate(data.X)[:, 0], X.reshape(40, 2))
    np.testing.assert_array_equal(np.concatenate(data.inputs)[:, 0], np.arange(40))


def test_a_stated_rate_wins_over_file_rate(saved):
    assert read(saved(SAME["HDF5"]), file_rate=50).rate == 4
    assert read(saved(hdf5({"x": X})), file_rate=50).rate == 50


def wave(times):
    return pd.DataFrame({"time": times, "x": np.sin(times)})


@given(st.integers(0, 1000), st.sampled_from([2, 2.5, 5, 10]))
def test_uneven_times_and_short_gaps_are_resampled(seed, rate):
    rng = np.random.default_rng(seed)
    frame = wave(np.arange(300) / 10 + rng.uniform(-0.02, 0.02, 300)).drop(rng.integers(1, 299, 5))
    frame.iloc[100:102, 1] = np.nan
    (piece,) = read(frame, rate=rate)._pieces
    assert piece.rate == pytest.approx(rate, rel=0.011)
    np.testing.assert_allclose(piece.values[:, 0], np.sin(piece.times), atol=0.03)


def test_rounded_times_are_even():
    frame = wave(np.arange(60) / 30).round({"time": 2})
    data = read(frame, rate=30)
    assert data.notes == []
    np.testing.assert_array_equal(data.X[0][:, 0], frame["x"])


def test_long_gaps_split_and_dropouts_are_flagged():
    frame = wave(np.arange(200) / 10).assign(y=lambda frame: 5 + frame["x"]).drop(range(80, 100))
    frame.loc[150:153, "y"] = 0
    data = read(frame, rate=10)
    assert ([len(x) for x in data.X], data.groups) == ([80, 100], ["table"] * 2)
    assert data.notes == [
        "Possible dropouts, kept as they are: table (y is 0 at frame 130)",
        "Split at long gaps: table",
    ]


def test_the_rate_follows_the_signal_and_carries_over():
    data = read(wave(np.arange(6000) / 100))
    assert 2.3 < data.rate < 3.2
    other = read(wave(np.arange(600) / 20).assign(z=1), like=data)
    assert other.columns == data.columns
    assert other._pieces[0].rate == pytest.approx(data.rate, rel=0.011)
    with pytest.raises(ValueError, match="--file-rate"):
        read(wave(np.arange(600) / 20)[["x"]], like=data)


@pytest.mark.parametrize("write", [binary(lambda file: np.save(file, X)), hdf5({"x": X})])
def test_arrays_come_in_batches(write, saved, monkeypatch):
    sizes, add = [], building.DatasetBuilder.add
    monkeypatch.setattr(arrays, "_NUMBERS_A_BATCH", 40)
    monkeypatch.setattr(
        building.DatasetBuilder, "add", lambda *call: sizes.append(len(call[3].trials)) or add(*call)
    )
    np.testing.assert_array_equal(read(saved(write)).X, X)
    assert sizes == [20, 20]


def huge(file):
    with h5py.File(file, "w") as target:
        target.create_dataset("x", (10**9, 10), "f4", chunks=True)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (text(""), "no table"),
        (lines(HEADER, *ROWS[:5], "0,1.25,12 mm,3", *ROWS[6:]), "line 7: '12 mm' in 'a'"),
        (lines(HEADER, *ROWS[:5], ROWS[5] + ",5", *ROWS[6:]), "line 7: it has 5 cells"),
        (lines(HEADER, ROWS[0], ROWS[2], ROWS[1], *ROWS[3:]), "line 4: the time goes back"),
        (lines(HEADER, ROWS[0], '0,"1', *ROWS[2:]), "quotation marks"),
        (lines("a\tb", *(f"1,{n}00\t{n}" for n in range(9))), "line 2: is the comma in '1,000'"),
        (lines("date,a", *(f"0{n}/01/2024,{n}" for n in range(1, 9))), "line 3: is the day or the month"),
        (lines("a,a", "1,2", "3,4"), "line 1: two columns"),
        (binary(lambda file: np.savez(file, a=X, b=X[0])), "--array"),
        (binary(lambda file: np.save(file, X + 0j)), "real numbers"),
        (binary(lambda file: np.save(file, np.zeros((3, 5000)))), "5,000 columns"),
        (binary(huge), "more than 200,000,000 numbers"),
        (hdf5({"x": h5py.ExternalLink("other.h5", "x")}), "no array"),
    ],
)
def test_errors_name_the_file_and_the_cause(write, message, saved):
    with pytest.raises(ValueError, match=rf"walk\.csv.*{message}"):
        read(saved(write))


@pytest.mark.parametrize("name", ["XLSX", "Parquet", "NPZ", "structured NPY", "MAT", "HDF5"])
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_file_that_was_cut_off(name, share, saved):
    path = saved(SAME[name])
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"walk\.csv"):
        read(path)


@pytest.mark.parametrize("save", [np.save, np.savez, lambda file, x: pickle.dump(x, file)])
def test_no_file_runs_code(save, saved, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match=r"walk\.csv"):
        read(saved(binary(lambda file: save(file, np.array([Touch()])))))
    assert not (tmp_path / "ran").exists()


def test_real_recordings(recordings):
    drops = read(recordings / "ball-drops")
    assert (len(drops.X), drops.groups[0]) == (22, "Ball_drops_data:Baseball:1")
    assert drops.rate == pytest.approx(15, rel=0.01)
    assert "16_15 (lhumerus is 0" in str(read(recordings / "cmu-mocap" / "16_15.amc"))
    assert read(recordings / "accad").rate == 30
    assert read(recordings / "uavdt").columns == ("vx", "vy")

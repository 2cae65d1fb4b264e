"""Tables as instruments, trackers and spreadsheets write them give the right numbers, or name the option."""

import io

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from crl.io import read

N = np.arange(40)
TIME, X, Y = N / 10, np.sin(N / 2).round(4), (2 * np.cos(0.6 * N)).round(4)
XY = np.stack([X, Y], 1)
WHEN = pd.date_range("2024-03-31 23:59:40", periods=40, freq="s")


def rows(*columns, sep=","):
    columns = [[column] * 40 if np.isscalar(column) else column for column in columns]
    return "".join(sep.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def spelt(values, spelling):
    return [spelling.format(value) for value in values]


def commas(values):
    return [str(value).replace(".", ",") for value in values]


def savetxt(**options):
    np.savetxt(file := io.StringIO(), np.c_[TIME, X, Y], **options)
    return file.getvalue()


def tracked(*levels):
    names = ["scorer", "individuals", "bodyparts", "coords"][: -len(levels) - 2 : -1][::-1]
    columns = pd.MultiIndex.from_product([*levels, ["x", "y", "likelihood"]], names=names)
    values = np.tile(np.c_[XY, 0.9 + X / 20], len(columns) // 3)
    return pd.DataFrame(values, columns=columns).to_csv()


@pytest.fixture
def opened(tmp_path):
    def opened(content, **options):
        path = tmp_path / "a"
        if isinstance(content, list):
            book = Workbook()
            for row in content:
                book.active.append(row)
            book.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return opened


BODY = rows(TIME, X, Y)
CLEAN, LINES = "time,x,y\n" + BODY, BODY.splitlines(keepends=True)
FIRST, SECOND = "".join(LINES[:20]), "".join(LINES[20:])
SPACED, TABBED = rows(TIME, X, Y, sep="  "), rows(TIME, X, Y, sep="\t")
CELLS = np.c_[TIME, XY].tolist()

# Each holds x and y at 10 frames a second.
SAME = {
    **{
        f"units {units}": f"time,x,y\n{units}\n{BODY}"
        for units in ("s,rpm,bar", "sec,foo,foo", "# s,m,m", "[s],[-],[1]", "s,,")
    },
    "milliseconds in the row of units": "time,x,y\nms,mm,mm\n" + rows(100 * N, X, Y),
    "units above the names": "ms,mm,mm\ntime,x,y\n" + rows(100 * N, X, Y),
    "a comment under the header": "time,x,y\n# calibrated, by Ann, rig 2\n" + BODY,
    "a ruler": "time  x  y\n----  --  --\n" + SPACED,
    "savetxt": savetxt(header="time x y"),
    "savetxt with commas": savetxt(header="time,x,y", delimiter=",", footer="the end"),
    "savetxt, header apart": savetxt(header="made by rig 2\ntime x y", delimiter=","),
    "savetxt, commas in the header": savetxt(header="time, x, y"),
    "savetxt with units": savetxt(header="time x y\ns m m"),
    "a label for the names": savetxt(header="Columns: time x y"),
    "MATLAB comments": "% exported\n% time\tx\ty\n" + TABBED,
    "names with spaces": "Test Time (s)  x  y\n" + SPACED,
    "units with spaces": "Time (s) x y\n" + SPACED,
    "500 comments": "# gain: 5, offset: 2\n" * 500 + CLEAN,
    "500 settings": "".join(f"setting {n},{n}\n" for n in range(500)) + CLEAN,
    "a table of settings": "Rate,Channels,Gain\n10,2,1\n\n" + CLEAN,
    "a quoted title": '"Rig A" test\n' + CLEAN,
    "a stray quotation mark": '# 5,"inch\n' + CLEAN,
    "padded titles": "Experiment 3,,\nOperator,Ann,\nDate,2024-03-05,\n,,\n" + CLEAN,
    "a count and a date above": "40\n2024-03-05\n" + CLEAN,
    "a name over two lines": '"Time\n(s)",x,y\n' + BODY,
    "statistics below": CLEAN + "\nMean,1,2\nSD,1,1\nn,40,40\n",
    "another table below": CLEAN + "\nchannel,low,high\n1,0,1\n2,0,1\n",
    "a count below": CLEAN + "40\n",
    "zeros at the end": CLEAN + "\0" * 100,
    "Ctrl-Z": CLEAN + "\x1a",
    "a message between rows": f"time,x,y\n{FIRST}Battery low\n{SECOND}",
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "double spacing": CLEAN.replace("\n", "\r\r\n"),
    "trailing commas": "time,x,y\n" + BODY.replace("\n", ",\n"),
    "an empty first column": ",time,x,y\n" + rows("", TIME, X, Y),
    "events in some rows": "time,x,y,event\n" + BODY.replace("\n", ",go\n", 3),
    "unnamed events": "time,x,y\n" + BODY.replace("\n", ",go\n", 3),
    "sums in the margin": "time,x,y,,\n"
    + "".join(line[:-1] + (",mean,0.5\n" if n == 3 else ",,\n") for n, line in enumerate(LINES)),
    "many labels": "a,b,c,d,e,f,g,time,x,y\n" + rows(*"abcdefg", TIME, X, Y),
    "quotes after spaces": '"time", "x", "y", "site"\n' + rows(TIME, X, Y, '"Ulm, South"', sep=", "),
    "bars": CLEAN.replace(",", "|"),
    "sep=": "sep=;\n" + CLEAN.replace(",", ";"),
    "semicolons within a cell": "time,x,y,tags\n" + rows(TIME, X, Y, "a;b;c"),
    "decimal commas and spaces": "time x y\n" + rows(*map(commas, (TIME, X, Y)), sep=" "),
    "German": "Zeit [s];x;y\n" + rows(*map(commas, (TIME, X, Y)), sep=";"),
    "French": "Temps (s)\tx\ty\n" + rows(*map(commas, (TIME, X, Y)), sep="\t"),
    "R write.csv": '"","time","x","y"\n' + rows(spelt(N + 1, '"{}"'), TIME, X, Y),
    "R write.csv2": '"";"time";"x";"y"\n' + rows(spelt(N + 1, '"{}"'), *map(commas, (TIME, X, Y)), sep=";"),
    "R write.table": '"time" "x" "y"\n' + rows(spelt(N + 1, '"{}"'), TIME, X, Y, sep=" "),
    "a shuffled index": ",time,x,y\n" + rows(N * 7 % 40, TIME, X, Y),
    "an index of times": ",x,y\n" + BODY,
    **{
        f"a counter {name}": f"{name},time,x,y\n" + rows(N + 1, TIME, X, Y)
        for name in ("rownames", "Messung", "#", "id")
    },
    "a counter at the end": "time,x,y,Record No.\n" + rows(TIME, X, Y, N + 517),
    **{
        f"a clock {name}": f"{name},x,y\n{BODY}"
        for name in ("sim_time", "Relative Time", "secs", "t [s]", "Zeit")
    },
    **{
        f"a clock {name}": f"{name},x,y\n" + rows(100 * N, X, Y)
        for name in ("millis", "timeMs", "time/ms", "t_ms")
    },
    "a second clock": "time,x,y,host_time\n" + rows(TIME, X, Y, 5e4 + TIME + X / 99),
    "seconds and nanoseconds": "header.stamp.secs,header.stamp.nsecs,x,y\n"
    + rows(17 * 10**8 + N // 10, N % 10 * 10**8, X, Y),
    "pandas durations": "time,x,y\n" + rows(pd.to_timedelta(100 * N, "ms"), X, Y),
    "milliseconds after a colon": "time,x,y\n" + rows([f"10:00:0{n // 10}:{n % 10}00" for n in N], X, Y),
    "stamps in whole seconds": "time,x,y\n" + rows((N + 3) // 10, X, Y),
    "Fortran": "time x y\n" + rows(*(spelt(c, "{:.4E}") for c in (TIME, X, Y)), sep=" ").replace("E", "D"),
    "signs": "time,x,y\n" + rows(TIME, spelt(X, "{:+}"), Y).replace("-", "−"),
    "units in the cells": "time,x,y\n" + rows(spelt(100 * N, "{} ms"), spelt(X, "{}%"), spelt(Y, "{} °C")),
    "accounting": "time,x,y\n" + rows(TIME, [f"({-x})" if x < 0 else x for x in X], Y),
    "Campbell": '"TOA5","Site","CR1000","1234","Std.32","CPU:a.CR1","5","T1"\n"TIMESTAMP","RECORD","x","y"\n'
    '"TS","RN","Volts","Deg C"\n"","","Smp","Avg"\n'
    + rows([f'"2024-03-05 10:00:{n / 10:04.1f}"'.replace(".0", "") for n in N], N, X, Y),
    "LabVIEW": "LabVIEW Measurement\t\nSeparator\tTab\nDate\t2024/03/05\n***End_of_Header***\t\n\t\n"
    "Channels\t2\t\t\n"
    "Samples\t40\t40\t\nX0\t0.0E+0\t0.0E+0\t\nDelta_X\t0.1\t0.1\t\n***End_of_Header***\t\t\t\n"
    "Time\tx\ty\tComment\n" + TABBED,
    "descriptions": "time,x,y\nTime since the start,Across,Along\n" + BODY,
    "a remark after a row": f"time,x,y\n{FIRST[:-1]} # a bump\n{SECOND}",
    "two files joined": f"\ufefftime,x,y\n{FIRST}\ufefftime,x,y\n{SECOND}",
    "a counter # and events": '"#","time","x","y","event"\n' + rows(N + 1, TIME, X, Y, ["on", *[""] * 39]),
    "a counter of packets": "time,x,y,PacketCounter\n" + rows(TIME, X, Y, N + 517),
    "a clock t_sim": "x,y,t_sim\n" + rows(X, Y, TIME),
    "tens of milliseconds": "Time (10 ms),x,y\n" + rows(10 * N, X, Y),
    "a rounded second clock": "time_min,time_s,x,y\n" + rows((TIME / 60).round(3), TIME, X, Y),
    "a space within the stamp": "stamp x y\n" + rows(spelt(TIME, "2024-03-05 10:00:{:04.1f}"), X, Y, sep=" "),
    "a sheet with a remark": [
        ["time", "x", "y", None, "mass", 2.5],
        [*CELLS[0], None, "gain", 3],
        *CELLS[1:],
    ],
    "a sheet with a title": [
        ["Trial of 5 March"],
        [],
        [None, "time", "x", "y"],
        *([None, *row] for row in CELLS),
        [None, "Sum", 1, 2],
    ],
    "a sheet with units": [["time", "x", "y"], ["ms", "mm", "mm"], *np.c_[100 * N, XY].tolist()],
    "a sheet with numbers as text": [
        ["time", "x", "y"],
        *([t, str(x).replace(".", ",") if n % 2 else x, y] for n, (t, x, y) in enumerate(CELLS)),
    ],
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_table(name, opened):
    data = opened(SAME[name])
    assert (data.columns, data.rate, data.groups) == (("x", "y"), 10, ["a"])
    np.testing.assert_array_equal(data.X[0], XY)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["µ", "T (°C)", "Größe", "€", "é"])
@pytest.mark.parametrize("count", [6, 4000])
def test_encodings(encoding, name, count, opened):
    text = f"x,{name},site\n" + "1,5,A\n2,3,A\n" * (count // 2 - 1) + "1,5,A\n2,3,A\n# Ål\n"
    assert set(opened(text.encode(encoding)).columns) == {"x", name}


SIDES = np.c_[TIME, XY, XY + 1].round(4)
STACKED = {
    "merged": (",Left,,Right,\ntime,x,y,x,y\n" + rows(*SIDES.T), "Left.x Left.y Right.x Right.y"),
    "merged down": (
        "Time,Left,,Right,\n,x,y,x,y\ns,mm,mm,mm,mm\n" + rows(*SIDES.T),
        "Left.x Left.y Right.x Right.y",
    ),
    "a sheet": (
        [["Gait"], ["Time", "Left", None, "Right"], ["(s)", "x", "y", "x", "y"], *SIDES.tolist()],
        "Left.x Left.y Right.x Right.y",
    ),
    "pandas": ("side,L,L,R,R\naxis,x,y,x,y\ntime,,,,\n" + rows(*SIDES.T), "L.x L.y R.x R.y"),
    "markers with numbers": (
        "Format,1.23\n\n,Name,A,A,B,B\n,ID,1,1,2,2\n,,Pos,Pos,Pos,Pos\nFrame,Time,x,y,x,y\n"
        + rows(N, *SIDES.T),
        "1.x 1.y 2.x 2.y",
    ),
    "an oscilloscope": ("x-axis,1,2,3,4\nsecond,Volt,Volt,Volt,Volt\n" + rows(*SIDES.T), "1 2 3 4"),
    "wavelengths": ("time,400,410,420,430\n" + rows(*SIDES.T), "400 410 420 430"),
}


@pytest.mark.parametrize("name", STACKED)
def test_stacked_headers(name, opened):
    data = opened(STACKED[name][0])
    assert (" ".join(data.columns), data.rate) == (STACKED[name][1], 10)
    np.testing.assert_array_equal(data.X[0], SIDES[:, 1:])


@pytest.mark.parametrize(
    ("content", "points"),
    [
        (tracked(["net"], ["nose", "tail"]), ["nose", "tail"]),
        (
            tracked(["net"], ["mouse1", "mouse2"], ["nose", "tail"]),
            ["mouse1.nose", "mouse1.tail", "mouse2.nose", "mouse2.tail"],
        ),
        (
            "Trajectories\n100\n,,LHEE,,RHEE,\nFrame,Sub Frame,x,y,x,y\n,,mm,mm,mm,mm\n"
            + rows(N + 1, 0, X, Y, X, Y),
            ["LHEE", "RHEE"],
        ),
    ],
)
def test_pose_trackers(content, points, opened):
    data = opened(content)
    assert data.columns == tuple(f"{point}.{axis}" for point in points for axis in "xy")
    np.testing.assert_array_equal(data.X[0], np.tile(XY, len(points)))


def test_a_frame_with_stacked_names_and_an_index_of_times():
    data = read(pd.DataFrame(XY, TIME, pd.MultiIndex.from_product([["nose"], ["x", "y"]])))
    assert (data.columns, data.rate) == (("nose.x", "nose.y"), 10)


DAYS = pd.date_range("2024-02-10", periods=40)
HOURS = pd.date_range("2024-03-05 20:00", periods=40, freq="h")
STEPS = {
    "date and time": ("Date,Time", HOURS.strftime("%d.%m.%Y,%H:%M"), 3600),
    "date and time of a US logger": ("Date,Time", WHEN.strftime("%m/%d/%Y,%I:%M:%S %p"), 1),
    "a calendar": ("year,month,day,hour", HOURS.strftime("%Y,%m,%d,%H"), 3600),
    "compact stamps": ("timestamp", WHEN.strftime("%Y%m%d%H%M%S"), 1),
    "compact days": ("date", DAYS.strftime("%Y%m%d"), 86400),
    "a compact clock": ("time", (WHEN - pd.Timedelta("9h")).strftime("%H%M%S"), 1),
    "names of months": ("when", DAYS.strftime("%d-%b-%Y"), 86400),
    "ctime": ("when", WHEN.strftime("%a %b %d %H:%M:%S %Y"), 1),
    "years first": ("date", DAYS.strftime("%Y/%m/%d"), 86400),
    "summer time": (
        "time",
        pd.date_range("2024-10-26 12:00", periods=40, freq="h", tz="Europe/Berlin"),
        3600,
    ),
    "Excel's days": ("time", 45356.4 + N / 86400, 1),
    "MATLAB's days": ("time", 739000 + N / 1440, 60),
    "hours": ("Time (hr)", N / 2, 1800),
    "days": ("Day", 2 * N, 2 * 86400),
    "years": ("Year", 1900 + N, 365.25 * 86400),
    "before a trigger": ("Time", [f"{'-' * (n < 5)}00:00:{abs(n - 5):02}" for n in range(40)], 1),
    "AM and PM": ("time", WHEN.strftime("%I:%M:%S %p"), 1),
    "a camera": ("time", WHEN.strftime("%Y:%m:%d %H:%M:%S"), 1),
    "the name of a file": ("time", WHEN.strftime("%Y%m%d_%H%M%S"), 1),
    "a buoy": ("YY,MM,DD,hh,mm", HOURS.strftime("%Y,%m,%d,%H,%M"), 3600),
    "months": ("date", pd.date_range("2020", periods=40, freq="MS").strftime("%Y-%m-%d"), 30.4375 * 86400),
    "years and months": ("year,month", [f"{2020 + n // 12},{n % 12 + 1}" for n in N], 30.4375 * 86400),
    "past a day": ("Time", [f"{n}:30:00" for n in N], 3600),
}


@pytest.mark.parametrize("name", STEPS)
def test_clocks(name, opened):
    header, stamps, step = STEPS[name]
    data = opened(f"{header},x,y\n" + rows(stamps, X, Y))
    assert data.rate == pytest.approx(1 / step, rel=1e-4)
    np.testing.assert_array_equal(data.X, [XY])


@pytest.mark.parametrize(("rate", "digits"), [(30, 2), (60, 2), (80, 2), (120, 2), (256, 3), (7, 1)])
@pytest.mark.parametrize("start", [0, 1.7e9])
def test_rounded_stamps_change_no_value(rate, digits, start):
    x = np.sin(np.arange(200) / 2)
    data = read(pd.DataFrame({"time": (start + np.arange(200) / rate).round(digits), "x": x}))
    assert data.rate == pytest.approx(rate, rel=0.005)
    np.testing.assert_array_equal(data.X[0][:, 0], x)


@pytest.mark.parametrize(
    ("name", "stamps", "rate"),
    [
        ("time (h)", (N / 6).round(2), 1 / 600),
        ("time (min)", (N / 60).round(2), 1),
        ("time", spelt(9.5 + N / 30, "{:.4g}"), 30),
    ],
)
def test_stamps_rounded_in_another_unit_or_to_significant_digits(name, stamps, rate, opened):
    data = opened(f"{name},x,y\n" + rows(stamps, X, Y))
    assert data.rate == pytest.approx(rate, rel=0.005)
    np.testing.assert_array_equal(data.X, [XY])


@pytest.mark.parametrize("separator", ",\t ")
def test_three_decimals_beside_a_whole_number(separator, opened):
    cells = ["5", *spelt(5 + X[1:], "{:.3f}")]
    data = opened(f"time{separator}x\n" + rows(N, cells, sep=separator))
    np.testing.assert_array_equal(data.X[0][:, 0], np.array(cells, float))


@pytest.mark.parametrize("footer", ["Peak,1,2", "Variance,1,2\nSkew,0,0", "Source: Lab 2, 2024"])
def test_a_footer_under_a_table_without_times(footer, opened):
    np.testing.assert_array_equal(opened("site,x,y\n" + rows("Ulm", X, Y) + footer).X, [XY])


def test_labels_that_begin_with_digits(opened):
    data = opened("quarter,x,y\n" + rows([f"{2000 + n // 4}Q{n % 4 + 1}" for n in N], X, Y))
    np.testing.assert_array_equal(data.X, [XY])


@pytest.mark.parametrize("name", ["reaction_time", "period (s)", "temps", "min", "count", "run", "h"])
def test_a_measurement_named_like_a_key(name, opened):
    data = opened(f"time,{name},y\n" + rows(TIME, X, Y))
    np.testing.assert_array_equal(data.X, [XY])


@pytest.mark.parametrize(
    "cell",
    [
        "9.9E+37",
        "-9.91E37",
        "3.4028235e38",
        "1e99",
        "1.797e308",
        "#DIV/0!",
        "-1.#IND",
        "OVRFLW",
        "OL",
        "-1e9",
        "-999.25",
        "32767",
        "NA",
        "-nan",
    ],
)
def test_what_stands_for_no_value(cell, opened):
    data = opened("time,x,y\n" + rows(TIME, [*X[:9], cell, *X[10:]], Y), resample=False)
    np.testing.assert_array_equal(data.X[0], np.where((N == 9)[:, None] & [True, False], np.nan, XY))


@pytest.mark.parametrize("spelling", ["{:,.2f}", "{:_.2f}", "{:,.0f}"])
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "'.", "\u202f,"])
def test_thousands(spelling, marks, opened):
    cells = [cell.translate(str.maketrans("_,.", marks[0] + marks)) for cell in spelt(2e6 * X, spelling)]
    np.testing.assert_allclose(opened("time\tx\n" + rows(N, cells, sep="\t")).X[0][:, 0], 2e6 * X)


@pytest.mark.parametrize(
    "labels",
    [
        ["A", "#2", "C"],
        ["#1", "#2", "#3"],
        ["# 1", "# 2", "# 3"],
        ["1", "%5", "ctrl"],
        ["slow", "NA", "average"],
        ["none", "01", "1"],
        ["0.5", "1.1", "1.10"],
    ],
)
def test_any_label_is_a_trial(labels, opened):
    data = opened("trial,x,y\n" + "".join(rows(label, X, Y) for label in labels))
    assert data.groups == [f"a:{label}" for label in labels]
    np.testing.assert_array_equal(data.X, [XY] * 3)


WELLS = [f"{row}{column}" for row in "AB" for column in (1, 2, 3)]
CURVES = (X + np.arange(6)[:, None]).round(4)
TRIALS, NUMBERS = [f"Trial {n}" for n in range(1, 7)], list("123456")


def across(label, cells):
    return ",".join(map(str, [label, *cells])) + "\n"


def in_rows(labels):
    return "".join(map(across, labels, CURVES))


WIDE = {
    "a plate": (across("Time,T° 600", WELLS) + rows([f"0:00:{n:02}" for n in N], 37 + Y / 9, *CURVES), WELLS),
    "trials": (across("time", TRIALS) + rows(N, *CURVES), TRIALS),
    "trials with their own times": (
        across("Trial 1,", [f"{n}," for n in TRIALS[1:]])
        + ",".join(["time,x"] * 6)
        + "\n"
        + rows(*(c for x in CURVES for c in (N, x))),
        TRIALS,
    ),
    "wells in rows": (across("Well", N) + in_rows(WELLS), WELLS),
    "times with units": (across("strain", spelt(1000 * N, "{} ms")) + in_rows("uvwxyz"), list("uvwxyz")),
    "subjects in rows": (across("subject,sex", spelt(N, "t{}")) + in_rows(spelt(NUMBERS, "{},f")), NUMBERS),
    "Tecan": (
        "Mode,Absorbance\nWavelength,600,nm\n\n"
        + across("Cycle Nr.", N + 1)
        + across("Time [s]", N)
        + across("Temp. [°C]", 37 + Y / 9)
        + in_rows(WELLS)
        + "\nEnd Time:,2024-03-05 10:00\n",
        WELLS,
    ),
    "a sheet": (
        [["Well", *N.tolist()], *([well, *x] for well, x in zip(WELLS, CURVES.tolist(), strict=True))],
        WELLS,
    ),
    "a plate that was stopped": (across("time", WELLS) + rows(N, *CURVES) + "0,,,,,,\n" * 3, WELLS),
    "times under the names": (
        across("Well,Content", ["Raw Data (600)"] * 40)
        + across(",Time [s]", N)
        + in_rows(spelt(WELLS, "{},Sample")),
        WELLS,
    ),
    "minutes and seconds": (
        across("Well", [f"{(n + 50) // 60} min {(n + 50) % 60} s" for n in N]) + in_rows(WELLS),
        WELLS,
    ),
    "runs with a colon": (
        ",".join(f"Run {n}: Time (s),Run {n}: Force" for n in NUMBERS)
        + "\n"
        + rows(*(c for x in CURVES for c in (N, x))),
        spelt(NUMBERS, "Run {}"),
    ),
    "blocks": ("".join(f"Run {n}\ntime,x\n{rows(N, x)}\n" for n, x in enumerate(CURVES)), NUMBERS),
    "gnuplot's blocks": ("# time x\n" + "\n\n".join(rows(N, x, sep=" ") for x in CURVES), NUMBERS),
}


@pytest.mark.parametrize("name", WIDE)
def test_several_recordings_without_a_trial_column(name, opened):
    content, labels = WIDE[name]
    data = opened(content)
    assert (data.groups, data.rate) == ([f"a:{label}" for label in labels], 1)
    np.testing.assert_array_equal(data.X, CURVES[..., None])
    np.testing.assert_array_equal(opened(content, like=data).X, data.X)


def test_rows_that_end_early(opened):
    curves = [curve[: 40 - 5 * n] for n, curve in enumerate(CURVES)]
    data = opened(across("Well", N) + "".join(map(across, WELLS, curves)))
    assert [x[:, 0].tolist() for x in data.X] == [curve.tolist() for curve in curves]


def test_a_variable_in_each_row(opened):
    data = opened(across("time", TIME) + across("x", X) + across("y", Y))
    assert (data.columns, data.rate) == (("x", "y"), 10)
    np.testing.assert_array_equal(data.X, [XY])


@pytest.mark.parametrize(
    "names", ["ch1 ch2 ch3 ch4 ch5 ch6", "T1 T2 T3 T4 T5 T6", "A0 A1 A2 A3 A4 A5", "C3 C4 F3 F4 O1 O2"]
)
def test_channels_are_one_recording(names, opened):
    np.testing.assert_array_equal(opened(across("time", names.split()) + rows(N, *CURVES)).X, [CURVES.T])


BIG = (10 * X + 20).round(3)
UNCLEAR = {
    "mice": (
        across("time", spelt(NUMBERS, "mouse{}")) + rows(N, *CURVES),
        "--layout columns",
        {"layout": "columns"},
        CURVES[..., None],
    ),
    "one row of wells": (
        across("time", spelt(NUMBERS, "A{}")) + rows(N, *CURVES),
        "--layout long",
        {"layout": "long"},
        [CURVES.T],
    ),
    "names in rows": (in_rows("uvwxyz"), "--layout rows", {"layout": "rows"}, CURVES[..., None]),
    "variables in rows": (in_rows("uvwxyz"), "--layout transposed", {"layout": "transposed"}, [CURVES.T]),
    "doses in rows": (
        across("dose", 10 * N) + in_rows(N[:6] / 2),
        "--layout rows",
        {"layout": "rows"},
        CURVES[..., None],
    ),
    "wells far apart": (
        "time,A1,A2,B1,D7,H11,H12\n" + rows(N, *CURVES),
        "--layout columns",
        {"layout": "columns"},
        CURVES[..., None],
    ),
    "replicates of one name": (
        "time,WT,WT,WT,KO,KO,KO\n" + rows(N, *CURVES),
        "--layout columns",
        {"layout": "columns"},
        CURVES[..., None],
    ),
    "tables side by side": (
        "time,x,y,time,x,y\n" + rows(TIME, X, Y, TIME, Y, X),
        "--layout columns",
        {"layout": "columns"},
        [XY, XY[:, ::-1]],
    ),
    "groups with their own clocks": (
        "Left,,Right,\ntime,x,time,x\n" + rows(TIME, X, TIME, Y),
        "--layout columns",
        {"layout": "columns"},
        XY.T[..., None],
    ),
    "bare rows": (
        "".join(across(x[0], x[1:]) for x in CURVES),
        "--layout rows",
        {"layout": "rows"},
        CURVES[..., None],
    ),
    "a sine and a cosine": (
        rows(spelt(X, "{:g}"), spelt(Y / 2, "{:g}")),
        "--header none",
        {"header": "none"},
        [XY / [1, 2]],
    ),
    "numbered channels": ("101,205\n" + rows(X, Y), "--header 1", {"header": 1}, [XY]),
    "one bare column with commas": (rows(commas(X)), "--separator ';'", {"separator": ";"}, [X[:, None]]),
    "points between thousands": (
        "time\tx\n" + rows(N, [f"{x:,.0f}".replace(",", ".") for x in 1e3 + 500 * X], sep="\t"),
        "--decimal",
        {"decimal": ","},
        [(1e3 + 500 * X).round()[:, None]],
    ),
    "a header twice": (("x,y\n" + rows(X, Y)) * 2, "--layout blocks", {"layout": "blocks"}, [XY] * 2),
    "time starts again": (CLEAN + BODY, "--layout blocks", {"layout": "blocks"}, [XY] * 2),
    "conditions": (
        "drug,x,y\n" + rows("a", X, Y) + rows("b", X, Y),
        "--trial drug",
        {"trial": "drug"},
        [XY] * 2,
    ),
    "two tables": (CLEAN + "\ntime,u,v\n" + rows(TIME, Y, X), "--header 43", {"header": 43}, [XY[:, ::-1]]),
    "the first of two tables": (CLEAN + "\ntime,u\n" + rows(TIME, Y) * 3, "--header", {"header": 1}, [XY]),
    "an empty row": (
        "x,y\n" + rows(X[:9], Y[:9]) + ",\n" + rows(X[9:], Y[9:]),
        "--empty-rows skip",
        {"empty_rows": "skip"},
        [XY],
    ),
    "lost rows": (
        "x,y\n" + rows(X, Y) + ",\n" * 30 + rows(X, Y),
        "--empty-rows missing",
        {"empty_rows": "missing"},
        [XY] * 2,
    ),
    "points": (
        "time;x\n" + rows(N, spelt(BIG, "{:.3f}"), sep=";"),
        "--decimal",
        {"decimal": ","},
        [1000 * BIG[:, None]],
    ),
    "commas between commas": ("x\n" + rows(commas(X)), "--separator", {"separator": ";"}, [X[:, None]]),
    "a rising first column": ("X_Value,x,y\n" + BODY, "--time X_Value", {"time": "X_Value"}, [XY]),
    "a sweep": ("volts,x\n" + rows(TIME, X), "--time none", {"time": "none", "rate": 1}, [np.c_[TIME, X]]),
    "replicates": (
        "time,x\n" + rows(N // 4, X + N % 4),
        "--time none",
        {"time": "none", "rate": 1},
        [(X + N % 4)[:, None]],
    ),
    "days or seconds": (
        "time,x,y\n" + rows(45356 + N / 24, X, Y),
        "--unit time=days",
        {"units": {"time": "days"}},
        [XY],
    ),
    "day or month": (
        "date,x\n" + rows(spelt(N[1:13], "{:02}/01/2024"), X[:12]),
        "--dates day-first",
        {"dates": "day-first"},
        [X[:12, None]],
    ),
    "a word": ("time,x,y\n" + BODY + "4.0,BLQ,1\n", "--missing", {"missing": "BLQ"}, [XY]),
    "a sparse column": (
        "time,x,y,z\n" + rows(TIME, X, Y, [1, 2, *[""] * 38]),
        "--ignore",
        {"ignore": "z"},
        [XY],
    ),
    "a title like a header": ("Time course,Ann\n" + BODY, "--header none", {"header": "none"}, [XY]),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_the_option_that_is_named_decides(name, opened):
    content, named, options, right = UNCLEAR[name]
    with pytest.raises(ValueError, match=named):
        opened(content)
    np.testing.assert_allclose(opened(content, **options).X, right, atol=1e-9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time,x,y\n" + rows(*map(commas, (TIME, X, Y))), "line 1: it has 3 names for 6 columns"),
        (f"time x y\n{SPACED}4.0 1\n4.1 1 2\n", "line 42: it has 2 cells"),
        (f'time,x,y,note\n{FIRST[:-1]},"5 inch\n{SECOND[:-1]},6"\n', "line 21: a cell runs on"),
        (f'"a\nb"\ntime,x,y\n{FIRST}ERR,1,2\n{SECOND}', "line 24: 'ERR'"),
    ],
)
def test_what_cannot_be_mended_is_named(content, message, opened):
    with pytest.raises(ValueError, match=message):
        opened(content)

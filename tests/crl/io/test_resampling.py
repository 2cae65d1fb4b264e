"""Resampling invents no frame, bridges no long gap and averages no signal away."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import PchipInterpolator

from crl.io import read

TIME = np.arange(3000) / 100
FAST = np.sin(2 * np.pi * 5 * TIME)
SLOW = pd.DataFrame({"time": TIME, **{f"slow_{n}": np.sin(0.2 * TIME + n) for n in range(4)}})


@pytest.mark.parametrize("name", ["x", "input_0"])
@pytest.mark.parametrize(
    ("background", "fast"),
    [
        (0, FAST),
        (TIME, FAST),
        (10 * np.sin(0.3 * TIME), FAST),
        (0, FAST + np.random.default_rng(0).normal(0, 0.3, 3000)),
        (0, np.sin(TIME * (10 + TIME / 2))),
        (0, np.exp(-(((TIME % 1 - 0.5) / 0.04) ** 2))),
    ],
)
def test_a_fast_signal_beside_slow_ones_is_kept(name, background, fast):
    data, without = read(SLOW.assign(**{name: background + fast})), background + 0 * TIME
    kept = (data.inputs or data.X)[0][:, -1] - np.interp(data.times[0], TIME, without)
    assert kept.std() > 0.7 * fast.std()


def test_noise_does_not_hold_the_rate_up():
    assert read(SLOW.assign(x=np.random.default_rng(0).normal(size=3000))).rate == read(SLOW).rate < 2


def test_a_slow_file_does_not_erase_the_signal_of_a_fast_one():
    frames = [SLOW.assign(x=FAST), SLOW.assign(x=TIME)[::20]]
    with pytest.raises(ValueError, match=r"table_1 has 5 frames .* 'x' in table_0 .* --rate 5"):
        read(frames)
    assert read(frames, rate=5).rate == 5


def test_a_run_invents_no_frames_for_a_slower_recording():
    frame = pd.DataFrame({"time": TIME, "x": FAST})
    with pytest.raises(ValueError, match=r"25 frames a second, and the run needs 100.* --rate 25"):
        read(frame[::4], like=read(frame))
    assert len(read(frame[::4], like=read(frame[::4], rate=100)).X[0]) == 2997


@pytest.mark.parametrize("period", [7, 11, 22])
@pytest.mark.parametrize("emptied", [False, True])
def test_a_gap_is_long_if_the_signal_turns_within_it(period, emptied):
    frame = pd.DataFrame({"time": TIME, "x": np.sin(2 * np.pi * 100 * TIME / period)})
    gap = (frame.index >= 500) & (frame.index < 510)
    data = read(frame.assign(x=frame["x"].mask(gap)) if emptied else frame[~gap])
    assert [len(x) for x in data.X] == [500, 2490]
    assert len(read(SLOW[~gap]).X) == 1


def test_columns_that_are_recorded_in_turns():
    frame = pd.DataFrame({"time": TIME, "x": np.sin(30 * TIME), "y": np.cos(30 * TIME)})
    data = read(frame.assign(x=frame["x"][::2], y=frame["y"][1::2]))
    np.testing.assert_allclose(data.X[0], frame[["x", "y"]][1:-1], atol=0.05)


def test_a_late_sample_is_recorded_and_counted():
    frame = pd.DataFrame({"time": [0, 0.5, 1, 2, 3, 4, 5, 7, 24], "x": [0, 4, 7, 6, 5, np.nan, 4, 3, 1]})
    whole = read(frame, resample=False)
    np.testing.assert_array_equal(np.c_[whole.times[0], whole.X[0]], frame)
    even = read(frame)
    assert even.times[0][-1] <= 7
    assert (even.plan.counts["short_pieces"], even.plan.rows_used) == (1, 8)


@pytest.mark.parametrize(
    ("start", "turn"), [(-np.pi, 2 * np.pi), (0, 2 * np.pi), (-180, 360), (0, 360), (0, 180)]
)
@pytest.mark.parametrize("rate", [None, 10, 13, 100])
def test_an_angle_is_averaged_around_its_circle(start, turn, rate):
    frame = pd.DataFrame({"time": TIME, "angle": (0.47 * turn * TIME) % turn + start})
    data = read(frame.drop([212, 213]), rate=rate)
    angle = data.X[0][:, 0]
    off = (angle - start - 0.47 * turn * data.times[0] + turn / 2) % turn - turn / 2
    assert np.abs(off).max() < 1e-3 * turn
    assert start <= angle.min() < angle.max() <= start + turn


def test_a_long_recording_is_interpolated_as_a_whole():
    time = np.arange(45_000) + np.random.default_rng(0).uniform(-0.2, 0.2, 45_000)
    time[[0, -1]] = 0, 44_999
    data = read(pd.DataFrame({"time": time, "x": np.sin(time)}))
    grid = np.linspace(time[0], time[-1], len(data.X[0]))
    np.testing.assert_allclose(data.X[0][:, 0], PchipInterpolator(time, np.sin(time))(grid), atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("german", [False, True])
def test_a_csv_takes_under_five_times_its_size(german, tmp_path):
    pool = [",".join(f"{x:.4f}" for x in row) for row in np.random.default_rng(0).normal(size=(97, 8))]
    text = "Rig 2\ntime,a,b,c,d,e,f,g,h\n" + "".join(f"{n / 100},{pool[n % 97]}\n" for n in range(200_000))
    (path := tmp_path / "a.csv").write_text(text.replace(",", ";").replace(".", ",") if german else text)
    program = (
        "import re, sys, crl.io\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak(); crl.io.read(sys.argv[1]); print(peak() - before)"
    )
    grown = subprocess.run([sys.executable, "-c", program, path], capture_output=True, check=True).stdout
    assert 1024 * int(grown) < 5 * len(text)

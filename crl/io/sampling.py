"""Turns a trial into evenly sampled pieces, and chooses the rate at which to model them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.io.notes import Kind, Notes
from crl.io.table import check_size
from crl.io.trials import Trial
from crl.validation import Floats

SAME_RATE = 0.01
_FILLED_SHARE, _FILLED_STEPS = 0.05, (3, 12)
# A step should move the livelier columns by under half of their spread: above noise, yet predictable.
_LARGEST_STEP, _LIVELY, _LEAST_FRAMES, _PIECES_TO_SURVEY = 0.42, 0.75, 30, 200


class Piece(NamedTuple):
    """A stretch of a recording without a long gap."""

    recording: str
    values: Floats  # [step, column], and then the inputs.
    start: float  # The time of the first step.
    rate: float
    frames: NDArray[np.intp]  # The input's rows that it spans,
    frame_times: Floats  # and their times.

    @property
    def times(self) -> Floats:
        return self.start + np.arange(len(self.values)) / self.rate


def regularise(name: str, trial: Trial, notes: Notes) -> Iterator[Piece]:
    """Fills short gaps and splits at long ones. The pieces keep the trial's own rate."""
    complete = np.flatnonzero(~np.isnan(trial.values).any(1))
    if len(complete) < 2:
        notes.add(Kind.EMPTY_RECORDINGS, name)
        return
    steps = np.diff(trial.times)
    usual = float(np.median(steps))
    if len(complete) == len(trial.times) and np.ptp(steps) < 1e-6 * usual:
        yield Piece(name, trial.values, trial.times[0], _round(1 / usual), trial.frames, trial.times)
        return
    most = np.clip(round(_FILLED_SHARE * len(trial.times)), *_FILLED_STEPS)
    cuts = np.flatnonzero(np.diff(trial.times[complete]) > (most + 1.5) * usual) + 1
    if len(cuts):
        notes.add(Kind.LONG_GAPS, name, len(cuts))
    if at_the_ends := int(complete[0] + len(trial.times) - 1 - complete[-1]):
        notes.add(Kind.INCOMPLETE_ENDS, name, at_the_ends)
    short = steps[np.abs(steps / usual - 1) < 0.55]
    usual = float(short.mean()) if len(short) else usual
    for first, end in pairwise([0, *cuts, len(complete)]):
        rows = slice(complete[first], complete[end - 1] + 1)
        if end - first > 1:
            values, times = trial.values[rows], trial.times[rows]
            yield Piece(
                name,
                _on_a_grid(name, values, times, usual, notes),
                times[0],
                _round(1 / usual),
                trial.frames[rows],
                times,
            )


def _on_a_grid(name: str, values: Floats, times: Floats, step: float, notes: Notes) -> Floats:
    places, counts = (times - times[0]) / step, np.round(np.diff(times) / step)
    whole = np.concatenate([[0], np.cumsum(counts)])
    drift = places - whole * places[-1] / max(whole[-1], 1)
    # Times that were rounded when they were written are even all the same.
    rounding = (
        next((10.0**-n for n in range(7) if np.allclose(np.round(times, n), times, 0, 1e-9)), 0.0) / step
    )
    if counts.min() >= 1 and np.abs(drift).max() <= max(0.02, rounding if rounding < 0.5 else 0):
        places = whole
        if filled := int(whole[-1] + 1 - len(times) + np.isnan(values).any(1).sum()):
            notes.add(Kind.SHORT_GAPS, name, filled)
        else:
            return values
    else:
        notes.add(Kind.UNEVEN_TIMES, name, len(times))
    grid = np.arange(int(places[-1] + 1e-6) + 1).clip(max=places[-1])
    return np.stack(
        [_interpolate(places[known], c[known], grid) for c in values.T for known in [~np.isnan(c)]], 1
    )


def resample(piece: Piece, rate: float) -> Piece:
    """A lower rate averages the frames that it joins."""
    ratio, values = piece.rate / rate, piece.values
    if abs(ratio - 1) <= SAME_RATE:
        return piece
    width = min(max(1, round(ratio)), len(values))
    check_size(f"At this rate, {piece.recording}", int(len(values) / ratio), values.shape[1])
    if abs(ratio / width - 1) <= SAME_RATE:
        rate = piece.rate / width
        values = values[: len(values) // width * width].reshape(-1, width, values.shape[1]).mean(1)
    else:
        values = np.lib.stride_tricks.sliding_window_view(values, width, 0).mean(-1)
        if len(values) > 1:
            values = _interpolate(np.arange(len(values)), values, np.arange(0, len(values) - 1 + 1e-9, ratio))
    return piece._replace(values=values, start=piece.start + (width - 1) / 2 / piece.rate, rate=rate)


def choose_rate(pieces: Sequence[Piece], moving: NDArray[np.intp]) -> float:
    """The lowest of the files' rates, divided by as much as leaves the motion smooth and the pieces long.

    `moving` are the columns that change.
    """
    rates = np.array([piece.rate for piece in pieces])
    rate = _round(float(np.median(rates[rates < 1.1 * rates.min()])))
    survey = [
        resample(piece, rate).values[:, moving] for piece in pieces[:: -(-len(pieces) // _PIECES_TO_SURVEY)]
    ]
    spread = np.average([x.var(0) for x in survey], 0, [len(x) for x in survey])
    surveyed = spread > 0  # A column may change only in pieces outside the survey.
    stride, length = 1, np.median([len(x) for x in survey])
    while surveyed.any() and (longer := stride + max(1, stride // 4)) <= length / _LEAST_FRAMES:
        steps = np.concatenate([np.diff(x[::longer], axis=0) for x in survey])[:, surveyed]
        if np.quantile(np.sqrt(np.mean(steps**2, 0) / spread[surveyed]), _LIVELY) > _LARGEST_STEP:
            break
        stride = longer
    return rate / stride


def _interpolate(places: np.ndarray, values: Floats, grid: np.ndarray) -> Floats:
    """Straight lines would flatten the accelerations, and a spline would overshoot."""
    from scipy.interpolate import PchipInterpolator

    return PchipInterpolator(places, values)(grid)


def _round(rate: float) -> float:
    return float(f"{rate:.5g}")

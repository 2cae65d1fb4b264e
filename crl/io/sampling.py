"""Resamples what was recorded, for a model that needs even steps and no missing value."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.io.angles import around_circles
from crl.io.notes import Kind, Notes
from crl.io.table import check_size
from crl.io.vocabulary import DAY, HOUR
from crl.validation import Floats

SAME_RATE = 0.01
_FILLED_SHARE, _FILLED_STEPS, _SAMPLED_ROWS = 0.05, (3, 12), 20_000
_POWERS = 10.0 ** np.arange(7)


class Piece(NamedTuple):
    """A recording as it was recorded, or once it is resampled, a stretch of one without a long gap."""

    recording: str
    values: Floats  # [step, column], and then the inputs.
    times: Floats  # [step]
    rate: float
    frames: NDArray[np.intp]  # The input's rows that it spans,
    frame_times: Floats  # and their times.
    spare_rows: int = 0  # How many of the last of those are in no step.


def as_recorded(name: str, values: Floats, times: Floats, frames: NDArray[np.intp]) -> Piece:
    """Its rate is that of the usual step."""
    steps = np.diff(times)
    usual = float(np.median(steps[steps > 0])) if steps.any() else 1.0
    return Piece(name, values, times, round_rate(1 / usual), frames, times)


def regularise(piece: Piece, notes: Notes, wanted_rate: float | None) -> Iterator[Piece]:
    """Fills short gaps and splits at long ones. The pieces keep the recording's own rate."""
    name, values, times = piece.recording, piece.values, piece.times
    steps, gaps = np.diff(times), np.isnan(values).any(0)
    usual = float(np.median(steps))
    rounded = _are_rounded(times, steps)
    if rounded:
        usual = float(steps.mean())
        times = times[0] + usual * np.arange(len(times))
        steps = np.diff(times)
    if not gaps.any() and (rounded or np.ptp(steps) < 1e-6 * usual):
        yield piece._replace(rate=round_rate(1 / usual))
        return

    # A gap within one of the model's steps gives it no frame that was not recorded.
    longest = max((fillable_steps(values) + 1.5) * usual, 1.5 / (wanted_rate or np.inf))
    covered, joined = np.ones(len(times), bool), steps <= longest
    knowns = {
        n: np.flatnonzero(~np.isnan(values[:, n])).astype(np.int32) for n in np.flatnonzero(gaps).tolist()
    }
    for known in knowns.values():
        # The stretch between each two known cells is short or long as a whole.
        short = np.concatenate([[False], np.diff(times[known]) <= longest, [False]])
        bridged = short[np.searchsorted(known, np.arange(len(steps)), "right")]
        reached = np.append(bridged, False)
        reached[known] = True
        covered &= reached
        joined &= bridged
    if not len(rows := np.flatnonzero(covered)):
        notes.add(Kind.INCOMPLETE_ENDS, name, len(times))
        return
    cuts = np.flatnonzero((np.diff(rows) > 1) | ~joined[rows[:-1]]) + 1
    notes.add(Kind.LONG_GAPS, name, len(cuts))
    notes.add(Kind.INCOMPLETE_ENDS, name, len(times) - 1 - int(np.ptp(rows)))
    notes.add(Kind.ROWS_IN_GAPS, name, int(np.ptp(rows)) + 1 - len(rows))
    ordinary = steps[np.abs(steps / usual - 1) < 0.55]
    usual = float(ordinary.mean()) if len(ordinary) else usual
    for first, end in pairwise([0, *cuts, len(rows)]):
        own = slice(rows[first], rows[end - 1] + 1)
        # A cell at either end may be filled from the nearest ones outside.
        before = min(
            [own.start, *(known[np.searchsorted(known, own.start, "right") - 1] for known in knowns.values())]
        )
        after = max(
            [own.stop - 1, *(known[np.searchsorted(known, own.stop - 1)] for known in knowns.values())]
        )
        part, step = values[own], usual
        if end - first > 1:
            inner = slice(own.start - before, own.stop - before)
            part, step = _on_a_grid(
                name, values[before : after + 1], times[before : after + 1], inner, usual, notes
            )
        rate = round_rate(1 / step)
        yield Piece(
            name,
            part,
            times[own.start] + np.arange(len(part)) / rate,
            rate,
            piece.frames[own],
            piece.times[own],
        )


def _last_digit(times: Floats) -> float:
    """The unit to which the times were rounded, or 0."""
    since = times[:1000] - np.floor(times[0])
    slack = 1e-9 + 4 * np.spacing(abs(times[0]))
    scaled = since * _POWERS[:, None]
    fits = np.abs(scaled.round() - scaled).max(1) <= slack * _POWERS
    return float(1 / _POWERS[fits.argmax()]) if fits.any() else 0.0


def _rounding(times: Floats, step: float) -> float:
    """The last digit of times with decimals, in seconds, or 0. They may have been minutes, hours or days.

    Times that keep a number of significant digits are coarsest at the end.
    """
    for scale in (DAY, HOUR, 60.0):
        if 0 < (digit := _last_digit(times / scale)) < min(1, 0.65 * step / scale):
            return digit * scale
    digit = _last_digit(times)
    return max(digit, _last_digit(times[-20:]) % 1) if 0 < digit < 1 else 0.0


def _are_rounded(times: Floats, steps: Floats) -> bool:
    """Whether these are even times, written with too few digits. One or two longer steps are gaps."""
    if np.ptp(steps) <= 1e-6 * steps[0]:
        return False
    unit = _rounding(times, float(np.median(steps)))
    longer = np.count_nonzero(steps > steps.min() + unit / 2)
    if not unit or not 3 <= longer <= len(steps) - 3:
        return False
    places = np.arange(len(times)) - (len(times) - 1) / 2
    slope = places @ (times - times[0]) / (places @ places)
    return bool(np.ptp(times - times[0] - slope * places) <= 1.1 * unit)


def fillable_steps(values: Floats) -> int:
    """The most steps that a gap may lack. Past the fewest, the signal must move by under its spread."""
    least, most = _FILLED_STEPS
    most = min(most, round(_FILLED_SHARE * len(values)))
    sample = values[:_SAMPLED_ROWS]

    def mean_square(x: Floats) -> Floats:
        return np.nansum(x**2, 0) / np.isfinite(x).sum(0).clip(1)

    variance = mean_square(sample - np.nansum(sample, 0) / np.isfinite(sample).sum(0).clip(1))
    noise = mean_square(np.diff(sample, axis=0))  # White noise adds as much at every lag.
    for lag in range(2, most + 2) if most > least else ():
        if (np.abs(mean_square(sample[lag:] - sample[:-lag]) - noise) > variance).any():
            return max(least, lag - 2)
    return max(least, most)


def _on_a_grid(
    name: str, values: Floats, times: Floats, inner: slice, step: float, notes: Notes
) -> tuple[Floats, float]:
    """The grid spans the rows `inner`. Returns the values on it, and its step."""
    places = (times - times[inner.start]) / step
    own, counts = places[inner], np.round(np.diff(times[inner]) / step)
    whole = np.concatenate([[0], np.cumsum(counts)])
    drift = own - whole * own[-1] / max(whole[-1], 1)
    rounding = _last_digit(times) / step
    if counts.min() >= 1 and np.abs(drift).max() <= max(0.02, rounding if rounding < 0.5 else 0):
        places[inner.stop :] += whole[-1] - own[-1]
        places[inner] = whole
        if not (filled := whole[-1] + 1 - len(own) + np.isnan(values[inner]).any(1).sum()):
            return values[inner], step
        notes.add(Kind.SHORT_GAPS, name, filled)
    else:
        notes.add(Kind.UNEVEN_TIMES, name, len(own))
        # A step that is shorter by a hair lets the grid end on the last sample.
        if 0.5 < own[-1] % 1 < 1 - 1e-6 and (stretch := np.ceil(own[-1]) / own[-1]) < 1 + SAME_RATE:
            places *= stretch
            step /= stretch
    grid = np.arange(int(own[-1] + 1e-6) + 1).clip(max=own[-1])

    def fill(columns: Floats) -> Floats:
        result = np.empty((len(grid), columns.shape[1]))
        for n, column in enumerate(columns.T):
            known = ~np.isnan(column)
            result[:, n] = _interpolate(places[known], column[known], grid)
        return result

    return around_circles(fill, values), step


def resample(piece: Piece, rate: float) -> Piece:
    """A lower rate averages the frames that it joins."""
    ratio = piece.rate / rate
    if abs(ratio - 1) <= SAME_RATE:
        return piece
    width = min(max(1, round(ratio)), len(piece.values))
    check_size(f"At this rate, {piece.recording}", int(len(piece.values) / ratio), piece.values.shape[1])
    divides = abs(ratio / width - 1) <= SAME_RATE

    def change(values: Floats) -> Floats:
        if divides:
            return values[: len(values) // width * width].reshape(-1, width, values.shape[1]).mean(1)
        values = np.lib.stride_tricks.sliding_window_view(values, width, 0).mean(-1)
        grid = np.arange(0, len(values) - 1 + 1e-9, ratio)
        return _interpolate(np.arange(len(values)), values, grid) if len(values) > 1 else values

    values, rate = around_circles(change, piece.values), piece.rate / width if divides else rate
    times = piece.times[0] + (width - 1) / 2 / piece.rate + np.arange(len(values)) / rate
    reach = (width - 1) / 2 + (0.5 if divides else 0.999)
    spare = np.count_nonzero(piece.frame_times > times[-1] + reach / piece.rate)
    return piece._replace(values=values, times=times, rate=rate, spare_rows=int(spare))


def _interpolate(places: np.ndarray, values: Floats, grid: np.ndarray) -> Floats:
    """Straight lines would flatten the accelerations, and a spline would overshoot."""
    from scipy.interpolate import PchipInterpolator

    result = np.empty((len(grid), *values.shape[1:]))
    for start in range(0, len(grid), _SAMPLED_ROWS):  # The curve between two points depends on four.
        part = slice(start, start + _SAMPLED_ROWS)
        first, last = np.searchsorted(places, grid[part][[0, -1]])
        near = slice(max(0, first - 3), last + 3)
        result[part] = PchipInterpolator(places[near], values[near])(grid[part])
    return result


def round_rate(rate: float) -> float:
    return float(f"{rate:.5g}")

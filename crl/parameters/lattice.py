"""Evenly spaced frames, as the one-step model needs them. No value is changed or made up."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from crl.parameters.measurements import Mask, Measurements
from crl.validation import Floats

_SLACK = 0.02  # In steps.
_MOST_FRAMES_A_ROW = 100
_ENOUGH = 0.9  # The share of the values that complete stretches must hold.


def usual_step(data: Measurements) -> float:
    steps = np.concatenate([np.diff(t) for t in data.times])
    return float(np.median(steps[steps > 0])) if steps.any() else 1.0


def places(times: Floats, step: float) -> np.ndarray | None:
    """The frame of each row, or None if the rows lie between frames."""
    gaps = np.diff(times) / step
    whole = gaps.round()
    if (np.abs(gaps - whole) > _SLACK).any() or (whole < 1).any():
        return None
    return np.append(0, whole.cumsum()).astype(np.intp)


def spread_out(data: Measurements, step: float) -> tuple[Measurements, list[np.ndarray]]:
    """With a row of NaN for each frame that was skipped. Also returns where the given rows are."""
    frames = []
    for n, t in enumerate(data.times):
        if (own := places(t, step)) is None or own[-1] > _MOST_FRAMES_A_ROW * len(t):
            raise ValueError(
                f"This model takes steps of {step:g}, and the times of recording {n} are not that far apart. "
                'For other times, fit with kind="rollout".'
            )
        frames.append(own)

    def spread(x: Floats, own: np.ndarray) -> Floats:
        if own[-1] < len(own):
            return x
        full = np.full((own[-1] + 1, x.shape[1]), np.nan)
        full[own] = x
        return full

    values, inputs = (list(map(spread, part, frames)) for part in (data.values, data.inputs))
    times = [t[0] + step * np.arange(len(x)) for t, x in zip(data.times, values, strict=True)]
    return Measurements(values, times, inputs, data.groups), frames


def pieces(data: Measurements, least: int) -> tuple[Measurements, np.ndarray]:
    """The stretches of at least so many complete frames, and the trajectory of each. `data` is spread out."""
    found = []
    for n, (x, u) in enumerate(zip(data.values, data.inputs, strict=True)):
        whole = np.isnan(x).sum(1) == 0
        joined = whole[:-1] & whole[1:] & ~np.isnan(u[:-1]).any(1)
        ends = [0, *(np.flatnonzero(~joined) + 1), len(x)]
        found += [(n, slice(*pair)) for pair in pairwise(ends) if pair[1] - pair[0] >= least]
    owner = np.array([n for n, _ in found], np.intp)
    return data.select(owner).keep([rows for _, rows in found]), owner


def cut(data: Measurements, resets: Sequence[Mask]) -> tuple[Measurements, np.ndarray]:
    """Cuts after each marked frame. Also returns the trajectory of each part, whose group it keeps."""
    ends = [[0, *(np.flatnonzero(marks[:-1]) + 1), len(marks)] for marks in resets]
    owner = np.repeat(np.arange(len(data)), [len(own) - 1 for own in ends])
    return data.select(owner).keep([slice(*pair) for own in ends for pair in pairwise(own)]), owner


def even_view(data: Measurements, least: int) -> tuple[Measurements | None, str]:
    """The complete stretches, if they hold nearly all of the data. Otherwise None, and the reason."""
    step = usual_step(data)
    if any((own := places(t, step)) is None or own[-1] > _MOST_FRAMES_A_ROW * len(t) for t in data.times):
        return None, "the times are uneven"
    whole, owner = pieces(spread_out(data, step)[0], least)
    if not (covered := np.isin(data.groups, data.groups[owner])).all():
        return None, f"X[{covered.argmin()}] has too few time steps without a gap, where {least} are needed"
    if sum(x.size for x in whole.values) < _ENOUGH * sum(np.isfinite(x).sum() for x in data.values):
        return None, "many values lie between gaps"
    return whole, ""

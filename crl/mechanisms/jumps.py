"""Finds the steps at which the weights jump, and so where the smooth path must break."""

import numpy as np
from numpy.typing import NDArray
from scipy.signal import find_peaks

from crl.mechanisms.smoother import Cells, Likelihood
from crl.validation import Floats

_LEAST_JUMP = 0.15  # The weight that changes hands.
_CELLS = 24  # To either side of a candidate, in which it is tested.
_TIMESCALES = np.geomspace(2, 512, 7)  # In those cells.
_FACE = 4  # The regimes that take part in a test.

Steps = NDArray[np.intp]


def find_jumps(
    likelihood: Likelihood, weights: Floats, width: float, known: Steps, least_odds: float
) -> Steps:
    """The first steps after the jumps.

    The candidates are those `known`, and where the path `weights`, which is blurred over `width` steps, is
    steepest. One is kept if a break makes the steps around it more likely by the log-odds `least_odds`.
    """
    steps, reach = len(weights), max(2, round(2 * width))
    places = np.arange(steps)
    before, after = weights[(places - reach).clip(0)], weights[(places + reach - 1).clip(max=steps - 1)]
    peaks = find_peaks(
        np.abs(after - before).sum(1) / 2,
        _LEAST_JUMP,
        distance=reach,
        prominence=_LEAST_JUMP / 2,
        wlen=8 * reach,
    )[0]
    if len(known):
        nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, peaks)]
        peaks = peaks[np.abs(peaks - nearest) > reach]
    rough = np.union1d(peaks, known)
    if not len(rough):
        return rough
    middles = np.concatenate([[0], (rough[1:] + rough[:-1]) // 2, [steps]])
    sides = (
        weights[np.maximum(rough - reach, middles[:-1])],
        weights[np.minimum(rough + reach, middles[1:]) - 1],
    )
    placed = [
        _place(likelihood, max(low, step - reach), min(high, step + reach), left, right)
        for step, low, high, left, right in zip(rough, middles[:-1], middles[1:], *sides, strict=True)
    ]
    candidates, kept = np.unique(placed, return_index=True)
    faces = np.argsort(-(sides[0] + sides[1])[kept], 1)[:, :_FACE]
    inner = (candidates > 0) & (candidates < steps)
    candidates, faces = candidates[inner], faces[inner]
    if not len(candidates):
        return candidates
    return candidates[_log_odds(likelihood, candidates, faces, max(1, round(width / 3))) > least_odds]


def _place(likelihood: Likelihood, low: int, high: int, left: Floats, right: Floats) -> int:
    """The step from `low` to `high` at which a jump between the two mixtures is most likely."""
    gains = (likelihood.information[low:high] - likelihood.precision[low:high] @ (left + right) / 2) @ (
        left - right
    )
    return low + int(np.append(0, gains.cumsum()).argmax())


def _log_odds(likelihood: Likelihood, candidates: Steps, faces: Steps, size: int) -> Floats:
    """Of a break against none, each at its best timescale, over the steps up to the next candidates."""
    bounds, parts = [0, *candidates, len(likelihood.information)], []
    for n, face in enumerate(faces):
        steps = candidates[n] + np.arange(-_CELLS * size, _CELLS * size)
        inside = (steps >= bounds[n]) & (steps < bounds[n + 2])
        rows = steps.clip(bounds[n], bounds[n + 2] - 1)[:, None]
        information = likelihood.information[rows, face] * inside[:, None]
        precision = likelihood.precision[rows[..., None], face[:, None], face] * inside[:, None, None]
        parts.append(
            [part.reshape(-1, size, *part.shape[1:]).sum(1, float) for part in (information, precision)]
        )
    local = Likelihood(*map(np.concatenate, zip(*parts, strict=True)))
    cells = np.arange(len(local.information))
    smooth, broken = (Cells(local, cells % length == 0) for length in (2 * _CELLS, _CELLS))
    whole = np.max([smooth.log_evidence(timescale) for timescale in _TIMESCALES], 0)
    halves = np.max([broken.log_evidence(timescale).reshape(-1, 2).sum(1) for timescale in _TIMESCALES], 0)
    return halves - whole

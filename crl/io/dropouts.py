"""Notices where a sensor wrote a placeholder instead of a measurement."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crl.io.notes import Kind, Notes
from crl.validation import Floats

_PLACEHOLDERS = (
    *(-999, -999.25, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999, -9999999),
    *(9999, 99999, 999999, 9999999),
)
# These are often measurements too, so they must lie further from the signal.
_ORDINARY = (
    *(-99, -99.9, -99.99, 999, 999.9, 999.99, 9999.9, 9999.99, 99999.9, -888, -8888, -6999, -7999),
    *(-32768, -32767, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1, -1e9, 1e9, -1e10, 1e10),
)
_OVERLOADS = (9.9e37, 9.91e37)  # What instruments send for infinity and NaN, by the SCPI standard.
_HUGE = 1e20
_JUMP = 6  # Times the usual large step.


def find_placeholders(column: Floats, missing: Sequence[float] | None) -> NDArray[np.bool_]:
    """Marks the cells that hold one of `missing`, or by default a number like -999, far from the signal.

    Zero is too often a measurement, so `flag_dropouts` only points it out.
    """
    if missing is not None:
        return _among(column, missing)
    sizes = np.abs(column)
    if not (sizes >= 99).any():
        return np.zeros(len(column), bool)
    overloads, huge = _among(sizes, _OVERLOADS), sizes >= _HUGE
    rest = sizes[sizes < _HUGE]
    if huge.any() and len(rest) and 0 < 1e9 * rest.max() < sizes[huge].min() and len(set(sizes[huge])) <= 3:
        overloads = huge  # Such as 1e99, or the largest float32.
    marked, ordinary = _among(column, _PLACEHOLDERS), _among(column, _ORDINARY)
    if not (marked | ordinary).any():
        return overloads
    known = np.flatnonzero(~(marked | ordinary | overloads | np.isnan(column)))
    if len(known) == 0 or (span := np.ptp(column[known])) == 0:
        # A switch may go between 0 and 9999, but hardly to -999.
        return overloads | (marked & (column < 0))
    signal, rows = column[known], np.flatnonzero(marked | ordinary)
    outside = np.maximum(signal.min() - column[rows], column[rows] - signal.max()) / span
    steps = np.abs(np.diff(signal))
    after = np.searchsorted(known, rows)
    neighbours = signal[np.stack([after - 1, after]).clip(0, len(known) - 1)]
    jumps = np.abs(neighbours - column[rows]).min(0) > _JUMP * np.quantile(steps[steps > 0], 0.9)
    smooth = np.count_nonzero(steps) > 0.5 * len(steps)  # Unlike the levels of a switch.
    marked[rows] = np.where(marked[rows], (outside > 1) | jumps, (outside > 3) & jumps & smooth)
    return marked | overloads


def _among(column: Floats, numbers: Sequence[float]) -> NDArray[np.bool_]:
    """A file of float32 holds -999.9 only to its own precision."""
    with np.errstate(over="ignore"):
        return np.isin(column, [*numbers, *np.array(numbers, np.float32).tolist()])


def flag_dropouts(recording: str, values: Floats, names: Sequence[str], notes: Notes) -> None:
    """A dropout is a jump to or from a placeholder, in a column that otherwise keeps moving."""
    suspect = np.zeros(values.shape, bool)
    for value in (0, -999, -9999, 9999):
        suspect |= values == value
    for column in np.flatnonzero(suspect.any(0) & ~suspect.all(0)).tolist():
        marked, steps = suspect[:, column], np.abs(np.diff(values[:, column]))
        usual = steps[~marked[1:] & ~marked[:-1] & np.isfinite(steps)]
        if len(usual) < 5 or np.median(usual) == 0:
            continue
        jumps = np.flatnonzero((marked[1:] != marked[:-1]) & (steps > _JUMP * np.quantile(usual, 0.9)))
        if len(jumps):
            row = jumps[0] + marked[jumps[0] + 1]
            where = {"column": names[column], "value": float(values[row, column]), "frame": int(row)}
            notes.add(Kind.POSSIBLE_DROPOUTS, recording, int(marked.sum()), **where)

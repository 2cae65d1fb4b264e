"""Notices where a sensor wrote a placeholder instead of a measurement."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crl.io.notes import Kind, Notes
from crl.validation import Floats

_PLACEHOLDERS = (0, -999, -9999, -99999, 9999, 99999)
_JUMP = 6  # Times the usual large step.


def find_placeholders(column: Floats, missing: Sequence[float] | None) -> NDArray[np.bool_]:
    """Marks the cells that hold one of `missing`, or by default a number like -999, far from the signal.

    Zero is too often a measurement, so `flag_dropouts` only points it out.
    """
    if missing is not None:
        # A file of float32 holds -999.9 only to its own precision.
        return np.isin(column, [*missing, *np.array(missing, np.float32).tolist()])
    marked = np.isin(column, [value for value in _PLACEHOLDERS if value])
    if not marked.any():
        return marked
    known = np.flatnonzero(~marked & ~np.isnan(column))
    if len(known) == 0 or (span := np.ptp(column[known])) == 0:
        # A switch may go between 0 and 9999, but hardly to -999.
        return marked & (column < 0)
    signal, rows = column[known], np.flatnonzero(marked)
    outside = np.maximum(signal.min() - column[rows], column[rows] - signal.max()) > span
    steps = np.abs(np.diff(signal))
    after = np.searchsorted(known, rows)
    neighbours = signal[np.stack([after - 1, after]).clip(0, len(known) - 1)]
    jumps = np.abs(neighbours - column[rows]).min(0) > _JUMP * np.quantile(steps[steps > 0], 0.9)
    marked[rows] = outside | jumps
    return marked


def flag_dropouts(recording: str, values: Floats, names: Sequence[str], notes: Notes) -> None:
    """A dropout is a jump to or from a placeholder, in a column that otherwise keeps moving."""
    suspect = np.isin(values, _PLACEHOLDERS)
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

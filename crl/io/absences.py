"""Keeps the rows in which only some columns are missing, for a model that can do without those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.sampling import Piece, fillable_steps
from crl.validation import Floats


class Absences(NamedTuple):
    """One recording's long gaps in single columns."""

    times: Floats
    cells: dict[str, NDArray[np.bool_]]  # By column, for each row.


def hide_gaps(values: Floats, times: Floats, names: Sequence[str]) -> Absences:
    """Puts stand-ins into `values`, whose first columns are `names`, so that resampling cuts nothing."""
    empty, longest, cells = np.isnan(values[:, : len(names)]), fillable_steps(values), {}
    others = np.asarray(~empty.all(1))
    for n in np.flatnonzero((empty & others[:, None]).any(0)).tolist():
        runs = np.cumsum(~empty[:, n])
        at_an_end = (runs == 0) | (runs == runs[-1])
        if (
            long := empty[:, n] & others & ((np.bincount(runs, empty[:, n])[runs] > longest) | at_an_end)
        ).any():
            values[long, n] = pd.Series(values[:, n]).interpolate(limit_direction="both").fillna(0)[long]
            cells[names[n]] = long
    return Absences(times, cells)


def reveal_gaps(piece: Piece, absences: Absences, names: Sequence[str]) -> Piece:
    """NaN comes back in each step that a stand-in has touched."""
    values, reach = piece.values.copy(), 0.499 / piece.rate
    first, end = (np.searchsorted(absences.times, piece.times + side) for side in (-reach, reach))
    for name, cells in absences.cells.items():
        if name in names:
            counts = np.append(0, cells.cumsum())
            values[
                (counts[end] > counts[first]) | (np.interp(piece.times, absences.times, cells) > 0.01),
                names.index(name),
            ] = np.nan
    return piece._replace(values=values)

"""Tells a column that changes, in whatever units, from one that holds only rounding errors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crl.validation.arrays import Floats

OWN_ROUNDING = 1e-14  # Of a column's own size: some 50 times the precision of float64.
FAINT = 1e-12  # Of the other columns' changes. What a rotation of them leaves over lies below this.
_SINGLE_ROUNDING, _LAGS = 1e-7, (1, 2, 3, 4)


def is_residue(stretches: Sequence[Floats], largest: float) -> bool:
    """Whether a faint column is white noise, within the rounding of the `largest` number beside it."""
    if max(np.std(each) for each in stretches) > OWN_ROUNDING * largest:
        return False
    values = np.concatenate([each - each.mean() for each in stretches])
    values /= np.abs(values).max() or 1
    correlation = max(abs(values[lag:] @ values[:-lag]) for lag in _LAGS) / (values @ values or 1)
    return bool(correlation < np.clip(4 / np.sqrt(len(values)), 0.3, 0.5))


def changing_columns(rows: Floats) -> NDArray[np.bool_]:
    """Of ``[time, column]``. A column that float32 holds exactly may have been rounded to it."""
    size, spread = np.abs(rows).max(0), rows.std(0)
    with np.errstate(over="ignore"):
        single = (rows.astype(np.float32) == rows).all(0)
    changes = np.where(single, spread > _SINGLE_ROUNDING * size, np.ptp(rows, axis=0) > OWN_ROUNDING * size)
    for n in np.flatnonzero(changes & (spread <= FAINT * spread.max(initial=0))):
        changes[n] = not is_residue([rows[:, n]], size.max())
    return changes & (spread > 0)

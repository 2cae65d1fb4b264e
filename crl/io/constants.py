"""Tells the columns that change from those that hold only a constant and its rounding errors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crl.io.names import listed
from crl.io.plan import Layout
from crl.io.sampling import Piece
from crl.validation import Floats

_OWN_ROUNDING = 1e-14  # Of a column's own size: some 50 times the precision of float64.
_FAINT = 1e-12  # Of the other columns' changes. What a rotation of them leaves over lies below this.


def find_constants(pieces: Sequence[Piece], layout: Layout) -> NDArray[np.bool_]:
    """Marks the values, and then the inputs, that change by no more than their own rounding.

    A value that only differs between recordings is a label, which would give the answer away.
    """
    return _changes(pieces, layout) == 0


def find_residues(
    pieces: Sequence[Piece], layout: Layout, asked: Layout, computed: bool
) -> NDArray[np.bool_]:
    """Marks the columns that are zero but for the rounding of larger numbers, as in a skeleton's joints.

    Unless the reader has `computed` them itself, such a column may as well be in small units. It is if it
    moves smoothly, which rounding errors do not.
    """
    change, count = _changes(pieces, layout), len(layout.columns)
    faint = (change > 0) & (change <= _FAINT * np.median(change[change > 0].tolist() or [0]))
    if computed:
        return faint
    faint[:count] &= not (asked.columns or layout.objects)
    faint[count:] = False  # A drive is named as one, and may well be noise.
    for n in np.flatnonzero(faint):
        # For white noise, the mean square of a step is twice the variance.
        steps = sum(np.nansum(np.diff(piece.values[:, n]) ** 2) for piece in pieces)
        faint[n] = steps > sum(len(x) * x.var() for piece in pieces if len(x := _known(piece, n)))
    if names := [layout.columns[n] for n in np.flatnonzero(faint)]:
        raise ValueError(
            f"The changes in {listed(names, 8)} are irregular, and 1e12 times smaller than in the other "
            "columns. If they are measurements in small units, keep them with --columns '*'. If they are "
            "rounding errors, name the other columns with --columns."
        )
    return faint


def _changes(pieces: Sequence[Piece], layout: Layout) -> Floats:
    count = len(layout.columns)
    high, low = (
        np.array([extreme(piece.values, 0) for piece in pieces])
        for extreme in (np.fmax.reduce, np.fmin.reduce)
    )
    change = np.concatenate(
        [np.fmax.reduce(high - low)[:count], (np.fmax.reduce(high) - np.fmin.reduce(low))[count:]]
    )
    return np.where(change > _OWN_ROUNDING * np.fmax.reduce(np.abs(high)), change, 0)


def _known(piece: Piece, column: int) -> Floats:
    return piece.values[~np.isnan(piece.values[:, column]), column]

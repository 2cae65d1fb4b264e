"""Tells the columns that change from those that hold only a constant and its rounding errors."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from crl.io.plan import Layout
from crl.io.sampling import Piece
from crl.validation import Floats
from crl.validation.rounding import FAINT, OWN_ROUNDING, is_residue


def find_constants(pieces: Sequence[Piece], layout: Layout) -> NDArray[np.bool_]:
    """Marks the values, and then the inputs, that change by no more than their own rounding.

    A value that only differs between recordings is a label, which would give the answer away.
    """
    return _changes(pieces, layout) == 0


def find_residues(
    pieces: Sequence[Piece], layout: Layout, meant: Collection[str], computed: bool
) -> NDArray[np.bool_]:
    """Marks the columns that are zero but for the rounding of larger numbers, as in a skeleton's joints.

    Unless the reader has `computed` them itself, a faint column may as well be in small units. Those that are
    `meant` are, since they were asked for or state their unit.
    """
    change, count = _changes(pieces, layout), len(layout.columns)
    faint = (change > 0) & (change <= FAINT * np.median(change[change > 0].tolist() or [0]))
    if computed or not faint.any():
        return faint
    faint[count:] = False  # A drive is named as one, and may well be noise.
    largest = max(np.nanmax(np.abs(piece.values)) for piece in pieces)
    for n in np.flatnonzero(faint).tolist():
        known = [each for piece in pieces if len(each := _known(piece, n))]
        faint[n] = layout.columns[n] not in meant and is_residue(known, largest)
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
    return np.where(change > OWN_ROUNDING * np.fmax.reduce(np.abs(high)), change, 0)


def _known(piece: Piece, column: int) -> Floats:
    return piece.values[~np.isnan(piece.values[:, column]), column]

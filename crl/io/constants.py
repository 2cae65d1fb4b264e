"""Tells the columns that change from those that do not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crl.io.names import listed
from crl.io.plan import Layout
from crl.io.sampling import Piece


def find_constants(pieces: Sequence[Piece], layout: Layout) -> NDArray[np.bool_]:
    """Marks the values and then the inputs that are to be left out.

    A value that only differs between recordings is a label, which would give the answer away.
    """
    count = len(layout.columns)
    high, low = (np.array([extreme(piece.values, 0) for piece in pieces]) for extreme in (np.max, np.min))
    change = np.concatenate([(high - low).max(0)[:count], (high.max(0) - low.min(0))[count:]])
    constant = change <= np.maximum(
        1e-12 * np.abs(high).max(0), 1e-12 * np.median(change[change > 0].tolist() or [0])
    )
    if constant[:count].all():
        raise ValueError(f"None of the columns {listed(layout.columns, 8)} changes over time.")
    constant[:count] &= not layout.objects  # Every object keeps all its features.
    return constant

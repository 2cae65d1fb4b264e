"""Notices where a sensor wrote a placeholder instead of a measurement."""

from collections.abc import Sequence

import numpy as np

from crl.io.notes import Kind, Notes
from crl.trajectories import Floats

_PLACEHOLDERS = (0, -999, -9999, -99999, 9999, 99999)
_JUMP = 6  # Times the usual large step.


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

"""What a reading gives: the recordings as the estimators take them, and the plan that they were read by."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crl.io import summary
from crl.io.notes import Note
from crl.io.plan import Layout, Plan
from crl.io.sampling import Piece
from crl.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Recordings at one rate, with the same columns. Print it to see what was read.

    Attributes
    ----------
    X : list of arrays, ``[time, column]`` or ``[time, object, feature]``
        A recording gives several where it was split at a gap or cut into windows.
    inputs : list of arrays, ``[time, input]``, or None
    groups : list of str
        The recording that each comes from.
    columns : tuple of str
    rate : float or None
        Frames a second, if the files say.
    notes : list of str
        What was repaired, left out or found suspect.
    plan : Plan
        The role of each column with its reason, the rate, and the counts behind the notes.
    """

    plan: Plan
    _notes: list[Note]
    _pieces: list[Piece]
    _files: dict[str, Path | None]  # Of each recording.

    @property
    def notes(self) -> list[str]:
        return summary.sentences(self.plan.columns, self._notes)

    @property
    def _layout(self) -> Layout:
        return self.plan.layout

    @property
    def X(self) -> list[Floats]:
        objects = len(self._layout.objects)
        parts = (values[:, : len(self.columns)] for _, values in self._windows())
        return [x.reshape(len(x), objects, -1) if objects else x for x in parts]

    @property
    def inputs(self) -> list[Floats] | None:
        return (
            [values[:, len(self.columns) :] for _, values in self._windows()] if self._layout.inputs else None
        )

    @property
    def groups(self) -> list[str]:
        return [name for name, _ in self._windows()]

    @property
    def columns(self) -> tuple[str, ...]:
        return self._layout.columns

    @property
    def rate(self) -> float | None:
        return self._layout.rate if self._layout.timed else None

    def statistics(self) -> pd.DataFrame:
        """Each column's lowest value, mean, highest value and spread, to hold against what you expect."""
        rows = np.concatenate([piece.values for piece in self._pieces])
        figures = {"lowest": rows.min(0), "mean": rows.mean(0), "highest": rows.max(0), "spread": rows.std(0)}
        return pd.DataFrame(figures, [*self.columns, *self._layout.inputs])

    def explain(self) -> str:
        """The plan in words, as `crl inspect` prints it."""
        return "\n".join(summary.explanation(self.plan, self._notes))

    def __repr__(self) -> str:
        lines = summary.overview(self.plan, self._pieces)
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _windows(self) -> Iterator[tuple[str, Floats]]:
        """The last window of a piece takes in what is left over."""
        size = self._layout.window
        for piece in self._pieces:
            cuts = range(size, len(piece.values) - size + 1, size) if size else []
            yield from ((piece.recording, part) for part in np.split(piece.values, cuts))

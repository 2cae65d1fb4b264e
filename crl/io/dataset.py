"""What a reading gives: the recordings as the estimators take them, and the plan that they were read by."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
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
    """Recordings with the same columns. Print it to see what was read.

    They have one rate and no missing value, unless they were read with ``resample=False``.

    Attributes
    ----------
    X : list of arrays, ``[time, column]`` or ``[time, object, feature]``
        A recording gives several where it was split at a gap or cut into windows.
    inputs : list of arrays, ``[time, input]``, or None
    times : list of arrays, ``[time]``
        In seconds, or in rows if the files state no rate.
    groups : list of str
        The recording that each comes from.
    columns, input_names : tuple of str
    token_names : tuple of str
        The objects' names, or else the columns'. An estimator's `fit` takes them as `names`.
    rate : float or None
        Frames a second, if the files say.
    labels : DataFrame
        The labels and the covariates, with a row for each recording.
    notes : list of str
        What was repaired, left out or found suspect.
    plan : Plan
        The role of each column with its reason, the rate, and the counts behind the notes.
    """

    plan: Plan
    _notes: list[Note]
    _pieces: list[Piece]
    _files: dict[str, Path | None]  # Of each recording.
    _labels: dict[str, dict[str, str | float]]  # Each column's cell for each recording.
    _regimes: dict[str, np.ndarray]  # Of each recording's rows, if a column of them was asked for.

    @property
    def notes(self) -> list[str]:
        return summary.sentences(self.plan.columns, self._notes)

    @property
    def _layout(self) -> Layout:
        return self.plan.layout

    @property
    def X(self) -> list[Floats]:
        objects = len(self._layout.objects)
        parts = (piece.values[rows, : len(self.columns)] for piece, rows in self._windows())
        return [x.reshape(len(x), objects, -1) if objects else x for x in parts]

    @property
    def inputs(self) -> list[Floats] | None:
        parts = [piece.values[rows, len(self.columns) :] for piece, rows in self._windows()]
        return parts if self._layout.inputs else None

    @property
    def times(self) -> list[Floats]:
        return [piece.times[rows] for piece, rows in self._windows()]

    @property
    def groups(self) -> list[str]:
        return [piece.recording for piece, _ in self._windows()]

    @property
    def labels(self) -> pd.DataFrame:
        return pd.DataFrame(self._labels, pd.Index(list(self._files), name="recording"))

    @property
    def columns(self) -> tuple[str, ...]:
        return self._layout.columns

    @property
    def token_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self._layout.objects) or self.columns

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._layout.inputs

    @property
    def rate(self) -> float | None:
        return self._layout.rate if self._layout.timed else None

    def statistics(self) -> pd.DataFrame:
        """Each column's lowest value, mean, highest value and spread, to hold against what you expect."""
        rows = pd.DataFrame(np.concatenate([piece.values for piece in self._pieces]), copy=False)
        figures = {
            "lowest": rows.min(),
            "mean": rows.mean(),
            "highest": rows.max(),
            "spread": rows.std(ddof=0),
        }
        return pd.DataFrame(figures).set_axis([*self.columns, *self._layout.inputs])

    def explain(self) -> str:
        """The plan in words, as `crl inspect` prints it."""
        return "\n".join(summary.explanation(self.plan, self._notes))

    def __repr__(self) -> str:
        lines = summary.overview(self.plan, self._pieces)
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _windows(self) -> Iterator[tuple[Piece, slice]]:
        """The last window of a piece takes in what is left over."""
        size = self._layout.window
        for piece in self._pieces:
            cuts = range(size, len(piece.values) - size + 1, size) if size else []
            yield from ((piece, slice(*ends)) for ends in pairwise([0, *cuts, len(piece.values)]))

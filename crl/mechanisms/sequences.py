"""Checks what users pass to MechanismMoE, and lays it out as rows."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.storage.encoding import Tree
from crl.validation import Floats, as_floats, check_inputs, check_trajectories

_LAYOUT = "[sequence, time, observation] or [sequence, time, height, width(, channel)]"


class Sequences(NamedTuple):
    rows: Floats  # [frame, feature], one sequence after the other.
    inputs: Floats  # [frame, input]: what drove the step to that frame.
    lengths: NDArray[np.intp]

    def split(self) -> list[Floats]:
        """The rows of each sequence."""
        return np.split(self.rows, np.cumsum(self.lengths)[:-1])


class Format(NamedTuple):
    """What the fitted data looked like, which later data must match."""

    frame: tuple[int, ...]
    columns: list[str] | None
    n_inputs: int
    lag: int

    @classmethod
    def read_first(cls, X: Any, inputs: Any, lag: int) -> tuple["Format", Sequences]:
        arrays = check_trajectories(X, "X", [2, 3, 4], _LAYOUT, missing=True)
        _check_lengths(arrays, "X", lag)
        sequences = _stack(arrays, inputs, None)
        found = cls(arrays[0].shape[1:], next(iter(_column_names(X)), None), sequences.inputs.shape[1], lag)
        found._check_columns(X, "X")
        return found, sequences

    def to_tree(self) -> Tree:
        return {"frame": self.frame, "columns": self.columns, "n_inputs": self.n_inputs, "lag": self.lag}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Format":
        return cls(tuple(tree["frame"]), tree["columns"], tree["n_inputs"], tree["lag"])

    def read_frames(self, X: Any) -> Sequences:
        return _stack(self._read(X, 0), None, None)

    def read_steps(self, X: Any, inputs: Any) -> Sequences:
        return _stack(self._read(X, self.lag), inputs, self.n_inputs)

    def read_path(self, x: Any, inputs: Any) -> tuple[Sequences, int, int]:
        """Returns the sequences, the number of recordings, and the steps before the first window ends."""
        self._check_columns(x, "x")
        if isinstance(x, list | tuple) and len({len(part) for part in x if hasattr(part, "__len__")}) > 1:
            raise ValueError("Recordings that share a path must be equally long. Pass others one at a time.")
        array = as_floats(x, "x", missing=True)
        leading = array.shape[: max(array.ndim - len(self.frame), 0)]
        if not 1 <= len(leading) <= 3 or 0 in leading or leading[2:] not in ((), (self.lag + 1,)):
            frame = ", ".join(map(str, self.frame))
            raise ValueError(
                f"x must have shape [time, {frame}], [recording, time, {frame}] or "
                f"[recording, time, lag + 1 = {self.lag + 1}, {frame}], but has {list(array.shape)}."
            )
        self._check_frame(array.shape[len(leading) :], "x")
        arrays = list(array.reshape(-1, leading[-1], *self.frame))
        _check_lengths(arrays[:1], "x", self.lag)
        if inputs is not None:
            inputs = as_floats(inputs, "inputs")
            if inputs.ndim != len(leading) + 1 or inputs.shape[:-2] != leading[:-1]:
                raise ValueError(
                    f"inputs must have shape {[*leading, self.n_inputs]}, not {list(inputs.shape)}."
                )
            inputs = inputs.reshape(len(arrays), *inputs.shape[-2:])
        recordings, unseen = leading[0] if len(leading) > 1 else 1, 0 if len(leading) == 3 else self.lag
        return _stack(arrays, inputs, self.n_inputs), recordings, unseen

    def read_arrivals(self, x: Any) -> tuple[Floats, bool]:
        """The rows of one frame or of several, and whether it was one."""
        self._check_columns(x.to_frame().T if isinstance(x, pd.Series) else x, "x")
        array = as_floats(x, "x", missing=True)
        single = array.ndim <= len(self.frame)
        self._check_frame(array.shape if single else array.shape[1:], "x")
        if not array.size:
            raise ValueError("x holds no frame.")
        return array.reshape(-1, np.prod(self.frame)), single

    def _read(self, X: Any, lag: int) -> list[Floats]:
        arrays = check_trajectories(X, "X", [2, 3, 4], _LAYOUT, missing=True)
        self._check_columns(X, "X")
        self._check_frame(arrays[0].shape[1:], "X")
        _check_lengths(arrays, "X", lag)
        return arrays

    def _check_frame(self, frame: tuple[int, ...], name: str) -> None:
        if frame != self.frame:
            raise ValueError(
                f"A frame of {name} has shape {list(frame)}, but the fit had {list(self.frame)}. "
                "Pass the same columns as at fit, with NaN in any that is missing."
            )

    def _check_columns(self, tables: Any, name: str) -> None:
        for columns in _column_names(tables):
            if self.columns is not None and columns != self.columns:
                raise ValueError(f"{name} has the columns {columns}, where the fit has {self.columns}.")


def check_jump_rate(jump_rate: Any) -> float | None:
    """None stands for "auto"."""
    if isinstance(jump_rate, str) and jump_rate == "auto":
        return None
    if isinstance(jump_rate, bool) or not isinstance(jump_rate, Real) or not 0 <= float(jump_rate) < 1:
        raise ValueError(
            f'jump_rate must be "auto", or the jumps a frame from 0 to below 1, got {jump_rate!r}.'
        )
    return float(jump_rate)


def check_active(active: Any, known: list[Any]) -> list[int]:
    if active is None:
        return list(range(len(known)))
    if isinstance(active, str) or not np.iterable(active):
        raise TypeError(f"active must be a list of regimes, such as {known[:2]}, but is {active!r}.")
    labels = active.tolist() if hasattr(active, "tolist") else list(active)
    if unknown := [label for label in labels if label not in known]:
        raise ValueError(f"active names the unknown regime {unknown[0]!r}. The fit had {known}.")
    if not 2 <= len(labels) == len(set(labels)):
        raise ValueError(f"active must name two or more regimes, each once, but is {labels}.")
    return [known.index(label) for label in labels]


def by_sequence(rows: NDArray[Any], lengths: NDArray[np.intp]) -> Any:
    """An array [sequence, time, ...], or a list if the lengths differ."""
    if np.ptp(lengths) == 0:
        return rows.reshape(len(lengths), lengths[0], *rows.shape[1:])
    return np.split(rows, np.cumsum(lengths)[:-1])


def _column_names(tables: Any) -> list[list[str]]:
    parts = tables if isinstance(tables, list | tuple) else [tables]
    return [list(map(str, part.columns)) for part in parts if isinstance(part, pd.DataFrame)]


def _check_lengths(arrays: Sequence[Floats], name: str, lag: int) -> None:
    for n, array in enumerate(arrays):
        if len(array) <= lag:
            raise ValueError(
                f"{name}{f'[{n}]' if len(arrays) > 1 else ''} is too short: it has {len(array)} frames, "
                f"and needs {lag + 1} or more{f' at lag={lag}' if lag else ''}."
            )


def _stack(arrays: list[Floats], inputs: Any, n_inputs: int | None) -> Sequences:
    lengths = np.array([len(array) for array in arrays])
    drives = np.concatenate(check_inputs(inputs, lengths.tolist(), n_inputs))
    driven = np.ones(lengths.sum(), bool)
    driven[np.cumsum(lengths) - lengths] = False
    aligned = np.zeros((len(driven), drives.shape[1]))
    aligned[driven], aligned[~driven] = drives, drives[:1].sum(0)
    return Sequences(np.concatenate(arrays).reshape(len(driven), -1), aligned, lengths)

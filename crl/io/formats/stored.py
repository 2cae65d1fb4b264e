"""An array in a file, known by its declared shape before any of it is unpacked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# What stands beside a recording and describes it, in lower case.
STAMPS = ("timestamps", "timestamp", "tout")  # These may be the times of events, and so of any length.
TIME, INPUTS, NAMES = ("time", "times", "t", *STAMPS), ("inputs",), ("columns", "names", "column_names")
RATE = ("rate", "fs", "sampling_rate", "sample_rate", "samplerate", "srate", "fsample", "fps")
COMPANIONS = (*TIME, *INPUTS, *NAMES, *RATE)


@dataclass(frozen=True, eq=False)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    rows: Callable[[slice], np.ndarray] | None = None  # Where a part can be read without the rest.
    chunk: int = 1  # The rows that the file unpacks together.
    attributes: Mapping[str, "Stored"] = field(default_factory=dict)  # Its own rate and names.
    cells: Mapping[str, "Stored"] = field(default_factory=dict)  # Those of a MATLAB cell array, by number.
    unit: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def holds_numbers(self) -> bool:
        return self.size > 1 and (self.dtype.kind in "biuf" or bool(self.dtype.names))

    @property
    def is_vector(self) -> bool:
        """A single row or column counts too."""
        return len(self.shape) <= 2 and self.size > 1 and self.size in self.shape and not self.dtype.names


Contents = dict[str, Stored]  # By path, such as "trial_1/data".


def in_memory(value: Any) -> Stored:
    array = np.asarray(value)
    return Stored(array.shape, array.dtype, lambda: array, array.__getitem__)


def unreadable() -> Stored:
    """Stands for what holds no array, so that it is counted among what was left out."""
    return in_memory(None)


def decoded(cells: np.ndarray) -> np.ndarray:
    """HDF5 and NumPy hand on text as bytes."""
    if cells.dtype.kind not in "SO":
        return cells
    texts = [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells.flat]
    return np.fromiter(texts, object, len(texts)).reshape(cells.shape)

"""What every format is first read into: named columns of cells that are not yet interpreted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crl.io.names import fold, listed

MOST_COLUMNS, MOST_NUMBERS = 4096, 200_000_000


@dataclass(frozen=True, eq=False)
class Table:
    source: str  # How messages name it: the file, with the sheet or the array.
    names: Sequence[str]
    columns: Sequence[np.ndarray]  # Numbers, times, or objects such as strings.
    part: str = ""  # The sheet or the array, where a file has several.
    lines: NDArray[np.intp] | None = None  # Each row's line in the file.
    trials: np.ndarray | None = None  # Each row's trial, where the format itself says so.
    rate: float | None = None
    objects: Sequence[Sequence[str]] = ()
    decimal: str | None = None  # The decimal mark that the file as a whole suggests.
    usual_rate: float | None = None  # For a format that states none.
    named: bool = True  # False if the names were made up.
    computed: bool = False  # True if the reader derived the columns, such as positions from angles.

    def __post_init__(self) -> None:
        check_size(self.source, len(self.columns[0]) if self.columns else 0, len(self.names))

    def error(self, row: int, problem: str) -> ValueError:
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        return ValueError(f"{self.source}, {place}: {problem}")

    def find(self, name: str) -> int | None:
        """Letter case and spacing count only where two columns differ in nothing else."""
        if name in self.names:
            return self.names.index(name)
        alike = [n for n, other in enumerate(self.names) if fold(other) == fold(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, fix: str) -> int:
        if (found := self.find(name)) is None:
            raise ValueError(f"{self.source} has no column {name!r}. It has {listed(self.names, 12)}. {fix}")
        return found


def check_size(source: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"{source} has {columns:,} columns, of at most {MOST_COLUMNS:,}. Time must run down the rows."
        )
    if rows * columns > MOST_NUMBERS:
        raise ValueError(f"{source} holds more than {MOST_NUMBERS:,} numbers. Use a part of it.")

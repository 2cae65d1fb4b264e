"""What every format is first read into: named columns of cells that are not yet interpreted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.io.cells import Cells, release_memory, settle
from crl.io.names import fold, listed
from crl.io.plan import Shape

MOST_COLUMNS, MOST_NUMBERS = 4096, 200_000_000
SURVEYED_ROWS = 10_000
LEAST_FRAMES = 6  # The longest lag that a fit may choose, and two steps.


class Break(NamedTuple):
    """What stood between two rows of a table."""

    empty_rows: int  # Rows of empty cells, which may be frames that were lost.
    titled: bool  # Whether there was a title or a header, which may begin another recording.


@dataclass(frozen=True, eq=False)
class Table:
    source: str  # How messages name it: the file, with the sheet or the array.
    names: Sequence[str]
    columns: Sequence[Cells]  # Numbers, times or text. Arrays of objects are turned into one of these.
    part: str = ""  # The sheet or the array, where a file has several.
    lines: NDArray[np.intp] | None = None  # Each row's line in the file.
    trials: np.ndarray | None = None  # Each row's trial, where the format itself says so.
    rate: float | None = None
    objects: Sequence[Sequence[str]] = ()
    usual_rate: float | None = None  # For a format that states none.
    named: bool = True  # False if the names were made up.
    computed: bool = False  # True if the reader derived the columns, such as positions from angles.
    units: Mapping[str, str] = field(default_factory=dict)  # By name, from a row of units.
    breaks: Mapping[int, Break] = field(default_factory=dict)  # By the row that follows.
    shared: Sequence[str] = ()  # The columns that a wide table gave once for all its recordings.
    shape: Shape = field(default_factory=Shape)

    def __post_init__(self) -> None:
        check_size(self.source, self.rows, len(self.names))
        object.__setattr__(self, "columns", [settle(cells) for cells in self.columns])

    @cached_property
    def rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def discard_cells(self, column: int | None = None) -> None:
        """Frees them once they are numbers, although the format that yielded the table still holds it.

        Of one column, the first cells stay, which show the others the decimal mark.
        """
        kept = [] if column is None else list(self.columns)
        if column is not None:
            kept[column] = kept[column][:SURVEYED_ROWS]
        object.__setattr__(self, "columns", kept)
        release_memory(self.rows)

    def error(self, row: int, problem: str) -> ValueError:
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        return ValueError(f"{self.source}, {place}: {problem}")

    def find(self, name: str) -> int | None:
        """Letter case and spacing count only where two columns differ in nothing else."""
        alike = self._places.get(fold(name), [])
        return alike[0] if len(alike) == 1 else next((n for n in alike if self.names[n] == name), None)

    def require(self, name: str, fix: str) -> int:
        if (found := self.find(name)) is None:
            raise ValueError(f"{self.source} has no column {name!r}. It has {listed(self.names, 12)}. {fix}")
        return found

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for n, name in enumerate(self.names):
            places.setdefault(fold(name), []).append(n)
        return places


def check_size(source: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"{source} has {columns:,} columns, of at most {MOST_COLUMNS:,}. Time must run down the rows."
        )
    if rows * columns > MOST_NUMBERS:
        raise ValueError(f"{source} holds more than {MOST_NUMBERS:,} numbers. Use a part of it.")

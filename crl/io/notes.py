"""Counts what reading left out, repaired or found suspect. summary.py puts it into words."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple


class Kind(StrEnum):
    """The values are saved in run.json, so they stay when the names change."""

    OTHER_FILES = "other_files"
    BACKUPS = "backups"
    SUBFOLDERS = "subfolders"
    UNLIKE_FILES = "unlike_files"
    UNUSED_SHEETS = "unused_sheets"
    UNUSED_ARRAYS = "unused_arrays"
    PYTHON_OBJECTS = "python_objects"
    FOOTER = "footer"
    ROWS_WITHOUT_TIME = "rows_without_time"
    REPEATED_ROWS = "repeated_rows"
    PLACEHOLDERS = "placeholders"
    POSSIBLE_DROPOUTS = "possible_dropouts"
    EMPTY_RECORDINGS = "empty_recordings"
    INCOMPLETE_ENDS = "incomplete_ends"
    LONG_GAPS = "long_gaps"
    SHORT_GAPS = "short_gaps"
    UNEVEN_TIMES = "uneven_times"
    UPSAMPLED = "upsampled"
    SHORT_PIECES = "short_pieces"


class Note(NamedTuple):
    kind: Kind
    subject: str  # The file, the recording or the array that it concerns.
    amount: int  # Of files, rows or cells, as the kind has it.
    details: dict[str, Any]


class Notes(list[Note]):
    def add(self, kind: Kind, subject: str, amount: int = 1, **details: Any) -> None:
        self.append(Note(kind, subject, amount, details))


def totals(notes: Iterable[Note]) -> dict[Kind, int]:
    counts: Counter[Kind] = Counter()
    for note in notes:
        counts[note.kind] += note.amount
    return dict(counts)

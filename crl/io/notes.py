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
    HIDDEN_FILES = "hidden_files"
    HEADERS = "headers"
    TITLES = "titles"
    COMMENTS = "comments"
    EMPTY_ROWS = "empty_rows"
    FOOTER = "footer"
    ROWS_WITHOUT_TIME = "rows_without_time"
    REPEATED_ROWS = "repeated_rows"
    PLACEHOLDERS = "placeholders"
    POSSIBLE_DROPOUTS = "possible_dropouts"
    EMPTY_RECORDINGS = "empty_recordings"
    INCOMPLETE_ENDS = "incomplete_ends"
    LONG_GAPS = "long_gaps"
    ABSENT_COLUMNS = "absent_columns"
    SHORT_GAPS = "short_gaps"
    UNEVEN_TIMES = "uneven_times"
    UPSAMPLED = "upsampled"
    SHORT_PIECES = "short_pieces"
    ROWS_IN_GAPS = "rows_in_gaps"
    LAST_ROWS = "last_rows"
    SHARED_STAMPS = "shared_stamps"
    WRAPPED_ANGLES = "wrapped_angles"
    BROKEN_TRACKS = "broken_tracks"


# Every row of a file is of one of these kinds, or else reaches the model.
SKIPPED_LINES = (Kind.HEADERS, Kind.TITLES, Kind.COMMENTS, Kind.EMPTY_ROWS, Kind.FOOTER)
UNUSED_ROWS = (
    Kind.ROWS_WITHOUT_TIME,
    Kind.REPEATED_ROWS,
    Kind.INCOMPLETE_ENDS,
    Kind.ROWS_IN_GAPS,
    Kind.SHORT_PIECES,
    Kind.LAST_ROWS,
)


class Note(NamedTuple):
    kind: Kind
    subject: str  # The file, the recording or the array that it concerns.
    amount: int  # Of files, rows or cells, as the kind has it.
    details: dict[str, Any]


class Notes(list[Note]):
    def add(self, kind: Kind, subject: str, amount: int = 1, **details: Any) -> None:
        if amount:
            self.append(Note(kind, subject, int(amount), details))


def totals(notes: Iterable[Note]) -> dict[Kind, int]:
    counts: Counter[Kind] = Counter()
    for note in notes:
        counts[note.kind] += note.amount
    return dict(counts)

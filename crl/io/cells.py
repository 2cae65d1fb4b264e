"""A column's cells. Text is held by Arrow, which needs no Python object for each cell."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Text: TypeAlias = pa.Array | pa.ChunkedArray
Cells: TypeAlias = np.ndarray | Text

# The patterns here and in numbers.py and times.py serve both Python's and Arrow's regular expressions.
_ABSENT = r"[-–—?.*]*|n/?a|n\.a\.|<na>|nat|null|none|nil|missing|\\n|undefined|indeterminate"
_NOT_FINITE = r"[-+]?(nan(\(\w*\))?|inf(inity)?|∞|1[.,]#(inf|ind|qnan|snan)0*)"
_OVERLOAD = r"[-+]?((over|under) ?(flow|load|range)|out of range|ovrflw|ovld|ovr|over|o\.?l)"
_SPREADSHEET = r"#(n/a|nv|(div/0|value|wert|valeur|num|zahl|nombre|ref|bezug|null)!|name\?|##+)"
MISSING = f"(?i)^({_ABSENT}|{_NOT_FINITE}|{_OVERLOAD}|{_SPREADSHEET})$"
_LONG_RUN, _FEW = 1000, 16
_REAL = ("floating", "integer", "mixed-integer-float", "decimal", "boolean")


def is_missing(cell: Any) -> bool:
    return cell is None or re.match(MISSING, str(cell).strip()) is not None


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray)


def matches(text: Text, pattern: str) -> NDArray[np.bool_]:
    if len(text) <= _FEW:  # Arrow compiles the pattern anew at every call.
        return np.array([re.search(pattern, cell, re.ASCII) is not None for cell in text.to_pylist()], bool)
    return np.asarray(pc.match_substring_regex(text, pattern))


def settle(cells: Cells) -> Cells:
    """Turns Python's objects into numbers if all are, and else into text."""
    if is_text(cells) or cells.dtype.kind not in "OUS":
        return cells
    if pd.api.types.infer_dtype(cells) in _REAL:
        return np.where(pd.isna(cells), np.nan, cells).astype(np.float64)
    return as_text(cells)


def as_text(cells: Cells) -> Text:
    if is_text(cells):
        return cells
    if cells.dtype.kind in "mM":
        cells = pd.Series(cells).astype(object).to_numpy()
    return pa.array(
        map(_spell, np.where(pd.isna(cells), "", cells.astype(object))), pa.string(), size=len(cells)
    )


def _spell(cell: Any) -> str:
    if isinstance(cell, float):  # With one more 0, no reader takes 1.234 for a thousand.
        return re.sub(r"^(-?[1-9]\d{0,2}\.\d{3})$", r"\g<1>0", str(cell))
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return text.strip().encode(errors="replace").decode()


def take(cells: Cells, rows: NDArray[np.intp]) -> Cells:
    """A run of rows is not copied, nor are a few runs of text."""
    jumps = np.flatnonzero(np.diff(rows) != 1) + 1
    if len(rows) == 0 or len(jumps) > len(rows) / _LONG_RUN * is_text(cells):
        return cells.take(rows) if is_text(cells) else cells[rows]
    runs = [cells[run[0] : run[-1] + 1] for run in np.split(rows, jumps)]
    return concatenate(runs) if len(runs) > 1 else runs[0]


def concatenate(texts: Iterable[Text]) -> Text:
    return pa.chunked_array(
        [chunk for text in texts for chunk in getattr(text, "chunks", [text])], pa.string()
    )


@contextmanager
def shared_memory_pool() -> Iterator[None]:
    """Arrow's own allocator keeps what it has freed from NumPy, which doubles the memory of a reading."""
    before = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(before)


def release_memory(rows: int) -> None:
    """Hands the holes between a large table's buffers back to the system."""
    if rows > 20 * _LONG_RUN:
        pa.system_memory_pool().release_unused()


def first_filled(cells: Cells) -> str:
    """The first cell that is not missing, as text."""
    for start in range(0, len(cells), 4096):
        for size in (1, 4096):
            text = as_text(cells[start : start + size])
            if not (absent := matches(text, MISSING)).all():
                return text[int(absent.argmin())].as_py()
    return ""


def read_labels(cells: Cells) -> tuple[NDArray[np.intp], list[str]]:
    """Each row's place in a list of labels. An empty cell continues the label above, as in merged cells."""
    if is_text(cells):
        distinct = pc.unique(cells)
        codes, raw = np.asarray(pc.index_in(cells, distinct)), distinct.to_pylist()
    else:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        raw = ["" if pd.isna(label) else str(label) for label in distinct]
    spelt = [re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFC", x).split())) for x in raw]
    same, labels = pd.factorize(np.array(spelt, object))
    codes = same[codes]
    # A trial may be named NA. But where the other labels stand only once, R has written NA for an empty cell.
    absent = np.array([is_missing(label) for label in labels], bool)
    empty = absent if (np.bincount(codes)[~absent] == 1).all() else labels == ""
    return codes[np.maximum.accumulate(np.where(empty[codes], 0, np.arange(len(codes))))], list(labels)

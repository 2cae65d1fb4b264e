"""Reads which regime each row is in, from a column of the recording or from a table of intervals."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.cells import Cells, as_text, is_missing
from crl.io.formats import read_tables
from crl.io.names import fold, listed
from crl.io.notes import Kind, Notes
from crl.io.numbers import read_numbers
from crl.io.plan import Layout
from crl.io.table import Table
from crl.validation import Floats

_START, _END = r"(start|begin|from|onset)", r"(end|stop|to|offset)"
_SECONDS, _FRAMES = r"( time)?( ?[(\[]?(s|sec|seconds)[)\]]?)?", r" (frame|row|sample)"
_REGIME, _RECORDING = r"regime|label|activity|state|class|behaviou?r", r"recording|file|trial"
_CLOCK = r"\d+:\d\d:\d\d([.,]\d+)?"


class Intervals(NamedTuple):
    """Each reaches from its start up to, but not including, its end."""

    source: str
    starts: Floats
    ends: Floats
    regimes: NDArray[Any]
    recordings: NDArray[Any] | None
    in_frames: bool  # Whether they count rows, and not seconds.


def read_regimes(cells: Cells) -> NDArray[Any]:
    """Each cell's text, or None where it has none. Whole numbers lose their decimals."""
    codes, texts = pd.factorize(np.array(as_text(cells).to_pylist(), object))
    names = [
        None if is_missing(text) else re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(text.split()))
        for text in texts
    ]
    return np.array([*names, None], object)[codes]


def read_intervals(path: Path) -> Intervals:
    """The file's own separator and decimal mark hold, whatever those of the recordings are."""
    layout, notes = Layout(), Notes()
    table = next(iter(read_tables(path, layout, notes)))
    # Beside a recording such a line is a remark. Here it is more likely an interval with a slip in it.
    lines = {kind: [note.details.get("line", 0) for note in notes if note.kind == kind] for kind in Kind}
    for line in lines[Kind.TITLES] + lines[Kind.FOOTER]:
        if line > max(lines[Kind.HEADERS], default=line):
            raise ValueError(
                f"{table.source}, line {line}: this is no interval. Mend it, or begin it with #."
            )
    in_frames = _find(table, _START + _FRAMES) is not None
    starts, ends = (
        _times(table, _require(table, end + (_FRAMES if in_frames else _SECONDS)), layout)
        for end in (_START, _END)
    )
    regimes, owner = read_regimes(table.columns[_require(table, _REGIME)]), _find(table, _RECORDING)
    if (wrong := ~(starts < ends) & pd.notna(regimes)).any():
        raise table.error(int(wrong.argmax()), "the interval needs a start, and an end that comes later.")
    recordings = None if owner is None else read_regimes(table.columns[owner])
    return Intervals(table.source, starts, ends, regimes, recordings, in_frames)


def _find(table: Table, pattern: str) -> int | None:
    return next((n for n, name in enumerate(table.names) if re.fullmatch(pattern, fold(name))), None)


def _require(table: Table, pattern: str) -> int:
    if (found := _find(table, pattern)) is None:
        raise ValueError(
            f"{table.source} has the columns {listed(table.names, 8)}. A table of intervals needs start and "
            "end in seconds, or start_frame and end_frame, and regime."
        )
    return found


def _times(table: Table, column: int, layout: Layout) -> Floats:
    if not re.fullmatch(
        r"|-|s|sec|seconds|frames?|rows?", fold(unit := table.units.get(table.names[column], ""))
    ):
        raise ValueError(f"{table.source} has {table.names[column]!r} in {unit}. Give it in seconds.")
    texts = pd.Series(as_text(table.columns[column]).to_pylist(), dtype=str).str.strip()
    if texts.str.fullmatch(_CLOCK).all():
        return pd.to_timedelta(texts.str.replace(",", ".")).dt.total_seconds().to_numpy()
    if (numbers := read_numbers(table, column, layout)) is None:
        raise table.error(0, f"{table.names[column]!r} must hold numbers, or times such as 0:01:30.")
    return numbers

"""Apache Parquet files, with pandas' index, and with columns of lists and structs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl.io.formats.base import Format
from crl.io.formats.dataframe import from_frame
from crl.io.notes import Kind, Notes
from crl.io.table import Table, check_size
from crl.io.vocabulary import Naming, time_naming

Columns = dict[str, Any]  # Of Arrow arrays.

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_TRIAL = re.compile(r"(trial|recording|trajectory|run|episode|track|sequence)([ _]?id)?", re.IGNORECASE)


def read_parquet(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        about = file.metadata
        check_size(str(path), about.num_rows, about.num_columns)
        groups = map(about.row_group, range(about.num_row_groups))
        # The count of values takes in those inside lists.
        check_size(str(path), sum(g.column(n).num_values for g in groups for n in range(g.num_columns)), 1)
        table = file.read(use_threads=False)
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError(f"{path} has two columns of one name. Rename one.")
    columns, trials = _without_structs(_with_index(table, notes)), None
    if lengths := _frames_in_rows(path, columns, key):
        columns, trials = _one_row_a_frame(columns, lengths)
    flat: dict[str, pd.Series] = {}
    for name, column in columns.items():
        for own, values in _components(str(path), name, column, notes):
            if flat.setdefault(own, values) is not values:
                raise ValueError(f"{path} has two columns named {own!r}. Rename one.")
    labelled = any(map(_TRIAL.fullmatch, flat))
    yield replace(from_frame(str(path), pd.DataFrame(flat, copy=False)), trials=None if labelled else trials)


def _with_index(table: Any, notes: Notes) -> Columns:
    """An index without a name is the time if it holds dates or fractions. Its outer levels are trials."""
    import pyarrow as pa

    columns = dict(zip(table.column_names, table.columns, strict=True))
    levels = (table.schema.pandas_metadata or {}).get("index_columns", [])
    for level in levels:
        if isinstance(level, dict) and level["name"] is not None:  # Only its description is stored.
            numbers = range(level["start"], level["stop"], level["step"])
            if len(numbers) == len(table):
                columns.setdefault(str(level["name"]), pa.chunked_array([np.array(numbers)]))
    for name in list(filter(_UNNAMED_INDEX.fullmatch, columns)):
        column = columns.pop(name)
        timelike = pa.types.is_temporal(column.type) or pa.types.is_floating(column.type)
        free = [each for each in ("trial", "run", "session") if each not in columns]
        if name in levels[:-1] and free:
            columns[free[0]] = column
        elif timelike and not any(map(_is_time, columns)):
            columns["time"] = column
        else:
            notes.add(Kind.UNUSED_ARRAYS, "the index, which has no name")
    return columns


def _is_time(name: str) -> bool:
    return name == "t" or time_naming(name) == Naming.PLAIN


def _without_structs(columns: Columns) -> Columns:
    import pyarrow as pa

    table = pa.table(columns)
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return dict(zip(table.column_names, table.columns, strict=True))


def _lengths(column: Any) -> np.ndarray | None:
    """Each row's count of items, or None for a column of no lists."""
    import pyarrow as pa
    from pyarrow import compute

    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return None
    if pa.types.is_map(column.type):
        return None
    return compute.list_value_length(column).fill_null(0).to_numpy()


def _frames_in_rows(path: Path, columns: Columns, key: str | None) -> dict[str, np.ndarray]:
    """The lists that run through time, where each row is a whole recording. Others are a frame's vector."""
    lists = {name: lengths for name, column in columns.items() if (lengths := _lengths(column)) is not None}
    plain = [name for name in columns if name not in lists]
    telling = [name for name in lists if name == key or _is_time(name)]
    if not telling and not any(_is_time(name) or name.casefold() == "frame" for name in plain):
        ragged = [name for name, lengths in lists.items() if len(np.unique(lengths[lengths > 0])) > 1]
        labels = [columns[name] for name in plain if _TRIAL.fullmatch(name)]
        if any(len(label.unique()) == len(label) for label in labels) or (ragged and not plain):
            telling = sorted(ragged or lists, key=lambda name: -lists[name].sum())
        elif ragged:
            raise ValueError(
                f"{path}: the lists in {ragged[0]!r} differ in length. If each row is a recording, say "
                f"--array {ragged[0]}. If it is a frame, add a column of times, and the lists are left out."
            )
    return {name: each for name, each in lists.items() if telling and np.array_equal(each, lists[telling[0]])}


def _one_row_a_frame(columns: Columns, lists: dict[str, np.ndarray]) -> tuple[Columns, np.ndarray]:
    from pyarrow import compute

    lengths = next(iter(lists.values()))
    rows = np.arange(len(lengths)).repeat(lengths)
    long = {n: compute.list_flatten(each) if n in lists else each.take(rows) for n, each in columns.items()}
    return _without_structs(long), rows


def _components(source: str, name: str, column: Any, notes: Notes) -> Iterator[tuple[str, pd.Series]]:
    """Lists of one length become the columns name_0, name_1, ... An empty list is missing in all of them."""
    import pyarrow as pa
    from pyarrow import compute

    lengths = _lengths(column)
    if lengths is not None and len(widths := np.unique(lengths[lengths > 0])) == 1:
        check_size(source, len(column), int(widths[0]))
        items, starts = compute.list_flatten(column).combine_chunks(), np.cumsum(lengths) - lengths
        for n in range(widths[0]):
            parts = _without_structs({f"{name}_{n}": items.take(pa.array(starts + n, mask=lengths == 0))})
            for own, part in parts.items():
                yield from _components(source, own, part, notes)
    elif pa.types.is_nested(column.type) or "binary" in str(column.type):
        notes.add(Kind.UNUSED_ARRAYS, name)
    else:
        yield name, (column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column).to_pandas()


PARQUET = Format((".parquet", ".pq"), lambda head: head.content.startswith(b"PAR1"), read_parquet)

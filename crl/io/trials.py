"""Cuts a table into trials, as the roles of its columns say."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.dropouts import find_placeholders
from crl.io.keys import Keys
from crl.io.notes import Kind, Notes
from crl.io.numbers import is_missing, read_numbers
from crl.io.plan import Layout
from crl.io.table import Table
from crl.io.times import is_time
from crl.validation import Floats


class Trial(NamedTuple):
    label: str  # Empty if the table holds no other.
    values: Floats  # [row, column], and then the inputs. NaN is missing.
    times: Floats  # [row], rising. In rows, unless `timed`.
    frames: NDArray[np.intp]  # [row]: its place among the trial's rows in the file.
    timed: bool


def split_trials(table: Table, keys: Keys, layout: Layout, notes: Notes) -> Iterator[Trial]:
    values = np.stack(
        [_measurements(table, name, layout, notes) for name in (*layout.columns, *layout.inputs)], 1
    )
    labels = keys.labels(table)
    groups = _group(labels) if labels else {"": np.arange(len(values))}
    dated = keys.time is not None and is_time(table.columns[keys.time][0])
    rate = table.rate or layout.file_rate or table.usual_rate
    for label, rows in groups.items():
        frames = np.arange(len(rows))
        own = frames.astype(np.float64) if keys.times is None else keys.times[rows]
        if not (np.diff(own) > 0).all() or np.isnan(own[0]):
            frames = _put_in_order(table, rows, own, values[rows], notes)
        own = own[frames] - (own[frames[0]] if dated and len(frames) else 0)
        yield Trial(
            label if len(groups) > 1 or table.trials is not None else "",
            values[rows[frames]],
            own / rate if rate and keys.time is None else own,
            frames,
            keys.time is not None or rate is not None,
        )


def _measurements(table: Table, name: str, layout: Layout, notes: Notes) -> Floats:
    column = table.require(name, "All files need the same columns. Choose them with --columns.")
    if (numbers := read_numbers(table, column, layout.decimal)) is None:
        raise table.error(0, f"{name!r} holds text, where numbers are needed. Choose others with --columns.")
    if (marked := find_placeholders(numbers, layout.missing)).any():
        notes.add(
            Kind.PLACEHOLDERS, table.source, int(marked.sum()), column=name, value=float(numbers[marked][0])
        )
        numbers[marked] = np.nan
    return numbers


def _group(keys: list[np.ndarray]) -> dict[str, NDArray[np.intp]]:
    """An empty cell continues the trial above it, as in merged cells."""
    parts = []
    for key in keys:
        codes, labels = pd.factorize(key, use_na_sentinel=False)
        texts = np.array([None if is_missing(label) else _spell(label) for label in labels], object)
        parts.append(pd.Series(texts[codes], dtype=object).ffill().fillna("").to_numpy())
    joined = (
        parts[0] if len(parts) == 1 else np.array([":".join(row) for row in zip(*parts, strict=True)], object)
    )
    codes, labels = pd.factorize(joined)
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(labels, rows, strict=True))


def _spell(label: Any) -> str:
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(text.split()))


def _put_in_order(
    table: Table, rows: NDArray[np.intp], times: Floats, values: Floats, notes: Notes
) -> NDArray[np.intp]:
    """Takes rows that are newest first, lack a time, or come twice. Other disorder could be lost trials."""
    order = np.flatnonzero(~np.isnan(times))
    if len(order) < len(times):
        notes.add(Kind.ROWS_WITHOUT_TIME, table.source, len(times) - len(order))
    if (np.diff(times[order]) <= 0).all():
        order = order[::-1]
    steps, pairs = np.diff(times[order]), (values[order[1:]], values[order[:-1]])
    twice = (steps == 0) & ((pairs[0] == pairs[1]) | (np.isnan(pairs[0]) & np.isnan(pairs[1]))).all(1)
    if (wrong := (steps <= 0) & ~twice).any():
        place = wrong.argmax()
        raise table.error(
            int(rows[order[place + 1]]),
            f"the time {'repeats' if steps[place] == 0 else 'goes back'}. If a new trial starts here, name "
            "the column that says so with --trial. Otherwise sort the rows, and give each its own time.",
        )
    if twice.any():
        notes.add(Kind.REPEATED_ROWS, table.source, int(twice.sum()))
    return np.delete(order, np.flatnonzero(twice) + 1)

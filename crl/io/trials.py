"""Gives a table's columns their roles, and cuts it into trials."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.numbers import is_missing, read_numbers
from crl.io.table import Notes, Table, fold, listed, natural_order
from crl.io.times import is_named_like_time, is_time, read_times
from crl.validation import Floats

_TRIAL = re.compile(
    r"(trial|recording|trajectory|run|episode|track|sequence|session|subject)( ?(id|no\.?|number|#))?|id"
)
_COUNTER = re.compile(r"(frame|step|sample|index|row)( ?(id|no\.?|number|#))?|#|unnamed: 0")
_INPUT = re.compile(r"input ?\d*")


@dataclass(frozen=True)
class Layout:
    """How files are read. `read` documents the fields, and fills in those that were left open."""

    time: str | None = None
    trial: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    objects: tuple[tuple[str, tuple[str, ...]], ...] = ()
    rate: float | None = None
    file_rate: float | None = None
    window: int | None = None
    array: str | None = None
    decimal: str | None = None
    timed: bool = True  # False if no file says how far apart its rows are. A row then counts as a second.


class Trial(NamedTuple):
    label: str  # Empty if the table holds no other.
    values: Floats  # [row, column], and then the inputs. NaN is missing.
    times: Floats  # [row], rising. In rows, unless `timed`.
    frames: NDArray[np.intp]  # [row]: its place among the trial's rows in the file.
    timed: bool


class Roles(NamedTuple):
    time: int | None
    counter: int | None
    trial: list[int]
    ignored: set[int]


def find_roles(table: Table, layout: Layout) -> Roles:
    asked = (*layout.columns, *layout.inputs, *chain(*(members for _, members in layout.objects)))
    taken = {table.find(name) for name in asked}
    free = {n: fold(name) for n, name in enumerate(table.names) if n not in taken}
    trial = [n for name in layout.trial if (n := table.find(name)) is not None]
    if not layout.trial and table.trials is None:
        trial = [n for n, name in free.items() if _TRIAL.fullmatch(name) and _holds_labels(table.columns[n])]
    free = {n: name for n, name in free.items() if n not in trial}
    counters = [
        n
        for n, name in free.items()
        if (_COUNTER.fullmatch(name) or (name == "column 0" and table.named and table.lines is not None))
        and _rises(table.columns[n])
    ]
    clocks = [n for n in free if is_time(table.columns[n][0])]
    clocks += [
        n
        for n, name in free.items()
        if is_named_like_time(name) and (name != "t" or _rises(table.columns[n]))
    ]
    if not table.named and len(table.names) > 1 and 0 in free and _is_even(table.columns[0]):
        clocks.append(0)
    time = None if layout.time is None else table.find(layout.time)
    if time is None and clocks:  # Of a date and a time of day, the one that changes more often.
        time = max(clocks, key=lambda n: len(set(table.columns[n][:200].tolist())))
    named_counters = [n for n in counters if free[n] not in ("column 0", "unnamed: 0")]
    ignored = {*trial, *counters, *clocks, *([] if time is None else [time])}
    return Roles(time, named_counters[0] if named_counters else None, trial, ignored)


def choose_columns(table: Table, layout: Layout, notes: Notes) -> Layout:
    """Turns the patterns into names, in an order that does not depend on the file's."""
    ignored = find_roles(table, layout).ignored
    free = sorted((name for n, name in enumerate(table.names) if n not in ignored), key=natural_order)

    def expand(patterns: Sequence[str], option: str) -> tuple[str, ...]:
        names = []
        for pattern in patterns:
            matches = [name for name in free if fnmatchcase(fold(name), fold(pattern))]
            if table.find(pattern) is not None or not matches:
                matches = [table.names[table.require(pattern, f"Check {option}.")]]
            names += matches
        return tuple(dict.fromkeys(names))

    inputs = expand(layout.inputs, "--inputs") or tuple(name for name in free if _INPUT.fullmatch(fold(name)))
    objects = tuple((name, expand(members, "--object")) for name, members in layout.objects)
    if not (objects or layout.columns or layout.inputs):
        objects = tuple(
            (members[0].rpartition(".")[0] or members[0], tuple(members)) for members in table.objects
        )
    if len({len(members) for _, members in objects}) > 1:
        sizes = [f"{name} has {len(members)}" for name, members in objects]
        raise ValueError(f"Every object needs as many columns as the others, but {listed(sizes, 8)}.")
    columns = tuple(chain(*(members for _, members in objects))) or expand(layout.columns, "--columns")
    if not columns:
        for name in free:
            values = read_numbers(table, table.names.index(name), layout.decimal)
            if values is None or np.isnan(values).all():
                notes.add("Left out columns without numbers", name)
            else:
                columns += (name,)
    if objects and len({*columns, *inputs}) < len(columns) + len(inputs):
        raise ValueError("A column belongs to two objects, or is an input as well. Give each one role.")
    if not (columns := tuple(name for name in columns if name not in inputs)):
        raise ValueError(f"{table.source} has no column of measurements. It has {listed(table.names, 12)}.")
    return replace(layout, columns=columns, inputs=inputs, objects=objects)


def split_trials(table: Table, layout: Layout, notes: Notes) -> Iterator[Trial]:
    parts = []
    for name in (*layout.columns, *layout.inputs):
        column = table.require(name, "All files need the same columns. Choose them with --columns.")
        if (numbers := read_numbers(table, column, layout.decimal)) is None:
            raise table.error(
                0, f"{name!r} holds text, where numbers are needed. Choose others with --columns."
            )
        parts.append(numbers)
    values, roles = np.stack(parts, 1), find_roles(table, layout)
    clock = roles.counter if roles.time is None else roles.time
    times = None if clock is None else read_times(table, clock, layout.decimal)
    keys = [table.columns[n] for n in roles.trial] if table.trials is None else [table.trials]
    if not keys and times is not None and (found := _column_that_marks_restarts(table, times)) is not None:
        keys = [table.columns[found]]
        notes.add(
            "Time starts again wherever this column changes, so it marks the trials", table.names[found]
        )
    groups = _group(keys) if keys else {"": np.arange(len(values))}
    dated = roles.time is not None and is_time(table.columns[roles.time][0])
    rate = table.rate or layout.file_rate or table.usual_rate
    for label, rows in groups.items():
        frames = np.arange(len(rows))
        own = frames.astype(np.float64) if times is None else times[rows]
        if not (np.diff(own) > 0).all() or np.isnan(own[0]):
            frames = _put_in_order(table, rows, own, values[rows], notes)
        own = own[frames] - (own[frames[0]] if dated and len(frames) else 0)
        yield Trial(
            label if len(groups) > 1 or table.trials is not None else "",
            values[rows[frames]],
            own / rate if rate and roles.time is None else own,
            frames,
            roles.time is not None or rate is not None,
        )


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
        notes.add("Skipped rows without a time", table.source)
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
        notes.add("Skipped rows that come twice", table.source)
    return np.delete(order, np.flatnonzero(twice) + 1)


def _column_that_marks_restarts(table: Table, times: Floats) -> int | None:
    restarts = np.diff(times) < 0
    if restarts.any() and restarts.mean() < 0.4:
        for n, cells in enumerate(table.columns):
            marks = np.array_equal(cells[1:] != cells[:-1], restarts) and _holds_labels(cells)
            if marks and len(set(cells.tolist())) == restarts.sum() + 1:
                return n
    return None


def _leading_numbers(cells: np.ndarray) -> Floats:
    texts = pd.Series(cells[:200]).astype(str).str.replace(",", ".")
    return pd.to_numeric(texts, errors="coerce").to_numpy(np.float64)


def _holds_labels(cells: np.ndarray) -> bool:
    """Text, or whole numbers, that are not different in every row."""
    numbers = _leading_numbers(cells)
    return not (numbers % 1 > 0).any() and len(set(cells.tolist())) <= max(1, len(cells) / 2)


def _rises(cells: np.ndarray) -> bool:
    steps = np.diff(_leading_numbers(cells))
    return max((steps > 0).sum(), (steps < 0).sum()) > 3 * min((steps > 0).sum(), (steps < 0).sum())


def _is_even(cells: np.ndarray) -> bool:
    steps = np.diff(_leading_numbers(cells))
    return len(steps) > 3 and steps.min() > 0 and np.ptp(steps) < 0.05 * steps.mean()

"""Turns a table with a recording in each column or row into one with a row for each frame."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from crl.io.cells import Cells, as_text, concatenate, first_filled, is_text, matches, read_labels
from crl.io.names import fold, listed
from crl.io.numbers import NUMBER
from crl.io.plan import Layout
from crl.io.table import Table, check_size
from crl.io.times import DURATION, TIME, holds_times, series_in
from crl.io.vocabulary import (
    COUNTER,
    FRAME,
    NUMBERED_SUBJECT,
    NUMBERED_TRIAL,
    SECONDS,
    SUBJECT,
    TRIAL,
    WELL,
    Naming,
    names_a_clock,
    seconds_in,
    time_naming,
    unit_in_name,
    words,
)

Recordings = dict[str, dict[str, int]]  # Each one's variables, with their places in the table.

_VALUE = "value"
_LEAST_TIMES, _LEAST_WELLS, _PLATE = 4, 4, 6


def make_long(table: Table, layout: Layout) -> Table:
    asked = layout.arrangement
    if asked in ("long", "blocks") or table.trials is not None or table.computed:
        return table
    if asked is None and _names_columns(table, layout):
        return table
    if asked == "transposed" or (asked != "columns" and _has_a_row_of_times(table)):
        table = _transpose(table)
        asked = "columns" if asked == "rows" else None
    elif asked == "rows" or (asked is None and _has_recordings_in_rows(table)):
        return _from_rows(table, layout)
    if asked is None and _names_columns(table, layout):
        return table
    recordings = _numbered_trials(table) or _wells(table, asked is not None)
    if asked is not None:
        recordings = recordings or _stacked(table) or _every_column(table, layout)
    elif not recordings and sum(bool(NUMBERED_SUBJECT.fullmatch(fold(name))) for name in table.names) > 2:
        raise _unclear_columns(
            table, [name for name in table.names if NUMBERED_SUBJECT.fullmatch(fold(name))]
        )
    elif not recordings and _have_own_clocks(groups := _stacked(table)):
        raise _unclear_columns(table, list(groups))
    return _from_columns(table, recordings) if recordings else table


def _names_columns(table: Table, layout: Layout) -> bool:
    """Whoever chooses among the columns takes them for variables."""
    chosen = [fold(name) for name in layout.modelled if name not in layout.inputs]
    return any(
        table.find(each) is not None or any(fnmatchcase(fold(name), each) for name in table.names)
        for each in chosen[:16]
    )


def _row_names(table: Table, column: int = 0) -> list[str]:
    """The column's cells, if each is a word of its own."""
    cells = table.columns[column]
    if not is_text(cells) or re.match(f"{NUMBER}|{TIME}|$", first_filled(cells)):
        return []
    codes, labels = read_labels(cells)
    return [labels[code] for code in codes] if len(np.unique(codes)) == table.rows else []


def _has_a_row_of_times(table: Table) -> bool:
    if len(table.names) <= _LEAST_TIMES or (table.named and series_in(table.names[1:]) is None):
        return False
    if table.named and not re.match(f"{NUMBER}|{TIME}", table.names[1]):
        return False
    labels = _row_names(table)
    return bool(labels) and any(map(names_a_clock, [table.names[0], *labels[:3]]))


def _transpose(table: Table) -> Table:
    if not (names := _row_names(table)):
        raise ValueError(
            f"{table.source}: with --layout transposed, each row must begin with a name of its own."
        )
    check_size(table.source, len(table.names), len(names))
    cells, places = _joined(table.columns[1:]), np.arange(len(table.names) - 1) * table.rows
    columns = [cells.take(places + row) for row in range(table.rows)]
    if table.named:
        names, columns = [table.names[0], *names], [np.array(table.names[1:], object), *columns]
    return Table(
        table.source, names, columns, table.part, shape=table.shape._replace(arrangement="transposed")
    )


def _columns_of_times(table: Table) -> list[int]:
    """The most columns whose names differ only in a rising number."""
    patterns = [re.sub(rf"^{DURATION}$|-?\d+([.,]\d+)?(e[-+]?\d+)?", "0", name) for name in table.names]
    common = Counter(patterns).most_common(1)[0][0]
    places = [n for n, pattern in enumerate(patterns) if pattern == common]
    return (
        places
        if table.named and len(places) >= _LEAST_TIMES and series_in([table.names[n] for n in places])
        else []
    )


def _has_recordings_in_rows(table: Table) -> bool:
    if not table.named:
        if len(table.names) <= max(table.rows, _PLATE):
            return False
        if not (labels := _row_names(table)):
            return _check_that_time_runs_down(table, range(len(table.names)))
        if all(WELL.fullmatch(label) or NUMBERED_TRIAL.fullmatch(label) for label in labels):
            return True
        raise _unclear_rows(table, "a name and many numbers")
    places = _columns_of_times(table)
    others = sorted(set(range(len(table.names))) - set(places))
    if len(places) <= len(others) or any(_is_a_clock(table, n) for n in others):
        return False
    names = [table.names[n] for n in places]
    times, affix = series_in(names) or (np.zeros(0), "")
    before, *_, after = map(words, re.split(r"\d+", names[0]))
    # s1 and h1 are sensors, whereas 1 s and day_1 are times.
    counted = (
        bool(others and before)
        and len(before[-1]) > 1
        and (before[-1] in SECONDS or names_a_clock(before[-1]))
    )
    timed = (
        times.dtype == object
        or (not before and len(after) == 1 and after[0] in SECONDS)
        or re.fullmatch(DURATION, names[0]) is not None
        or (counted and len(after) < 2)
    )
    if not timed and affix not in ("", "t", "T", "X"):  # R writes X before a number.
        return _check_that_time_runs_down(table, places)
    subjects = [n for n in others if _names_recordings(table, n)]
    if timed or (subjects and affix in ("", "t")):
        return True
    if subjects or any(_row_names(table, n) for n in others) or (not affix and (np.diff(times) != 1).any()):
        raise _unclear_rows(table, f"the columns {listed(names, 4)}")
    return _check_that_time_runs_down(table, places)


def _check_that_time_runs_down(table: Table, places: Sequence[int]) -> Literal[False]:
    """A few long rows, along which the numbers run on more smoothly than down the columns, are suspect."""
    if table.lines is not None and 1 < table.rows < len(places) and len(places) > 2 * _PLATE:
        cells = pd.DataFrame({n: as_text(table.columns[n][:50]).to_pylist() for n in places[:200]})
        numbers = cells.apply(lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce"))
        along, down = (numbers.diff(axis=axis).abs().stack().mean() for axis in (1, 0))
        if along < down / 2:
            raise _unclear_rows(table, "a smooth series of numbers")
    return False


def _is_a_clock(table: Table, column: int) -> bool:
    name, cells = table.names[column], table.columns[column]
    named = time_naming(name) > Naming.BY_UNIT or FRAME.fullmatch(fold(name)) is not None
    return holds_times(cells) or (named and re.match(NUMBER, first_filled(cells)) is not None)


def _names_recordings(table: Table, column: int) -> bool:
    name, cells = fold(table.names[column]), table.columns[column]
    if labels := _row_names(table, column):
        return bool(
            WELL.fullmatch(labels[0]) or TRIAL.fullmatch(name) or SUBJECT.fullmatch(name) or "sample" in name
        )
    named = TRIAL.fullmatch(name) or SUBJECT.fullmatch(name)
    return bool(named) and len(read_labels(cells)[1]) == table.rows


def _unclear_rows(table: Table, what: str) -> ValueError:
    return ValueError(
        f"{table.source} has {what} in each row. If a row is a whole recording, say --layout rows. If it is "
        "one variable over time, say --layout transposed. If it is one frame, say --layout long."
    )


def _unclear_columns(table: Table, names: list[str]) -> ValueError:
    return ValueError(
        f"{table.source}: if each of the columns {listed(names, 4)} is a recording of its own, say --layout "
        "columns. If they were measured together, as parts of one system, say --layout long."
    )


def _from_rows(table: Table, layout: Layout) -> Table:
    described = {table.find(name) for name in (*layout.trial, *layout.labels, *layout.ignore)}
    series = _columns_of_times(table)
    places = series or [
        n
        for n, cells in enumerate(table.columns)
        if n not in described
        and not _names_recordings(table, n)
        and re.match(f"{NUMBER}|$", first_filled(cells))
    ]
    if not places:
        raise ValueError(f"{table.source} has no numbers in its rows. Check --layout.")
    others = sorted(set(range(len(table.names))) - set(places))
    naming = [table.require(name, "Check --trial.") for name in layout.trial] or [
        n for n in others if _names_recordings(table, n) or _row_names(table, n)
    ][:1]
    parts = [
        np.array(labels, object)[codes] for codes, labels in (read_labels(table.columns[n]) for n in naming)
    ]
    trials = np.array([":".join(row) for row in zip(*parts, strict=True)] or range(1, table.rows + 1), object)
    rows, steps = np.divmod(np.arange(table.rows * len(places)), len(places))
    columns = {table.names[n]: table.columns[n].take(rows) for n in others if n not in naming}
    columns[_VALUE], units = _joined([table.columns[n] for n in places]).take(steps * table.rows + rows), {}
    if series and (found := series_in([table.names[n] for n in series])):
        columns["frame" if fold(found[1]) == "frame" else "time"] = found[0][steps]
        corner = next((table.names[n] for n in others if names_a_clock(table.names[n])), table.names[0])
        unit = found[1] if seconds_in(found[1]) else unit_in_name(corner)
        units = {"time": unit} if seconds_in(unit) else {}
    lines = None if table.lines is None else table.lines[rows]
    shape = table.shape._replace(arrangement="rows")
    return Table(
        table.source,
        list(columns),
        list(columns.values()),
        table.part,
        lines,
        trials[rows],
        table.rate,
        units=units,
        shape=shape,
    )


def _numbered_trials(table: Table) -> Recordings:
    recordings: Recordings = {}
    for n, name in enumerate(table.names):
        if found := NUMBERED_TRIAL.fullmatch(name):
            variable = " ".join(filter(None, [found["before"], found["after"]]))
            recordings.setdefault(found["label"], {})[
                _VALUE if re.fullmatch(r"([(\[].*)?", variable) else variable
            ] = n
    return recordings if _alike(recordings) else {}


def _alike(recordings: Recordings) -> bool:
    return len(recordings) > 1 and len({frozenset(variables) for variables in recordings.values()}) == 1


def _wells(table: Table, asked: bool) -> Recordings:
    """A1 to A4 may as well be the inputs of a logger. Electrodes such as C3 and F4 fill no rectangle."""
    wells = {n: found for n, name in enumerate(table.names) if (found := WELL.fullmatch(name))}
    rows, columns = ({found[part] for found in wells.values()} for part in (1, 2))
    others = len(table.names) - len(wells)
    beyond = any(re.fullmatch(r"[A-P]\d+", name) and not WELL.fullmatch(name) for name in table.names)
    if len(wells) < max(_LEAST_WELLS, others) or beyond:
        return {}
    fills, many = len(wells) >= 0.75 * len(rows) * len(columns), len(wells) >= _PLATE and len(rows) > 1
    if asked or (fills and many and min(rows) < "C"):
        return {found[0]: {_VALUE: n} for n, found in wells.items()}
    # T1 is no well, and neither are F1 to F4 or P1 to P4 on their own.
    if (fills and min(rows) <= "C") or (many and max(rows) <= "H" and not rows <= set("ACF")):
        raise _unclear_columns(table, [found[0] for found in wells.values()])
    return {}


def _stacked(table: Table) -> Recordings:
    """Under a stacked header, the upper row may name the recordings."""
    stacked: Recordings = {}
    for n, name in enumerate(table.names):
        label, _, variable = name.rpartition(".")
        if label and not variable[:1].isdigit():
            stacked.setdefault(label, {})[variable] = n
    return stacked if _alike(stacked) else {}


def _have_own_clocks(groups: Recordings) -> bool:
    return any(time_naming(name) >= Naming.LETTER and name != "T" for name in next(iter(groups.values()), ()))


def _every_column(table: Table, layout: Layout) -> Recordings:
    kept = {table.find(name) for name in (layout.time or "", *layout.inputs, *layout.labels, *layout.ignore)}
    first = as_text(table.columns[0][:3]).to_pylist()
    unnamed_clock = table.names[0] == "column_0" and (table.named or _rises_evenly(first))
    return {
        name: {_VALUE: n}
        for n, name in enumerate(table.names)
        if n not in kept
        and not (_is_a_clock(table, n) or COUNTER.fullmatch(fold(name)) or (n == 0 and unnamed_clock))
        and matches(as_text(table.columns[n][:100]), NUMBER).any()
    }


def _rises_evenly(cells: list[str]) -> bool:
    steps = np.diff(found[0]) if (found := series_in(cells)) and found[0].dtype != object else np.zeros(1)
    return bool(steps.min(initial=np.inf) > 0 and np.allclose(steps, steps[:1], 0.05))


def _from_columns(table: Table, recordings: Recordings) -> Table:
    first = next(iter(recordings.values()))
    own = {n for variables in recordings.values() for n in variables.values()}
    rows = np.tile(np.arange(table.rows), len(recordings))
    columns = {
        name: table.columns[n].take(rows)
        for n, name in enumerate(table.names)
        if n not in own and name not in first
    }
    shared = list(columns)
    columns |= {name: _joined([table.columns[each[name]] for each in recordings.values()]) for name in first}
    units = {name: table.units[table.names[n]] for name, n in first.items() if table.names[n] in table.units}
    return replace(
        table,
        names=list(columns),
        columns=list(columns.values()),
        lines=None if table.lines is None else table.lines[rows],
        trials=np.repeat(np.array(list(recordings), object), table.rows),
        named=True,
        units={**table.units, **units},
        breaks={
            row + n * table.rows: each for n in range(len(recordings)) for row, each in table.breaks.items()
        },
        shared=shared,
        shape=table.shape._replace(
            arrangement="rows" if table.shape.arrangement == "transposed" else "columns"
        ),
    )


def _joined(columns: Sequence[Cells]) -> Cells:
    if not any(map(is_text, columns)) and len({cells.dtype.kind in "mM" for cells in columns}) == 1:
        return np.concatenate(columns)
    return pa.concat_arrays(concatenate(map(as_text, columns)).chunks)

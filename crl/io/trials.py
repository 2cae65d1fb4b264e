"""Cuts a table into trials, as the roles of its columns say. They hold only what was recorded."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.io.cells import is_text, release_memory, take
from crl.io.dropouts import find_placeholders
from crl.io.keys import Keys
from crl.io.notes import Kind, Notes
from crl.io.numbers import read_numbers
from crl.io.plan import Layout
from crl.io.table import Table
from crl.validation import Floats


class Trial(NamedTuple):
    label: str  # Empty if the table holds no other.
    values: Floats  # [row, column], and then the inputs. NaN is missing.
    times: Floats  # [row], rising. In rows, unless `timed`.
    frames: NDArray[np.intp]  # [row]: its place among the trial's rows in the file.
    timed: bool
    rows: NDArray[np.intp]  # All its rows in the table, in the order that `frames` counts.


def split_trials(
    table: Table, keys: Keys, layout: Layout, notes: Notes, absent: Collection[str] = ()
) -> Iterator[Trial]:
    """The columns that are `absent` from the table are missing throughout."""
    names, clock, (codes, labels) = (*layout.columns, *layout.inputs), keys.clock, keys.trials
    columns = [
        np.full(table.rows, np.nan) if name in absent else _measurements(table, name, layout, notes)
        for name in names
    ]
    table.discard_cells()
    values = np.stack(columns, 1)
    del columns
    release_memory(table.rows)
    lost = np.zeros(table.rows * (layout.empty_rows == "missing"))
    for row, between in table.breaks.items() if len(lost) else ():
        lost[row] = between.empty_rows
    # A dose may have a row of its own, at the time of a sample.
    events = None if layout.resample or not layout.inputs else len(layout.columns)
    rate = table.rate or layout.file_rate or table.usual_rate
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for label, rows in zip(labels, groups, strict=True):
        frames, own = np.arange(len(rows)), take(values, rows)
        if clock.times is not None:
            times = take(clock.times, rows)
        else:
            times = frames + (np.cumsum(lost[rows]) - lost[rows[0]] if len(lost) else 0.0)
        if not (np.diff(times) > 0).all() or np.isnan(times[0]):
            frames, times = _put_in_order(table, rows, times, own, clock.timed, events, notes)
            own = own[frames]
        if clock.dated and len(times):
            times = times - times[0]
        yield Trial(
            label if len(groups) > 1 or table.trials is not None else "",
            own,
            times / rate if rate and not clock.timed else times,
            frames,
            clock.timed or rate is not None,
            rows,
        )


def _measurements(table: Table, name: str, layout: Layout, notes: Notes) -> Floats:
    fix = "All files need the same columns. Choose them with --columns" + ", or a --sheet." * bool(table.part)
    column = table.require(name, fix.rstrip(".") + ".")
    if (numbers := read_numbers(table, column, layout)) is None:
        raise table.error(0, f"{name!r} holds text, where numbers are needed. Choose others with --columns.")
    if (marked := find_placeholders(numbers, layout.missing)).any():
        notes.add(Kind.PLACEHOLDERS, table.source, marked.sum(), column=name, value=float(numbers[marked][0]))
        numbers[marked] = np.nan
    if is_text(table.columns[column]):
        table.discard_cells(column)
    return numbers


def _put_in_order(
    table: Table,
    rows: NDArray[np.intp],
    times: Floats,
    values: Floats,
    timed: bool,
    events: int | None,
    notes: Notes,
) -> tuple[NDArray[np.intp], Floats]:
    """Takes rows that are newest first, lack a time, or come twice. Other disorder could be lost trials.

    With `events`, the number of measured columns, a row without measurements may share another's time.
    """
    order = np.flatnonzero(~np.isnan(times))
    if len(filled := order[~np.isnan(values[order]).all(1)]):
        # A plate reader that is stopped early writes the time 0 beside the empty cells of the cycles to come.
        order = order[(order <= filled[-1]) | (times[order] != 0)]
    notes.add(Kind.ROWS_WITHOUT_TIME, table.source, len(times) - len(order))
    if (np.diff(times[order]) <= 0).all():
        order = order[::-1]
    steps = np.diff(times[order])
    twice = steps == 0
    later, earlier = values[order[1:][twice]], values[order[:-1][twice]]
    twice[twice] = ((later == earlier) | (np.isnan(later) & np.isnan(earlier))).all(1)
    wrong = (steps <= 0) & ~twice
    if events is not None:
        unmeasured = np.isfinite(values[order, :events]).sum(1) == 0
        wrong &= (steps < 0) | ~(unmeasured[1:] | unmeasured[:-1])
    if not wrong.any():
        notes.add(Kind.REPEATED_ROWS, table.source, twice.sum())
        order = np.delete(order, np.flatnonzero(twice) + 1)
        return order, times[order]
    if timed and (steps >= 0).all() and (even := _undo_rounding(times[order], values[order])) is not None:
        notes.add(Kind.SHARED_STAMPS, table.source, len(order))
        return order, even
    place = wrong.argmax()
    problem, other = (
        ("repeats", "If the times are only rounded, say --time none, and give the --file-rate.")
        if steps[place] == 0
        else ("goes back", "If no column does, say --layout blocks. Otherwise sort the rows.")
    )
    raise table.error(
        int(rows[order[place + 1]]),
        f"the time {problem}. If the row is of another trial, name the column that says so with --trial. "
        + other,
    )


def _undo_rounding(stamps: Floats, values: Floats) -> Floats | None:
    """Even times, if the stamps are those rounded more coarsely than the rows follow each other.

    Rows also share a time where subjects or replicates take turns. The values then jump, or only change with
    the stamp, whereas a signal runs on alike through both kinds of step.
    """
    turns = np.diff(stamps) > 0
    firsts = np.flatnonzero(turns) + 1
    if len(firsts) < 2:
        return None
    step = (stamps[firsts[-1]] - stamps[firsts[0]]) / (firsts[-1] - firsts[0])
    unit = np.diff(stamps)[turns].min()
    even = stamps[firsts[0]] + step * (np.arange(len(stamps)) - firsts[0])
    lag = max(2, round(unit / step))
    scaled = np.nan_to_num((values - values[0]) / np.ptp(np.nan_to_num(values), axis=0).clip(1e-300))
    moves = np.abs(np.diff(scaled, axis=0)).sum(1)
    smooth = np.abs(scaled[lag:] - scaled[:-lag]).sum(1).mean() > 1.3 * moves.mean()
    alike = 0.5 * moves[~turns].mean() < moves[turns].mean() < 1.6 * moves[~turns].mean()
    return even if smooth and alike and np.ptp(stamps - even) <= 1.25 * unit else None

"""Finds the columns that place a row: its time, its frame and its trial."""

import re
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from crl.io.names import fold
from crl.io.plan import Column, Layout, Plan, Reason, Role
from crl.io.table import Table
from crl.io.times import is_named_like_time, is_time, read_times
from crl.validation import Floats

_TRIAL = re.compile(
    r"(trial|recording|trajectory|run|episode|track|sequence|session|subject)( ?(id|no\.?|number|#))?|id"
)
_COUNTER = re.compile(r"(frame|step|sample|index|row)( ?(id|no\.?|number|#))?|#|unnamed: 0")
_INDEX = ("column 0", "unnamed: 0")  # The index that pandas writes. It runs on through trials and gaps.
# T, T_s and T_h are temperatures as often as times, and a step may be a length or a stimulus.
_LETTER_T = re.compile(r"[tT]([ _]\w+)?")
_COUNTER_OR_MEASUREMENT = ("step", "index", "sample")
_SAMPLED_ROWS = 200
_MOST = 0.8  # The share of steps that must follow a rule. The rest may be gaps and the starts of trials.


class Keys(NamedTuple):
    """The columns of one table that say when, and in which trial, a row was recorded."""

    columns: dict[int, Column]  # By their place in the table. Spare clocks and counters are among them.
    time: int | None
    trial: list[int]
    times: Floats | None  # Each row's: in seconds, or in frames if there is only a counter.

    @property
    def reserved(self) -> set[int]:
        """The columns that cannot be measurements. A drive that is set once a trial can mark the trials."""
        return {n for n, column in self.columns.items() if column.reason != Reason.TIME_RESTARTS}

    def labels(self, table: Table) -> list[np.ndarray]:
        """The cells that together name each row's trial."""
        return [table.columns[n] for n in self.trial] if table.trials is None else [table.trials]


def find_keys(table: Table, layout: Layout, earlier: Plan | None) -> Keys:
    """An option decides first, then an earlier plan, and then what the table itself suggests."""
    asked = (*layout.columns, *layout.inputs, *chain(*(members for _, members in layout.objects)))
    taken = {table.find(name) for name in asked}
    free = {n: fold(name) for n, name in enumerate(table.names) if n not in taken}
    trial = _trial_columns(table, free, layout)
    if not layout.trial and table.trials is None:
        trial |= dict.fromkeys(_planned(table, free, earlier, Role.TRIAL), Reason.EARLIER_PLAN)
    free = {n: name for n, name in free.items() if n not in trial}
    counters, clocks = _counters(table, free), _clocks(table, free)
    if layout.time is not None and (time := table.find(layout.time)) is not None:
        clocks[time] = Reason.OPTION
    elif len(planned := _planned(table, free, earlier, Role.TIME)) == 1:
        time = planned[0]
        clocks[time] = Reason.EARLIER_PLAN
    else:
        time = _choose_clock(table, clocks)
    clock = next((n for n in counters if free[n] not in _INDEX), None) if time is None else time
    times = None if clock is None else read_times(table, clock, layout.decimal, layout.clock)
    unmarked = not trial and table.trials is None
    if unmarked and times is not None and (marker := _column_that_marks_restarts(table, times)) is not None:
        trial = {marker: Reason.TIME_RESTARTS}

    roles = dict.fromkeys(counters, (Role.IGNORED, Reason.ROW_NUMBERS))
    roles |= dict.fromkeys(clocks, (Role.IGNORED, Reason.SECOND_CLOCK))
    for n in _only_named_like_keys(table, [n for n in roles if n != clock], times):
        del roles[n]
    roles |= {n: (Role.TRIAL, reason) for n, reason in trial.items()}
    if clock is not None:
        roles[clock] = (Role.FRAME, Reason.NAME) if time is None else (Role.TIME, clocks[time])
    return Keys({n: Column(table.names[n], *role) for n, role in roles.items()}, time, list(trial), times)


def _planned(table: Table, free: dict[int, str], earlier: Plan | None, role: Role) -> list[int]:
    """A made-up name says only where a column stood, which need not hold for another file."""
    names = {fold(name) for name in earlier.names(role)} if earlier and table.named else set()
    return [n for n, name in free.items() if name in names]


def _trial_columns(table: Table, free: dict[int, str], layout: Layout) -> dict[int, Reason]:
    if layout.trial or table.trials is not None:
        return {n: Reason.OPTION for name in layout.trial if (n := table.find(name)) is not None}
    return {
        n: Reason.NAME
        for n, name in free.items()
        if _TRIAL.fullmatch(name) and _holds_labels(table.columns[n])
    }


def _counters(table: Table, free: dict[int, str]) -> list[int]:
    blank_header = table.named and table.lines is not None
    named = (
        n for n, name in free.items() if _COUNTER.fullmatch(name) or (name == "column 0" and blank_header)
    )
    return [n for n in named if _rises(table.columns[n]) and _counts(table.columns[n], free[n])]


def _counts(cells: np.ndarray, name: str) -> bool:
    whole = not (_leading_numbers(cells) % 1 > 0).any()
    return name not in _COUNTER_OR_MEASUREMENT or _is_mostly_even(cells) or whole


def _clocks(table: Table, free: dict[int, str]) -> dict[int, Reason]:
    clocks = {n: Reason.DATES for n in free if is_time(table.columns[n][0])}
    for n, name in free.items():
        if is_named_like_time(name) and (name != "t" or _rises(table.columns[n])):
            clocks.setdefault(n, Reason.NAME)
    if not table.named and len(table.names) > 1 and 0 in free and _is_even(table.columns[0]):
        clocks.setdefault(0, Reason.EVEN_STEPS)
    return clocks


def _choose_clock(table: Table, clocks: dict[int, Reason]) -> int | None:
    """A plain name or a date comes before t, and t before T."""
    letters = [n for n in clocks if clocks[n] == Reason.NAME and _LETTER_T.fullmatch(table.names[n])]
    plain = [n for n in clocks if n not in letters]
    even = [n for n in letters if _is_mostly_even(table.columns[n])]
    lowercase = [n for n in letters if table.names[n][0] == "t"]
    trusted = [n for n in lowercase if n in even]
    if not any(_changes(table.columns[n]).mean() > _MOST for n in plain):
        trusted = trusted or lowercase or even
    if letters and not (plain or trusted):
        name = table.names[letters[0]]
        raise ValueError(
            f"{table.source}: is {name!r} the time, or a measurement such as a temperature? Its steps are "
            f"uneven. If it is the time, say --time {name}. Otherwise name it among --columns."
        )
    # Of a date and a time of day, the one that changes more often.
    candidates = [n for n in clocks if n in plain or n in trusted]
    return max(candidates, key=lambda n: len(set(table.columns[n][:_SAMPLED_ROWS].tolist())), default=None)


def _only_named_like_keys(table: Table, spare: list[int], times: Floats | None) -> list[int]:
    """The spare clocks and counters that do not keep pace with the time, and so measure something."""
    if times is None:
        return []
    ticks, found = np.diff(times[:_SAMPLED_ROWS]), []
    for n in spare:
        name, steps = table.names[n], np.diff(_leading_numbers(table.columns[n]))
        if _LETTER_T.fullmatch(name) and not is_time(table.columns[n][0]):
            paces = steps[ticks != 0] / ticks[ticks != 0]
            if name[0] == "T" or not (_are_mostly_equal(paces) or _are_mostly_equal(steps)):
                found.append(n)
        elif fold(name) in _COUNTER_OR_MEASUREMENT and ((steps != 0) == (ticks != 0)).mean() < _MOST:
            found.append(n)
    return found


def _column_that_marks_restarts(table: Table, times: Floats) -> int | None:
    restarts = np.diff(times) < 0
    if restarts.any() and restarts.mean() < 0.4:
        for n, cells in enumerate(table.columns):
            marks = np.array_equal(cells[1:] != cells[:-1], restarts) and _holds_labels(cells)
            if marks and len(set(cells.tolist())) == restarts.sum() + 1:
                return n
    return None


def _leading_numbers(cells: np.ndarray) -> Floats:
    texts = pd.Series(cells[:_SAMPLED_ROWS]).astype(str).str.replace(",", ".")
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


def _changes(cells: np.ndarray) -> np.ndarray:
    leading = cells[:_SAMPLED_ROWS].astype(str)  # pandas' NA cannot be compared.
    return np.append(leading[1:] != leading[:-1], True)


def _is_mostly_even(cells: np.ndarray) -> bool:
    """Gaps and the starts of trials are allowed for."""
    return _are_mostly_equal(np.diff(_leading_numbers(cells)))


def _are_mostly_equal(steps: Floats) -> bool:
    steps = steps[np.isfinite(steps) & (steps != 0)]
    return len(steps) > 0 and np.isclose(steps, np.median(steps), 0.05, 0).mean() >= _MOST

"""Finds the column that says when a row was recorded, and the spare clocks and counters beside it."""

import re
import shlex
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from crl.io.cells import as_text, first_filled, matches, read_labels
from crl.io.names import fold
from crl.io.numbers import read_numbers
from crl.io.plan import Layout, Reason, Role
from crl.io.table import LEAST_FRAMES, Table
from crl.io.times import holds_times, read_date_and_time, read_times, stated_clock, unit_of
from crl.io.vocabulary import (
    COUNTER,
    DATE_PARTS,
    DAY,
    FRAME,
    HOUR,
    MONTH,
    SECONDS,
    YEAR,
    Naming,
    has_time_word,
    is_unit,
    time_naming,
    words,
)
from crl.validation import Floats

_INDEX = ("column 0", "unnamed: 0", "rownames", "rowid", "id")  # These run on through trials and gaps.
_COUNTER_OR_MEASUREMENT = ("step", "index", "sample")
_TIME_OF_DAY = r"(?i)(0 days )?\d\d?:\d\d(:\d\d([.,:]\d+)?)? ?([ap]m)?$"
_PAST_MIDNIGHT = r"[1-9]\d?:|:0?[1-9]"
_SAMPLED_ROWS = 400
_MOST = 0.8  # The share of steps that must follow a rule. The rest may be gaps and the starts of trials.


class Clock(NamedTuple):
    roles: dict[int, tuple[Role, Reason]]  # By the columns' places in the table.
    times: Floats | None  # Each row's: in seconds, or in frames if there is only a counter.
    timed: bool = False
    dated: bool = False  # If so, the times have no zero of their own.


class ClockFinder:
    """`free` are the columns that have no role yet. `trials` numbers each row's trial."""

    def __init__(self, table: Table, free: list[int], layout: Layout, trials: NDArray[np.intp]) -> None:
        self.table, self.free, self.layout, self.trials = table, free, layout, trials
        self.rows = np.argsort(trials, kind="stable")[:_SAMPLED_ROWS].copy()
        self.leading = cache(self._leading)
        units = {
            **table.units,
            **{table.names[n]: unit for name, unit in layout.units if (n := table.find(name)) is not None},
        }
        self.naming = {n: time_naming(table.names[n], units.get(table.names[n], "")) for n in free}

    def find(self, chosen: int | None, reason: Reason) -> Clock:
        """`chosen` is the time column, if an option or an earlier plan names it."""
        table, layout = self.table, self.layout
        clocks = {n: why for n in self.free if (why := self._why_a_clock(n))}
        counters = [n for n in self.free if n not in clocks and self._counts_rows(n)]
        parts = self._calendar(clocks, chosen)
        if chosen is not None:
            clocks[chosen] = reason
        elif layout.time == "none":
            parts = {}
        else:
            chosen = min(parts, key=parts.__getitem__) if parts else self._choose(clocks)
        frames = [n for n in counters if fold(table.names[n]) not in _INDEX] if layout.time != "none" else []
        if chosen is None and not frames and layout.time != "none":
            self._check_first_column(counters)

        used = list(parts) or (self._date_and_time(clocks, chosen) if chosen is not None else frames[:1])
        times: Floats | None
        if parts:
            times = self._add_up(parts)
        elif len(used) == 2:
            times = read_date_and_time(table, used[0], used[1], layout)
        elif chosen is not None:
            times = read_times(table, chosen, layout)
        else:
            times = read_numbers(table, used[0], layout) if used else None
        roles = dict.fromkeys(counters, (Role.IGNORED, Reason.ROW_NUMBERS))
        roles |= dict.fromkeys(clocks, (Role.IGNORED, Reason.SECOND_CLOCK))
        roles = {n: role for n, role in roles.items() if times is None or not self._measures(n, times)}
        for n in used:
            roles[n] = (
                (Role.FRAME, Reason.NAME) if chosen is None else (Role.TIME, clocks.get(n, Reason.NAME))
            )
        dated = len(used) > 1 or (chosen is not None and holds_times(table.columns[chosen]))
        return Clock(roles, times, chosen is not None, dated)

    def _leading(self, column: int) -> Floats:
        if holds_times(self.table.columns[column]):
            return np.full(len(self.rows), np.nan)
        with suppress(ValueError):
            if (numbers := read_numbers(self.table, column, self.layout)) is not None:
                return numbers[self.rows]
        return np.full(len(self.rows), np.nan)

    def _rises(self, column: int) -> bool:
        """Or falls throughout, as where the newest row comes first."""
        steps = np.diff(self.leading(column))
        fewer, more = sorted([(steps > 0).sum(), (steps < 0).sum()])
        return bool(more > 3 * fewer)

    def _ticks(self, column: int) -> bool:
        """Rises from row to row, but for the starts of trials."""
        steps = np.diff(self.leading(column))
        return len(steps) > 2 and (steps > 0).mean() >= _MOST

    def _is_even(self, column: int) -> bool:
        return _mostly_equal(np.diff(self.leading(column)))

    def _starts_at_zero(self, column: int) -> bool:
        """Or before it, or one step after it."""
        values = self.leading(column)
        return bool(np.nanmin(values) <= 1.5 * np.nanmedian(np.abs(np.diff(values))))

    def _is_whole(self, column: int) -> bool:
        return not (self.leading(column) % 1 > 0).any()

    def _is_unnamed(self, column: int) -> bool:
        """The index of pandas, or the row names of R."""
        name, table = fold(self.table.names[column]), self.table
        return table.named and (name == "unnamed: 0" or (name == "column 0" and table.lines is not None))

    def _why_a_clock(self, n: int) -> Reason | None:
        naming, table = self.naming[n], self.table
        if holds_times(table.columns[n]):
            return None if self._dates_the_trials(n) else Reason.DATES
        if naming == Naming.PLAIN or (naming == Naming.LETTER and self._rises(n)):
            return Reason.NAME
        if naming == Naming.IN_PART and (self._ticks(n) or (self._rises(n) and self._is_even(n))):
            return Reason.NAME
        if naming == Naming.BY_UNIT and self._ticks(n) and self._is_even(n):
            return Reason.NAME
        unnamed = not table.named and len(table.names) > 1
        index = (self._is_unnamed(n) or table.names[n] == "index") and not self._is_whole(n)
        if n == 0 and (unnamed or index) and self._ticks(n) and self._is_even(n):
            return Reason.EVEN_STEPS
        return None

    def _dates_the_trials(self, n: int) -> bool:
        """The day on which a whole trial was recorded is a label."""
        cells = self.table.columns[n]
        if matches(as_text(cells.take(self.rows)), _PAST_MIDNIGHT).any() or self.naming[n] == Naming.LETTER:
            return False
        days = pd.Series(read_labels(cells)[0]).groupby(self.trials)
        return bool(days.size().max() > 1 and (days.min() == days.max()).all())

    def _counts_rows(self, n: int) -> bool:
        name = fold(self.table.names[n])
        if self._is_unnamed(n) or name in ("rownames", "rowid"):
            return self._is_whole(n) and not np.isnan(self.leading(n)).all()
        if FRAME.fullmatch(name):
            if not self._rises(n) or name not in _COUNTER_OR_MEASUREMENT:
                return self._rises(n)
            switches = not self._ticks(n) and len(read_labels(self.table.columns[n])[1]) < LEAST_FRAMES
            return not switches and (self._is_whole(n) or self._is_even(n))
        first = n == 0 and self.table.named and name != "column 0" and len(self.free) > 1
        first &= self.table.names[n] not in ("x", "y", "z")  # R names its row numbers X.
        if COUNTER.fullmatch(name) or (first and self.leading(n)[0] in (0, 1)):
            return (
                len(self.rows) > 3 and self._is_whole(n) and (np.diff(self.leading(n)) == 1).mean() >= _MOST
            )
        return False

    def _choose(self, clocks: dict[int, Reason]) -> int | None:
        """The clock that tells the most rows apart. Among equals, the plainest and least rounded."""
        names = self.table.names
        letters = [n for n in clocks if clocks[n] == Reason.NAME and self.naming[n] == Naming.LETTER]
        plain = [n for n in clocks if n not in letters]
        lowercase = [n for n in letters if names[n][0] == "t"]
        # A temperature may be raised in even steps too, but hardly from zero.
        even = [n for n in letters if self._is_even(n) and (n in lowercase or self._starts_at_zero(n))]
        trusted = [n for n in lowercase if n in even]
        distinct = {n: len(pc.unique(as_text(self.table.columns[n].take(self.rows)))) for n in clocks}
        if not any(
            distinct[n] > 1 and (self._ticks(n) or clocks[n] == Reason.DATES or self._rises(n)) for n in plain
        ):
            trusted = trusted or lowercase or even
        if letters and not (plain or trusted):
            raise self._unclear(letters[0], "the time, or a measurement such as a temperature?")

        def merit(n: int) -> tuple[int, ...]:
            sure = clocks[n] != Reason.NAME or self.naming[n] >= Naming.LETTER
            runs = clocks[n] == Reason.DATES or self._rises(n)
            tells = distinct[n] > 0.5 * max(distinct.values())
            steps = np.diff(self.leading(n))
            exact = clocks[n] == Reason.DATES or (len(steps) and np.allclose(steps, steps[0], 1e-3, 0))
            ranks = runs and distinct[n] > 1, tells or (sure and self._ticks(n)), sure, distinct[n]
            return *ranks, clocks[n] != Reason.EVEN_STEPS, bool(exact)

        return max((n for n in clocks if n in plain or n in trusted), key=merit, default=None)

    def _check_first_column(self, counters: list[int]) -> None:
        table, layout = self.table, self.layout
        open_question = (
            table.named and table.trials is None and not (table.rate or table.computed or layout.file_rate)
        )
        if (
            open_question
            and self.free[:1] == [0]
            and 0 not in counters
            and len(self.free) > 1
            and not layout.columns
            and not is_unit(unit_of(table, 0, layout))
            and self._ticks(0)
            and self._is_even(0)
        ):
            raise self._unclear(0, "the time, or a measurement? It rises in even steps.")

    def _unclear(self, column: int, question: str) -> ValueError:
        name = self.table.names[column]
        return ValueError(
            f"{self.table.source}: is {name!r} {question} If it is the time, say --time "
            f"{shlex.quote(name)}. Otherwise name it among --columns, or say --time none."
        )

    def _measures(self, n: int, times: Floats) -> bool:
        """Whether a column is only named like a clock or a counter, and does not keep pace with the time."""
        name, steps, ticks = self.table.names[n], np.diff(self.leading(n)), np.diff(times[self.rows])
        if holds_times(self.table.columns[n]) or not (np.abs(steps) > 0).any():
            return False
        in_pace = _mostly_equal(steps[ticks != 0] / ticks[ticks != 0]) or _mostly_equal(steps)
        if self.naming[n] == Naming.LETTER:
            return name[0] == "T" or not in_pace
        if self.naming[n] == Naming.BY_UNIT:
            return not in_pace
        if self.naming[n] == Naming.IN_PART:
            return not (in_pace or _keeps_up(steps[ticks > 0], ticks[ticks > 0]))
        if self.naming[n] == Naming.PLAIN:
            return not self._rises(n)
        return fold(name) in _COUNTER_OR_MEASUREMENT and ((steps != 0) == (ticks != 0)).mean() < _MOST

    def _date_and_time(self, clocks: dict[int, Reason], chosen: int) -> list[int]:
        """A date and a time of day in two columns are one clock."""
        table = self.table
        dated = [n for n in clocks if holds_times(table.columns[n])]
        hours = [n for n in dated if re.match(_TIME_OF_DAY, first_filled(table.columns[n]))]
        days = [n for n in dated if n not in hours and self._holds_days(n)]
        if not (hours and days) or chosen not in (days[0], hours[0]):
            return [chosen]
        stated = self.layout.clock or stated_clock(
            f"{table.names[hours[0]]} {unit_of(table, hours[0], self.layout)}"
        )
        return [chosen] if stated == "mm:ss" else [days[0], hours[0]]

    def _holds_days(self, column: int) -> bool:
        days = as_text(self.table.columns[column].take(self.rows))
        return (
            not matches(days, _PAST_MIDNIGHT).any()
            and len(pc.unique(as_text(self.table.columns[column]))) > 1
        )

    def _calendar(self, clocks: dict[int, Reason], chosen: int | None) -> dict[int, float]:
        """Columns such as year, month and day, or seconds and nanoseconds, with the seconds in each."""
        parts: dict[float, int] = {}
        for n in self.free:
            name = words(self.table.names[n])
            if name == ["mm"]:
                parts.setdefault(60.0 if HOUR in parts else MONTH, n)
            elif len(name) == 1 and name[0] in DATE_PARTS:
                parts.setdefault(DATE_PARTS[name[0]], n)
            elif (
                name
                and name[-1] in SECONDS
                and len(name[-1]) > 1
                and (len(name) == 1 or has_time_word(" ".join(name)))
            ):
                parts.setdefault(SECONDS[name[-1]], n)
        units = sorted(parts, reverse=True)
        for larger, smaller in pairwise(units):
            within = np.nanmax(self.leading(parts[smaller]), initial=0) <= 1.02 * larger / smaller
            if not (
                within
                and self._is_whole(parts[larger])
                and larger / smaller in (12, MONTH / DAY, YEAR / DAY, 24, 60) + (1 / smaller,) * (larger == 1)
            ):
                return {}
        if len(units) < 2 or chosen not in (None, *parts.values()):
            return {}
        total = sum(self.leading(n) * unit for unit, n in parts.items())
        others = [
            n for n in clocks if n not in parts.values() and (self._ticks(n) or clocks[n] == Reason.DATES)
        ]
        runs = (np.diff(total) > 0).mean() >= _MOST if len(self.rows) > 1 else False
        return {n: unit for unit, n in parts.items()} if runs and (chosen is not None or not others) else {}

    def _add_up(self, parts: dict[int, float]) -> Floats:
        numbers = {
            unit: np.asarray(read_numbers(self.table, n, self.layout), np.float64)
            for n, unit in parts.items()
        }
        if YEAR in numbers and min(numbers) < MONTH:  # Years and months differ in length.
            months = 12 * (numbers.pop(YEAR) - 1970) + numbers.pop(MONTH, 1) - 1
            days = pd.Series(np.nan_to_num(months).astype("M8[M]").astype("M8[D]").astype(np.float64))
            numbers[DAY] = numbers.get(DAY, 0) + days.mask(np.isnan(months)).to_numpy()
        return np.sum([(values - np.nanmin(values)) * unit for unit, values in numbers.items()], 0)


def _keeps_up(steps: Floats, ticks: Floats) -> bool:
    """Another clock may jitter, and may start again, but it neither races ahead nor falls behind."""
    own, other = (np.cumsum(each[steps >= 0]) for each in (steps, ticks))
    return len(own) == 0 or bool(np.ptp(own - other * own[-1] / other[-1]) <= 0.15 * own[-1])


def _mostly_equal(steps: Floats) -> bool:
    """Gaps and the starts of trials are allowed for, and so is the rounding of the last digit."""
    steps = steps[np.isfinite(steps) & (steps != 0)]
    if len(steps) == 0:
        return False
    usual, sizes = np.median(steps), np.unique(steps.round(9))
    rounded = len(steps) > 8 and len(sizes) == 2 and np.ptp(sizes) < 0.55 * abs(usual)
    return bool(rounded or np.isclose(steps, usual, 0.05, 0).mean() >= _MOST)

"""Reads a column of times as seconds."""

import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from crl.io.cells import MISSING, Cells, Text, as_text, first_filled, is_text, matches
from crl.io.names import fold
from crl.io.numbers import read_numbers, unit_in
from crl.io.plan import Layout
from crl.io.table import Table
from crl.io.vocabulary import DAY, HOUR, MONTH, SECONDS, seconds_in, unit_in_name
from crl.validation import Floats

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"(\d{1,4}[-/]\d\d?[-/]\d{1,4}|\d\d?\.\d\d?\.(\d\d|\d{4})|\d{4}\.\d\d\.\d\d)"
CLOCK = r"^-?(\d+ days?,? \+?|\d+\.)?\d+:\d\d(:\d\d)?([.,:]\d+)?$"
TIME = (
    rf"^(({_DAY}|\d{{1,4}}[-/. ]+{_MONTH}[-/. ]\d{{2,4}}|([A-Za-z]+,? )?{_MONTH} +\d\d?,? \d\d+)([^\d]|$)"
    rf"|(19|20)\d\d-[01]\d$|{_MONTH}[- ]\d{{4}}$|-?\d+:\d\d|\d+ days?|\d+\.\d\d:\d\d:"
    r"|(19|20)\d{6}[T_]\d{6})"
)
# A date and a time as cameras and the names of files spell them, such as 2024-03-05_10-00-40.
_STAMP = r"^(\d{4})[-:]?(\d\d)[-:]?(\d\d)[T_ ](\d\d)[-:]?(\d\d)[-:]?(\d\d)"
DURATION = r"(\d+ ?(d|h|min|s) ?)+"  # As plate readers write it: 1 h 20 min.
_BLOCK = 20_000  # Rows that become Python's strings at one time.
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_DAY_NUMBERS = ((25_000, 75_000), (715_000, 770_000), (2_440_000, 2_490_000))  # Excel, MATLAB, Julian
_USUAL_STEPS = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600])
_SLOW_STEPS = np.array([900, 1200, 1800, 3600, 7200, 10800])


def holds_times(cells: Cells) -> bool:
    if not is_text(cells):
        return cells.dtype.kind in "mM"
    return re.match(TIME, first_filled(cells)) is not None


def unit_of(table: Table, column: int, layout: Layout) -> str:
    """From an option, the row of units, the name or the cells."""
    name, cells = table.names[column], table.columns[column]
    given = next((unit for other, unit in layout.units if table.find(other) == column), "")
    stated = given or table.units.get(name) or unit_in_name(name)
    return stated or (unit_in(first_filled(cells)) if is_text(cells) and not holds_times(cells) else "")


def series_in(names: Sequence[str]) -> tuple[np.ndarray, str] | None:
    """The times and their unit, if the names are like 0, 10, 20, or 0 h, 1 h, 2 h, or day_1, day_2, day_5."""
    if all(re.match(TIME, name) for name in names):
        return np.array(names, object), ""
    if all(re.fullmatch(DURATION, name) for name in names):
        pairs = [re.findall(r"(\d+) ?(d|h|min|s)", name) for name in names]
        seconds = np.array([sum(int(count) * SECONDS[unit] for count, unit in each) for each in pairs])
        if max(map(len, pairs)) > 1:
            return (seconds, "s") if (np.diff(seconds) > 0).all() else None
    parts = [re.fullmatch(r"(\D*?)(-?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)(\D*)", name) for name in names]
    found = [part for part in parts if part]
    affixes = {f"{part[1]} {part[3]}".strip(" _=") for part in found}
    numbers = [part[2].replace(",", ".") for part in found]
    if len(found) < len(names) or len(affixes) != 1 or any(a >= b for a, b in pairwise(map(float, numbers))):
        return None
    return np.array(numbers, np.float64), affixes.pop()


def read_times(table: Table, column: int, layout: Layout) -> Floats:
    """Numbers keep their zero. Dates and clock times count from the earliest."""
    cells, name = table.columns[column], table.names[column]
    if not holds_times(cells):
        if (values := read_numbers(table, column, layout)) is None or np.isnan(values).all():
            raise table.error(0, f"{name!r} holds neither numbers nor times. Name the right one with --time.")
        return _from_numbers(table, column, values, layout)
    if not is_text(cells):
        return _since_the_first(pd.Series(cells)) if cells.dtype.kind == "M" else _seconds(pd.Series(cells))
    return _from_text(table, f"{name} {unit_of(table, column, layout)}", cells, layout)


def read_date_and_time(table: Table, date: int, time: int, layout: Layout) -> Floats:
    """A date that is given once holds for the rows below it."""
    days = pc.replace_substring_regex(as_text(table.columns[date]), r"[ T]00:00(:00)?$", "")
    days = pc.fill_null(pc.fill_null_forward(pc.if_else(matches(days, MISSING), None, days)), "")
    hours = as_text(table.columns[time])
    joined = pc.binary_join_element_wise(days, pc.replace_substring_regex(hours, "^0 days ", ""), " ")
    return _from_text(table, "", pc.if_else(matches(hours, MISSING), "", joined), layout)


def _from_numbers(table: Table, column: int, values: Floats, layout: Layout) -> Floats:
    name = table.names[column]
    if given := [
        unit for other, unit in layout.units if table.find(other) == column and not seconds_in(unit)
    ]:
        raise ValueError(f"{given[0]!r} is no unit of time. Give {name!r} one such as ms, s, min, h or days.")
    if unit := seconds_in(unit_of(table, column, layout)) or seconds_in(name.replace("of day", "")):
        return values * unit
    low, high = np.nanmin(values), np.nanmax(values)
    if (dates := _compact_dates(values, low)) is not None:
        return dates
    steps = np.abs(np.diff(values))
    step = float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0
    if any(first < low <= high < last for first, last in _DAY_NUMBERS):
        # As seconds since midnight, these numbers would rise thousands of times as often.
        if "dat" in fold(name) or 0 < step < 9e-4 or _is_among(step * DAY, _USUAL_STEPS):
            return values * DAY
        unclear = _is_among(step * DAY, _SLOW_STEPS)
    else:
        unclear = bool(high < 2) and _is_among(step * DAY, np.array([1, 2, 5, 10, 60]))
    if unclear:
        flags = (shlex.quote(f"{name}={unit}") for unit in ("days", "s"))
        raise table.error(
            0, "does {!r} count days or seconds? Say --unit {} or --unit {}.".format(name, *flags)
        )
    if (seconds := _compact_clock(values)) is not None:
        return seconds
    return values * 1e-3 ** sum(max(high, -low) > limit for limit in (1e11, 1e14, 1e17))  # Unix times.


def _is_among(step: float, usual: np.ndarray) -> bool:
    return bool(np.isclose(step, usual, 2e-3, 0).any())


def _compact_dates(values: Floats, low: float) -> Floats | None:
    """Such as 20240305 and 20240305100040."""
    digits = str(int(low))
    if len(digits) not in _COMPACT or not "1900" <= digits[:4] <= "2099":
        return None
    known = ~np.isnan(values)
    whole, places = np.unique(np.floor(values[known]).astype(np.int64), return_inverse=True)
    dates = pd.Series(pd.to_datetime(whole.astype(str), format=_COMPACT[len(digits)], errors="coerce"))
    fractions = values[known] % 1
    if dates.isna().any() or (len(digits) < 14 and fractions.any()):
        return None
    values[known] = _since_the_first(dates)[places] + fractions
    return values


def _compact_clock(values: Floats) -> Floats | None:
    """HHMMSS, as satellite receivers write it, gives itself away by going from 59 to 100 in an even step."""
    if np.nanmin(values) < 1000 or not ((values % 100 < 60) & (values % 1e4 < 6000) & (values < 24e4)).all():
        return None
    seconds = values // 1e4 * HOUR + values % 1e4 // 100 * 60 + values % 100
    steps, carries = np.diff(seconds), np.diff(values // 100) > 0
    even = carries.any() and not carries.all() and np.allclose(steps[carries], np.median(steps), 0.05)
    return seconds if even else None


def _from_text(table: Table, name: str, text: Text, layout: Layout) -> Floats:
    text = pc.replace_substring_regex(text, r"(:\d\d),(\d)|(\d:\d\d:\d\d):(\d{3})$", r"\1\3.\2\4")
    filled, first = ~matches(text, MISSING), first_filled(text)
    if re.match(_STAMP, first):
        text = pc.replace_substring_regex(text, _STAMP, r"\1-\2-\3 \4:\5:\6")
        readings = _dates(text, filled, None)
    elif re.match(CLOCK, first):
        readings = [_clock(text, _counts_minutes(table, name, text, layout.clock))]
    elif re.fullmatch(r"(?i)[\d:.]+ ?[ap]m", first):
        readings = [_on_from_midnight(seconds) for seconds in _dates(text, filled, None)]
    else:
        readings = _dates(text, filled, layout.dates)
    readings.sort(key=lambda seconds: np.isnan(seconds).sum())
    if (bad := np.isnan(readings[0]) & filled).any():
        row = int(bad.argmax())
        raise table.error(row, f"{text[row].as_py()[:40]!r} is not a time like the others. Correct it.")
    if len(readings) > 1 and np.array_equal(*np.isnan(readings)):
        _check_order_of_day_and_month(table, text, readings)
    return readings[0]


def _check_order_of_day_and_month(table: Table, text: Text, readings: list[Floats]) -> None:
    """Puts first the reading whose steps are by far the more even."""
    if not (differs := np.abs(readings[0] - readings[1]) > 1e-6).any():
        return
    readings.sort(key=lambda seconds: np.nanmax(np.abs(np.diff(seconds))))
    jumps = [np.nanmax(np.abs(np.diff(s))) / max(np.nanmedian(np.abs(np.diff(s))), 1e-9) for s in readings]
    if jumps[1] < 10 * jumps[0]:
        row = int(differs.argmax())
        raise table.error(
            row,
            f"is the day or the month first in {text[row].as_py()!r}? Say so with --dates day-first or "
            "--dates month-first.",
        )


def stated_clock(name: str) -> str | None:
    stated = re.search(r"\b(?:(m+|min):(?:s+|sec)|h+:(?:m+|min))\b", fold(name))
    return stated and ("mm:ss" if stated[1] else "hh:mm")


def _counts_minutes(table: Table, name: str, text: Text, clock: str | None) -> bool:
    """Whether a time with one colon is minutes and seconds, and not hours and minutes."""
    colons = np.asarray(pc.count_substring(text, ":"))
    if not (short := colons == 1).any():
        return False
    if clock := clock or stated_clock(name):
        return clock == "mm:ss"
    # Only seconds have fractions, and only a stopwatch goes from 59:59 to 1:00:00.
    passes_the_hour = ((matches(text, "^59:") & short)[:-1] & (colons[1:] == 2)).any()
    if (matches(text, r"\.") & short).any() or passes_the_hour:
        return True
    row = int(short.argmax())
    raise table.error(
        row,
        f"is {text[row].as_py()[:40]!r} minutes and seconds, or hours and minutes? Say so with --clock mm:ss "
        "or --clock hh:mm.",
    )


def _clock(text: Text, counts_minutes: bool) -> Floats:
    parts = pc.extract_regex(
        text,
        r"^-?(?:(?P<d>\d+)(?: days?,? \+?|\.))?(?P<h>\d+):(?P<m>\d\d(?:\.\d+)?)(?::(?P<s>\d\d(?:\.\d+)?))?$",
    )
    days, first, second, third = (
        np.array(pc.cast(pc.binary_join_element_wise("0", pc.struct_field(parts, n), ""), "float64"))
        for n in "dhms"
    )
    with_hours = matches(text, ":.*:")
    seconds = np.where(
        with_hours | (not counts_minutes), HOUR * first + 60 * second + third, 60 * first + second
    )
    np.negative(seconds, out=seconds, where=matches(text, r"^-\d+:"))
    seconds += DAY * np.where(matches(text, "^-"), -days, days)  # pandas writes -1 days +23:59:55.
    return _on_from_midnight(seconds, HOUR if counts_minutes and not with_hours.any() else DAY)


def _on_from_midnight(seconds: Floats, period: float = DAY) -> Floats:
    """A clock starts again at midnight, and one without hours at the full hour."""
    known = seconds[~np.isnan(seconds)]
    steps = np.diff(known, prepend=known[:1])
    if period == HOUR:
        # A trial of nearly an hour ends like this too, so the step across must be an ordinary one.
        wraps = (steps < 0) & (np.abs(steps + HOUR) <= 2 * np.median(np.abs(steps)))
    else:
        wraps = (steps < -0.9 * DAY) & (known.max(initial=0) < DAY)
    known += period * np.cumsum(wraps)
    seconds[~np.isnan(seconds)] = known
    return seconds - np.min(known, initial=np.inf)


def _dates(text: Text, filled: np.ndarray, order: str | None) -> list[Floats]:
    """One reading, or two where either the day or the month may come first."""
    first = first_filled(text)
    if not re.match(r"\d\d?[-/.]\d", first):
        orders = [False]
    else:
        orders = [order == "day-first"] if order else [True] if re.match(r"\d+\.", first) else [False, True]

    def parse(spelling: str | None, day_first: bool) -> Floats:
        return _in_blocks(
            text,
            lambda part: pd.to_datetime(part, format=spelling, dayfirst=day_first, utc=True, errors="coerce"),
        )

    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(first, day_first) or "mixed" for day_first in orders]
        readings = list(map(parse, ["ISO8601"] if re.match(r"\d{4}-", first) else guesses, orders))
        if all(np.isnan(seconds[filled]).any() for seconds in readings):
            readings = [parse("mixed", day_first) for day_first in orders]
    return readings


def _in_blocks(text: Text, parse: Callable[[pd.Series], pd.Series]) -> Floats:
    blocks = (text[start : start + _BLOCK].to_pylist() for start in range(0, len(text), _BLOCK))
    dates = np.concatenate([parse(pd.Series(block, dtype=object)).dt.tz_localize(None) for block in blocks])
    return _since_the_first(pd.Series(dates))


def _since_the_first(dates: pd.Series) -> Floats:
    """Months and years differ in length, but a value for each of them comes in even steps."""
    seconds = _seconds(dates - dates.min())
    if (seconds % DAY > 0).any() or not (seconds > 0).any():
        return seconds
    if dates.dt.day.nunique() > 1 and not dates.dropna().dt.is_month_end.all():
        return seconds
    months = (12 * dates.dt.year + dates.dt.month).to_numpy(np.float64)
    return (months - np.nanmin(months)) * MONTH


def _seconds(times: pd.Series) -> Floats:
    return times.dt.total_seconds().to_numpy(np.float64, copy=True)

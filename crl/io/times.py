"""Reads a column of times as seconds."""

import datetime
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from crl.io.names import fold
from crl.io.numbers import is_missing, read_numbers
from crl.io.table import Table
from crl.validation import Floats

_UNITS = {
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "μs", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "minutes"), 60.0),
    **dict.fromkeys(("h", "hours"), 3600.0),
    **dict.fromkeys(("d", "days"), 86400.0),
}
_WORDS = {"time", "timestamp", "datetime", "date", "stamp", "elapsed", "unix", "epoch", "utc"}
_CLOCK = re.compile(r"\d+:\d\d(:\d\d)?([.,]\d+)?")
_DATE = re.compile(
    r"\d{1,4}[-/. ](\d\d?|[^\W\d]{3,9}\.?)[-/. ]\d{2,4}(?!\d)|\d+:\d\d|[^\W\d]{3,9} \d\d?, \d{4}"
)
_HOUR, _DAY = 3600.0, 86400.0


def is_time(cell: Any) -> bool:
    if isinstance(cell, str):
        return _DATE.match(cell) is not None
    return isinstance(
        cell, datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64
    )


def is_named_like_time(name: str) -> bool:
    words = re.findall(r"\w+", fold(name))
    if words and words[0] == "t":
        return all(word in _UNITS for word in words[1:])
    known = all(word in _WORDS or word in _UNITS for word in words)
    return known and any(word in _WORDS or word == "seconds" for word in words)


def read_times(table: Table, column: int, decimal: str | None, clock: str | None) -> Floats:
    """Numbers keep their zero. Dates and clock times count from the earliest."""
    cells, name = table.columns[column], table.names[column]
    first = next((cell for cell in cells if not is_missing(cell)), None)
    if not is_time(first):
        if (values := read_numbers(table, column, decimal)) is None or first is None:
            raise table.error(0, f"{name!r} holds neither numbers nor times. Name the right one with --time.")
        return values * _unit(fold(name), values)
    texts = pd.Series([None if is_missing(cell) else str(cell) for cell in cells], dtype=object)
    texts = texts.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    if cells.dtype.kind == "m":
        readings = [_seconds(pd.Series(cells))]
    elif _CLOCK.fullmatch(str(first)):
        readings = [_clock(texts, _counts_minutes(table, name, texts, clock))]
    else:
        readings = _dates(texts)
    readings.sort(key=lambda seconds: np.isnan(seconds).sum())
    if (bad := np.isnan(readings[0]) & texts.notna().to_numpy()).any():
        row = int(bad.argmax())
        raise table.error(row, f"{texts[row][:40]!r} is not a time like the others. Correct it.")
    if len(readings) > 1 and np.array_equal(*np.isnan(readings)):
        _check_order_of_day_and_month(table, texts, readings)
    return readings[0]


def _unit(name: str, values: Floats) -> float:
    if units := [_UNITS[word] for word in re.findall(r"\w+", name) if word in _UNITS]:
        return units[-1]
    # A spreadsheet's dates are days since 1900. As seconds since midnight, the steps would be far longer.
    days = 25_000 < np.nanmin(values) <= np.nanmax(values) < 75_000
    if days and ("date" in name or ("stamp" in name and np.nanmedian(np.abs(np.diff(values))) < 9e-4)):
        return _DAY
    return 1e-3 ** sum(np.nanmax(np.abs(values)) > limit for limit in (1e11, 1e14, 1e17))  # Unix times.


def _check_order_of_day_and_month(table: Table, texts: pd.Series, readings: list[Floats]) -> None:
    """Puts first the reading whose steps are by far the more even."""
    if not (differs := np.abs(readings[0] - readings[1]) > 1e-6).any():
        return
    readings.sort(key=lambda seconds: np.nanmax(np.abs(np.diff(seconds))))
    jumps = [np.nanmax(np.abs(np.diff(s))) / max(np.nanmedian(np.abs(np.diff(s))), 1e-9) for s in readings]
    if jumps[1] < 10 * jumps[0]:
        row = int(differs.argmax())
        raise table.error(row, f"is the day or the month first in {texts[row]!r}? Write dates as 2024-12-31.")


def _counts_minutes(table: Table, name: str, texts: pd.Series, clock: str | None) -> bool:
    """Whether a time with one colon is minutes and seconds, and not hours and minutes."""
    colons = texts.str.count(":")
    if not (colons == 1).any():
        return False
    if clock is not None:
        return clock == "mm:ss"
    if stated := re.search(r"\b(?:(m+|min):(?:s+|sec)|h+:(?:m+|min))\b", fold(name)):
        return stated[1] is not None
    # Only seconds have fractions, and only a stopwatch goes from 59:59 to 1:00:00.
    passes_the_hour = (texts.str.startswith("59:") & (colons == 1) & (colons.shift(-1) == 2)).any()
    if texts[colons == 1].str.contains(".", regex=False).any() or passes_the_hour:
        return True
    row = int((colons == 1).argmax())
    raise table.error(
        row,
        f"is {texts[row][:40]!r} minutes and seconds, or hours and minutes? Say so with --clock mm:ss or "
        "--clock hh:mm.",
    )


def _clock(texts: pd.Series, counts_minutes: bool) -> Floats:
    """A clock starts again at midnight, and one without hours at the full hour."""
    short = texts.str.count(":") == 1
    whole = "0:" + texts if counts_minutes else texts + ":00"
    seconds = _seconds(pd.to_timedelta(texts.mask(short, whole), errors="coerce"))
    known = seconds[~np.isnan(seconds)]
    steps = np.diff(known, prepend=known[:1])
    if counts_minutes and not (texts.str.count(":") == 2).any():
        # A trial of nearly an hour ends like this too, so the step across must be an ordinary one.
        period, wraps = _HOUR, (steps < 0) & (np.abs(steps + _HOUR) <= 2 * np.median(np.abs(steps)))
    else:
        period, wraps = _DAY, steps < -0.9 * _DAY
    known += period * np.cumsum(wraps)
    seconds[~np.isnan(seconds)] = known
    return seconds - np.min(known, initial=np.inf)


def _dates(texts: pd.Series) -> list[Floats]:
    seconds = _seconds(pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce"))
    if np.isfinite(seconds).sum() == texts.count():
        return [seconds]
    with warnings.catch_warnings(action="ignore"):
        return [
            _seconds(pd.to_datetime(texts, format="mixed", dayfirst=first, utc=True, errors="coerce"))
            for first in (False, True)
        ]


def _seconds(times: pd.Series) -> Floats:
    if times.dtype.kind == "M":
        times = times - times.min()
    return times.dt.total_seconds().to_numpy(np.float64, copy=True)

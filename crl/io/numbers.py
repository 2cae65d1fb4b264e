"""Reads cells as numbers, in the spellings of any country."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from crl.io.table import Table
from crl.validation import Floats

MISSING = {
    "",
    "-",
    "--",
    "–",
    "—",
    "?",
    ".",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
}
_LARGEST = 1e100
_SPELLINGS = str.maketrans("−–", "--", " \u00a0\u202f\u2009'’")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def is_missing(cell: Any) -> bool:
    return cell is None or str(cell).strip().casefold() in MISSING


def is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return _NUMBER.fullmatch(cell.translate(_SPELLINGS)) is not None
    return isinstance(cell, int | float)


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The mark that the first telling cell shows. 1,234 and 1.234 tell nothing."""
    for cell in cells:
        if isinstance(cell, str) and ("," in cell or "." in cell) and is_number(cell):
            text = cell.translate(_SPELLINGS)
            last = max(".,", key=text.rfind)
            other = "," if last == "." else "."
            if text.count(last) == 1 and not _GROUPED[other].fullmatch(text):
                return last
            if text.count(last) > 1 and _GROUPED[other].fullmatch(text):
                return other
    return None


def read_numbers(table: Table, column: int, decimal: str | None) -> Floats | None:
    """NaN marks a missing value. Returns None for a column of text."""
    cells = table.columns[column]
    if cells.dtype.kind not in "biufOUS":
        return None
    values = cells.astype(np.float64) if cells.dtype.kind in "biuf" else _parse(table, column, decimal)
    if values is not None and (huge := np.abs(values) > _LARGEST).any():
        if np.isfinite(values[huge]).any():
            row = int(np.argmax(huge & np.isfinite(values)))
            raise table.error(row, f"{values[row]:g} in {table.names[column]!r} is too large. Rescale it.")
        values[huge] = np.nan
    return values


def _parse(table: Table, column: int, decimal: str | None) -> Floats | None:
    cells, name = table.columns[column].tolist(), table.names[column]
    mark = decimal or decimal_mark(cells) or table.decimal
    if mark != "," and not any(isinstance(cell, str) and "_" in cell for cell in cells):
        try:
            return np.array(cells, np.float64)
        except (TypeError, ValueError):
            pass
    values, bad = np.full(len(cells), np.nan), []
    for row, cell in enumerate(cells):
        if not isinstance(cell, str) and is_number(cell):
            values[row] = cell
        elif is_number(cell):
            if mark is None and "," in cell:
                raise table.error(
                    row, f"is the comma in {cell!r} a decimal mark? Say so with --decimal , or --decimal ."
                )
            try:
                values[row] = _to_float(cell.translate(_SPELLINGS), mark or ".")
            except ValueError:
                bad.append(row)
        elif not is_missing(cell) and str(cell).lstrip("+-").casefold() not in ("inf", "infinity"):
            bad.append(row)
    # Numbers with a unit or a stray mark are still meant as numbers, and must not vanish as text.
    meant = bad and re.fullmatch(r"\W?[-+]?\d+([.,]\d+)? ?[^\d\s_]{0,5}", str(cells[bad[0]]))
    if bad and (meant or np.isfinite(values).sum() >= len(bad)):
        raise table.error(
            bad[0],
            f"{str(cells[bad[0]])[:40]!r} in {name!r} is not a number like the others. Correct it, empty the "
            "cell, or choose other columns with --columns.",
        )
    return None if bad else values


def _to_float(text: str, mark: str) -> float:
    other = "," if mark == "." else "."
    if other in text and not _GROUPED[mark].fullmatch(text):
        raise ValueError(text)
    return float(text.replace(other, "").replace(mark, "."))

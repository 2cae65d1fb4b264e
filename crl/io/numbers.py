"""Reads cells as numbers, in the spellings of any country."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crl.io.cells import MISSING, Text, is_text, matches
from crl.io.plan import Layout
from crl.io.table import SURVEYED_ROWS, Table
from crl.validation import Floats

_LARGEST, _OVERLOAD = 1e100, 1e300
_SPACE, _EXPONENT = "[ \u00a0\u202f\u2009'’]", r"(?:[eE][-+]?\d+|[dD][-+]\d+)?"
_DIGITS = rf"(?:\d{{1,3}}(?:{_SPACE}\d{{3}})+(?:[.,]\d*)?|\d[\d.,]*|[.,]\d+){_EXPONENT}"
_LETTERS = r"[^\d\s.,:;_/()+|=\-][^\d\s,;:|]{0,6}"
_UNIT = rf"(?:(?:{_LETTERS})?[ms^][23]|{_LETTERS})?"
NUMBER = (
    rf"^(?P<sign>[-+−–(]?)(?P<currency>[$€£¥]?) ?(?P<inner>[-+−–]?)(?P<digits>{_DIGITS})(?P<end>[-)]?)"
    rf"{_SPACE}?(?P<unit>{_UNIT})$"
)
# A number with each decimal mark. 1,234 and 1.234 are both.
_WITH = {
    ".": rf"^[-+]?(\d*|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?{_EXPONENT}$",
    ",": rf"^[-+]?(\d*|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?{_EXPONENT}$",
}
_UNCLEAR = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


def unit_in(cell: str) -> str:
    """What is written beside the number, as in 12 mm or $5."""
    return (found["currency"] or found["unit"]) if (found := re.match(NUMBER, cell)) else ""


def read_numbers(table: Table, column: int, layout: Layout) -> Floats | None:
    """NaN marks a missing value. Returns None for a column of text."""
    cells = table.columns[column]
    if is_text(cells):
        values = _parse(table, column, layout)
    else:
        values = cells.astype(np.float64) if cells.dtype.kind in "biuf" else None
    if values is not None and (huge := np.abs(values) > _LARGEST).any():
        if (wrong := huge & (np.abs(values) < _OVERLOAD)).any():
            row = int(wrong.argmax())
            raise table.error(row, f"{values[row]:g} in {table.names[column]!r} is too large. Rescale it.")
        values[huge] = np.nan
    return values


def _parse(table: Table, column: int, layout: Layout) -> Floats | None:
    text = table.columns[column]
    if (values := _parse_plain(table, column, text, layout)) is not None:
        return values
    absent = matches(text, MISSING)
    if layout.missing_words:
        absent = absent | np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(layout.missing_words)))
    if (values := _parse_plain(table, column, pc.if_else(absent, "nan", text), layout)) is not None:
        return values
    parts = pc.extract_regex(text, NUMBER)
    digits = _digits(parts)
    point, comma = (matches(digits, _WITH[mark]) for mark in ".,")
    good = (point | comma) & matches(digits, r"\d") & ~absent
    units = pc.binary_join_element_wise(*(_part(parts, name) for name in ("currency", "unit")), "")
    with_unit = good & matches(units, ".")
    if len(pc.unique(pc.filter(units, good))) > 1:
        good &= ~with_unit
    if (bad := ~good & ~absent).any():
        # Numbers with a stray unit, or among many words, are still meant as numbers and must not vanish.
        numbers = len(pc.unique(pc.filter(digits, good | with_unit)))
        if good.sum() < bad.sum() and numbers <= max(5, len(pc.unique(pc.filter(text, bad & ~with_unit)))):
            return None
        row = int(bad.argmax())
        cell = text[row].as_py()[:40]
        raise table.error(
            row,
            f"{cell!r} in {table.names[column]!r} is not a number like the others. Correct it, name it with "
            "--missing if it stands for no value, or leave the column out with --ignore.",
        )
    by_comma = comma & (~point | (_decimal_mark(table, column, digits, layout) == ","))
    digits = pc.if_else(
        by_comma,
        pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", "."),
        pc.replace_substring(digits, ",", ""),
    )
    values = np.asarray(pc.cast(pc.if_else(good, digits, "nan"), pa.float64())).copy()
    signs = pc.binary_join_element_wise(*(_part(parts, name) for name in ("sign", "inner", "end")), "")
    return np.negative(values, out=values, where=matches(signs, r"[-−–]|\(\)"))


def _parse_plain(table: Table, column: int, text: Text, layout: Layout) -> Floats | None:
    """The quick way, for bare numbers without marks between their thousands."""
    marks = [mark for mark in ".," if pc.any(pc.match_substring(text, mark)).as_py()]
    if len(marks) < 2:
        with suppress(pa.ArrowInvalid):
            values = pc.cast(pc.replace_substring(text, ",", ".") if marks == [","] else text, pa.float64())
            if not marks or _decimal_mark(table, column, text, layout) in (None, *marks):
                return np.asarray(values).copy()
    return None


def _part(parts: Text, name: str) -> Text:
    return pc.fill_null(pc.struct_field(parts, name), "")


def _digits(parts: Text) -> Text:
    digits = pc.replace_substring_regex(_part(parts, "digits"), _SPACE, "")
    return pc.replace_substring_regex(digits, "[dD]", "e")


def _decimal_mark(table: Table, column: int, digits: Text, layout: Layout) -> str | None:
    """An option decides, then the column's other cells, and then the table's. None if no cell needs one."""
    if layout.decimal:
        return layout.decimal
    if len(shown := _marks_in(digits[:1000])) == 1:
        return shown.pop()
    if not (unclear := matches(digits, _UNCLEAR)).any():
        return None
    shown = _marks_in(digits)
    for other in filter(is_text, table.columns):
        shown = shown or _marks_in(_digits(pc.extract_regex(other[:SURVEYED_ROWS], NUMBER)))
    if len(shown) == 1:
        return shown.pop()
    row = int(unclear.argmax())
    cell = table.columns[column][row].as_py()
    mark, separator = "," if "," in cell else ".", table.shape.separator
    # Semicolons are the separator of countries with decimal commas.
    if separator == ";" or mark == ",":
        usual = separator == ";" and mark == ","
    else:
        usual = separator == "," or not _has_larger_whole_numbers(digits, unclear)
    if usual and not shown:
        return mark
    raise table.error(
        row,
        f"is the {'comma' if mark == ',' else 'point'} in {cell!r} a decimal mark? Say so with "
        "--decimal , or --decimal .",
    )


def _has_larger_whole_numbers(digits: Text, unclear: np.ndarray) -> bool:
    """998 beside 1.002 suggests that the point parts the thousands, whereas 1 beside 1.002 does not."""
    whole, pointed = (
        np.abs(pc.cast(pc.filter(digits, rows), pa.float64()))
        for rows in (matches(digits, r"^-?\d+$"), unclear & ~matches(digits, ","))
    )
    return bool(whole.max(initial=0) > 10 * pointed.max())


def _marks_in(digits: Text) -> set[str]:
    point, comma = (matches(digits, _WITH[mark]) for mark in ".,")
    return {mark for mark, shows in ((".", point & ~comma), (",", comma & ~point)) if shows.any()}

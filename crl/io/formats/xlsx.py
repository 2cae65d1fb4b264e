"""Excel workbooks. Each visible sheet is a table."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crl.io.formats.base import Format, Found, Head, NoTable
from crl.io.formats.grid import SAMPLED_ROWS, Row, from_sheet, is_data, tidy_rows
from crl.io.notes import Kind, Notes
from crl.io.table import check_size

_WIDEST_GAP = 64  # More empty columns than these count as one, so that a far cell costs no memory.


def read_workbook(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    import openpyxl

    sheets, unused = {}, []
    # By name, openpyxl would go by the extension. It warns of styles and extensions that it would not save.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        for sheet in book.worksheets:
            rows = _rows(f"{path}, sheet {sheet.title!r}", sheet)
            if sheet.sheet_state == "visible" and any(map(is_data, rows[:SAMPLED_ROWS])):
                sheets[sheet.title] = rows
            elif rows:
                unused.append(sheet.title)
    for title in [*unused, *(chart.title for chart in book.chartsheets)]:
        notes.add(Kind.UNUSED_SHEETS, path.name, sheet=title)
    if not sheets:
        raise NoTable(f"{path} has no sheet with a table of numbers.")
    for title, rows in sheets.items():
        yield from_sheet(path, title, len(sheets) > 1, rows, notes)


def _rows(source: str, sheet: Any) -> list[Row]:
    """Of a hidden sheet, only the first row that is filled.

    openpyxl's public iterators make up every empty row and cell, and know no merged cells when they stream.
    A sheet's declared size counts cells that are only formatted, so the filled ones are counted as they come.
    """
    from openpyxl.worksheet._reader import WorkSheetParser

    book, filled, columns = sheet.parent, dict[int, dict[int, Any]](), set[int]()
    formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as content:
        parser = WorkSheetParser(content, sheet._shared_strings, data_only=True, epoch=book.epoch, **formats)
        for line, cells in parser.parse():
            parser.row_dimensions.clear()
            if row := {cell["column"]: cell["value"] for cell in cells if cell["value"] not in (None, "")}:
                if sheet.sheet_state != "visible":
                    return [(line, list(row.values()))]
                filled[line] = row
                columns.update(row)
                check_size(source, len(filled), len(columns))
    _spread(filled, sorted(columns), parser.merged_cells.mergeCell if parser.merged_cells else [])
    places = _places(sorted(columns))
    check_size(source, len(filled), max(places.values(), default=-1) + 1)
    return tidy_rows((line, _dense(filled.pop(line), places)) for line in sorted(filled))


def _spread(filled: dict[int, dict[int, Any]], columns: list[int], ranges: list[Any]) -> None:
    """Gives every cell of a merged range its value. A title or a remark across the table stays one cell."""
    lines = sorted(filled)
    for merged in ranges:
        if (value := filled.get(merged.min_row, {}).get(merged.min_col)) is None:
            continue
        covered = columns[bisect_left(columns, merged.min_col) : bisect_right(columns, merged.max_col)]
        if len(covered) == len(columns) or (
            merged.min_col == columns[0] and len(filled[merged.min_row]) == 1
        ):
            continue
        for line in lines[bisect_left(lines, merged.min_row) : bisect_right(lines, merged.max_row)]:
            filled[line].update(dict.fromkeys(covered, value))


def _places(columns: list[int]) -> dict[int, int]:
    """Where each of the sheet's filled columns stands in a row."""
    places, place, last = {}, -1, 0
    for column in columns:
        place += column - last if column - last <= _WIDEST_GAP + 1 else 2
        places[column], last = place, column
    return places


def _dense(row: dict[int, Any], places: dict[int, int]) -> list[Any]:
    cells = [None] * (places[max(row)] + 1)
    for column, value in row.items():
        cells[places[column]] = value
    return cells


def _is_workbook(head: Head) -> bool:
    return any(name.startswith("xl/") for name in head.members or ())


# Workbooks are often saved under the older format's extension.
XLSX = Format((".xlsx", ".xlsm", ".xls"), _is_workbook, read_workbook)

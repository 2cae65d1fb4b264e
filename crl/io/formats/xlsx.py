"""Excel workbooks. Each visible sheet is a table."""

from collections.abc import Iterator
from pathlib import Path

from crl.io.formats.base import Format, Found, Head, NoTable
from crl.io.formats.grid import SAMPLED_ROWS, from_sheet, is_data, tidy_rows
from crl.io.notes import Kind, Notes


def read_workbook(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    import openpyxl

    with path.open("rb") as file:  # By name, openpyxl would go by the extension.
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            rows = tidy_rows(enumerate(sheet.iter_rows(values_only=True), 1))
            if sheet.sheet_state == "visible" and any(map(is_data, rows[:SAMPLED_ROWS])):
                sheets[sheet.title] = rows
            elif rows:
                notes.add(Kind.UNUSED_SHEETS, path.name, sheet=sheet.title)
    if not sheets:
        raise NoTable(f"{path} has no sheet with a table of numbers.")
    for title, rows in sheets.items():
        yield from_sheet(path, title, len(sheets) > 1, rows, notes)


def _is_workbook(head: Head) -> bool:
    return any(name.startswith("xl/") for name in head.members or ())


# Workbooks are often saved under the older format's extension.
XLSX = Format((".xlsx", ".xlsm", ".xls"), _is_workbook, read_workbook)

"""What reaches the code that finds a sheet's table."""

import openpyxl
import pytest

from crl.io import read
from crl.io.formats import xlsx

BODY = [[n / 10, n % 7, n % 5, n % 3] for n in range(20)]


def workbook(rows, merged=(), **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    for each in merged:
        book.active.merge_cells(each)
    return book


def rows_of(book, folder):
    book.save(folder / "a.xlsx")
    with (folder / "a.xlsx").open("rb") as file:
        return xlsx._rows("a.xlsx", openpyxl.load_workbook(file, read_only=True).active)


def test_merged_cells_all_hold_their_value_except_in_a_title(tmp_path):
    header = [["Monday"], ["time", "ball", None, "cart"], [None, "x", "y", "x"]]
    rows = rows_of(workbook(header + BODY, ["A1:D1", "A2:A3", "B2:C2"]), tmp_path)
    assert rows[:4] == [
        (1, ["Monday"]),
        (2, ["time", "ball", "ball", "cart"]),
        (3, ["time", "x", "y", "x"]),
        (4, BODY[0]),
    ]


def test_far_cells_cost_no_more_than_near_ones(tmp_path):
    rows = rows_of(workbook([[1, None, None, 2]], XFD1048576=3), tmp_path)
    assert rows == [(1, [1, "", "", 2]), (1048576, ["", "", "", "", "", 3])]


def test_a_sheet_is_refused_at_the_row_that_passes_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "_spread", None)
    with pytest.raises(ValueError, match="5,000 columns"):
        rows_of(workbook([range(5000), range(6000)]), tmp_path)


def test_hidden_sheets_are_counted_and_not_read(tmp_path):
    book = workbook([["time", "a", "b", "c"], *BODY])
    hidden = book.create_sheet("raw")
    hidden.append(range(5000))
    hidden.sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    data = read(tmp_path / "a.xlsx")
    assert data.X[0].tolist() == [row[1:] for row in BODY]
    assert "a.xlsx (raw)" in " ".join(data.notes)

"""Finds the table in the rows of a text file or a sheet, below its titles and above its footer."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from crl.io.names import made_up_names
from crl.io.notes import Kind, Notes
from crl.io.numbers import decimal_mark, is_missing, is_number
from crl.io.table import Table, check_size
from crl.io.times import is_time

Row = tuple[int, Sequence[Any]]  # A line's number, and its cells up to the last that is filled.

SAMPLED_ROWS = 400
_SUMMARY = re.compile(r"(grand )?(total|sum|mean|average|summe|gesamt)\b", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|-?|([kcmμµun]?(m|s|g|N|V|A|Hz|Pa)|rad|deg|°C?|%)([/*^].*|[²³2])?")


def tidy_rows(rows: Iterable[Row]) -> list[Row]:
    kept: list[Row] = []
    for line, raw in rows:
        cells = [cell.strip() if isinstance(cell, str) else "" if cell is None else cell for cell in raw]
        while cells and cells[-1] == "":
            cells.pop()
        if cells:
            kept.append((line, cells))
    return kept


def is_data(row: Row) -> bool:
    cells = [cell for cell in row[1] if not is_missing(cell)]
    return 3 * sum(is_number(cell) or is_time(cell) for cell in cells) >= max(len(cells), 1)


def _is_comment(row: Row) -> bool:
    first = row[1][0]
    return isinstance(first, str) and first.startswith(("#", "//", "%")) and not is_missing(first)


def find_table(source: str, part: str, rows: list[Row], notes: Notes, decimal: str | None) -> Table | None:
    if (start := _first_data_row(rows[:SAMPLED_ROWS])) is None:
        return None
    width = max(len(cells) for _, cells in rows[start : start + 20])
    header = _header(rows[:start], len(rows[start][1]))
    if header is None and list(map(str, rows[start][1])) == list(map(str, range(width))) and width > 1:
        start += 1  # The labels that pandas gives to columns without names.
    body = [row for row in rows[start:] if row[1] != (header and header[1]) and not _is_comment(row)]
    while body and (not is_data(body[-1]) or _is_footer(body[-1][1], width)):
        if not all(map(is_missing, (footer := body.pop())[1])):
            notes.add(Kind.FOOTER, source, line=footer[0])
    if not body:
        return None
    names = made_up_names(width) if header is None else _names(source, header)
    for line, cells in body:
        if len(cells) > len(names):
            raise ValueError(
                f"{source}, line {line}: it has {len(cells)} cells, where {len(names)} are expected. Give "
                "every column a name, and use semicolons between numbers that have decimal commas."
            )
    check_size(source, len(body), len(names))
    columns = [
        np.array(column, object) for column in zip_longest(*(cells for _, cells in body), fillvalue="")
    ]
    columns += [np.full(len(body), "", object)] * (len(names) - len(columns))
    mark = decimal_mark(cell for _, cells in islice(body, 10_000) for cell in cells)
    if mark is None and decimal and any("," in cell for _, cells in body[:SAMPLED_ROWS] for cell in cells):
        mark = decimal
    lines = np.array([line for line, _ in body])
    return Table(source, names, columns, part, lines, decimal=mark, named=header is not None)


def _is_footer(cells: Sequence[Any], width: int) -> bool:
    return bool(_SUMMARY.match(str(cells[0]))) or (len(cells) == 1 < width and not is_number(cells[0]))


def _first_data_row(rows: list[Row]) -> int | None:
    """Settings above a table, such as "Rate,100", hold numbers too. They end at a row of names."""
    data = [n for n, row in enumerate(rows) if is_data(row) and not _is_comment(row)]
    if not data:
        return None
    width = Counter(len(rows[n][1]) for n in data[len(data) // 2 :]).most_common(1)[0][0]
    numeric = Counter(not is_number(rows[n][1][0]) for n in data).most_common(1)[0][0] is False
    for n in data:
        cells = rows[n][1]
        labelled = numeric and not (is_number(cells[0]) or is_missing(cells[0]))
        if n > 0 and n - 1 not in data and len(rows[n - 1][1]) >= width and not labelled:
            return n
        if len(cells) >= width and not labelled:
            return n
    return data[0]


def _header(above: list[Row], width: int) -> Row | None:
    """The nearest row that could name the columns, unless it only gives their units."""
    wide = [
        row for row in above[-3:] if len(row[1]) >= width - 1 and sum(c != "" for c in row[1]) > (width > 1)
    ]
    if len(wide) > 1 and all(_UNIT.fullmatch(str(cell)) for cell in wide[-1][1]):
        wide.pop()
    return wide[-1] if wide else None


def _names(source: str, header: Row) -> list[str]:
    line, cells = header
    cells = [" ".join(str(cell).split()) for cell in cells]
    cells[0] = cells[0].lstrip("#%/ ") if len(cells[0]) > 1 else cells[0]
    names = [cell or f"column_{n}" for n, cell in enumerate(cells)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{source}, line {line}: two columns are named {twice[0]!r}. Rename one.")
    return names

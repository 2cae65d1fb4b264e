"""Makes a table of the rows of a text file or a sheet, and counts each row that is no part of it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl.io.cells import is_missing, take
from crl.io.formats.base import Found
from crl.io.formats.headers import Body, Header, HeaderRow, align, read_header
from crl.io.formats.outline import FIGURE, Grid, Outline
from crl.io.names import fold, made_up_names
from crl.io.notes import Kind, Notes
from crl.io.plan import Layout, Shape
from crl.io.table import LEAST_FRAMES, Break, Table, check_size
from crl.io.times import CLOCK, TIME
from crl.io.vocabulary import names_a_clock

Row = tuple[int, Sequence[Any]]  # A line's number, and its cells up to the last that is filled.

SAMPLED_ROWS = 400
_MOST_HEADER_ROWS, _LEADING_ROWS = 12, 12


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
    return 3 * sum(re.match(FIGURE, str(cell)) is not None for cell in cells) >= max(len(cells), 1)


def from_sheet(path: Path, title: str, several: bool, rows: list[Row], notes: Notes) -> Found:
    def table(layout: Layout) -> Table | None:
        source, width = f"{path}, sheet {title!r}", max(len(cells) for _, cells in rows)
        found = None
        if layout.sheet is None or fold(layout.sheet) == fold(title):
            check_size(source, len(rows), width)
            columns = [np.array(cells, object) for cells in zip_longest(*(cells for _, cells in rows))]
            for cells in columns:
                cells[cells == ""] = None
            grid = Grid(source, columns, np.array([line for line, _ in rows]), np.full(len(rows), width))
            found = find_table(grid, title if several else "", layout, notes)
        if found is None:
            notes.add(Kind.UNUSED_SHEETS, path.name, sheet=title)
        return found

    return table


def find_table(grid: Grid, part: str, layout: Layout, notes: Notes) -> Table | None:
    """Takes the grid's columns apart as it goes, so that no cell is held twice."""
    given = None if layout.header in (None, "none") else [int(line) for line in str(layout.header).split("-")]
    outline = Outline(grid, given[-1] if given else None, layout.header == "none")
    if not len(body := outline.body):
        return None
    share = outline.share_filled()
    header = None if layout.header == "none" else _find_header(outline, share, given)
    if layout.arrangement not in ("rows", "transposed"):
        _check_widths(outline, header, share)
    names = [*(header.names if header else []), *[""] * len(share)][: len(share)]
    names = _without_margin(names, share * len(body))
    if layout.arrangement == "columns":
        names = _told_apart(names)
    kept = [n for n, name in enumerate(names) if name or share[n]]
    numbered = [names[n] for n in kept] == list(map(str, range(len(kept))))  # As pandas names no columns.
    spelt = [
        made_up if numbered else names[n] or made_up
        for n, made_up in zip(kept, made_up_names(len(kept)), strict=True)
    ]
    if header and (twice := [name for name, count in Counter(spelt).items() if count > 1]):
        raise ValueError(
            f"{grid.source}, line {header.lines[0]}: two columns are named {twice[0]!r}. Rename one, or "
            "give the lines of a taller header, as in --header 1-2. If they belong to different recordings, "
            "say --layout columns."
        )
    units = (
        dict(zip(spelt, (header.units[n] if n < len(header.units) else "" for n in kept), strict=True))
        if header
        else {}
    )
    breaks = _count_other_rows(outline, header, notes)
    del outline
    for n in kept:
        grid.columns[n] = take(grid.columns[n], body)
    lines = "-".join(dict.fromkeys(map(str, (header.lines[0], header.lines[-1])))) if header else "none"
    return Table(
        grid.source,
        spelt,
        [grid.columns[n] for n in kept],
        part,
        grid.lines[body],
        named=header is not None and not numbered,
        units={name: unit for name, unit in units.items() if unit.strip("-")},
        breaks=breaks,
        shape=Shape(lines, grid.separator),
    )


def _without_margin(names: list[str], filled: np.ndarray) -> list[str]:
    """A few cells to the right of an empty column are a remark, whose first row is no header."""
    gaps = [n for n in range(filled.argmax(), len(names)) if not (names[n] or filled[n])]
    few = (filled < LEAST_FRAMES) & (filled < filled.max() / 4)
    return ["" if gaps and n > gaps[0] and few[n] else name for n, name in enumerate(names)]


def _told_apart(names: list[str]) -> list[str]:
    """Numbers the names that recur: t, x, t, x as two trials, and the replicates WT, WT, KO, KO singly."""
    counts, seen = Counter(filter(None, names)), Counter[str]()
    in_groups = [name for name in counts if counts[name] > 1 and names_a_clock(name)]
    numbered = []
    for name in names:
        seen[name] += 1
        spelt = f"{seen[name]}.{name}" if in_groups else f"{name} {seen[name]}"
        numbered.append(spelt if counts[name] > 1 else name)
    return numbered


def _names_differ(cells: list[str]) -> bool:
    """Names that recur need the rows above them, although one of those may hold numbers that identify."""
    return len(set(names := list(filter(None, cells)))) == len(names) or not any(map(names_a_clock, names))


def _find_header(outline: Outline, share: np.ndarray, given: list[int] | None) -> Header | None:
    grid, first = outline.grid, outline.body[0]
    leading = pd.DataFrame([outline.cells(row) for row in outline.body[:_LEADING_ROWS]])
    columns = np.flatnonzero(share >= share.max() / 2).tolist()
    numbers = {n: pd.to_numeric(leading[n].str.replace(",", "."), errors="coerce") for n in columns[:8]}
    rising = {
        n
        for n, x in numbers.items()
        if (x.diff() < 0).sum() <= 1 < x.count() or re.match(TIME, leading[n][0])
    }
    counts = 0 in numbers and (
        numbers[0].isna().all() or ((numbers[0] % 1 == 0).all() and numbers[0].is_monotonic_increasing)
    )
    top = leading.iloc[0].tolist() if grid.separator == " " else []
    stamps = (n for n in range(1, len(top)) if re.match(TIME, top[n - 1]) and re.match(CLOCK, top[n]))
    body = Body(
        columns, rising, next(stamps, None), counts and leading[0].is_unique and grid.separator is not None
    )

    above = (
        np.arange(outline.top if _names_differ(outline.cells(first - 1)) else 0, first)
        if given is None
        else np.flatnonzero((grid.lines >= given[0]) & (grid.lines <= given[-1]))
    )
    above = above[outline.filled[above] > 0]
    written, rows = [], []
    for row in above[-_MOST_HEADER_ROWS:]:
        line, cells = int(grid.lines[row]), outline.cells(row)[: grid.widths[row]]
        written.append(HeaderRow(line, cells, bool(outline.comment[row])))
        text = grid.spaced[line - 1] if line <= len(grid.spaced) else (grid.separator or "").join(cells)
        rows.append(align(written[-1], text, grid.separator, body))
    if (header := read_header(rows, body, given is not None)) is None and written:
        line, cells, comment = written[-1]
        names = list(filter(None, cells))
        worded = not comment and not any(re.match(FIGURE, name) for name in names)
        halves = grid.separator == "," and leading[columns].stack().str.fullmatch(r"-?\d+").all()
        names_them = len(names) > 1 and any(map(names_a_clock, names))
        if given or (worded and (names_them or (halves and 2 * len(names) >= body.width))):
            raise ValueError(
                f"{grid.source}, line {line}: it has {len(names)} names for {len(columns)} columns. Give "
                "every column a name, or if commas are decimal marks, the --separator. If the line is a "
                "title, say --header none."
            )
    if header is None and grid.separator == "," and len(columns) == 2 and leading[1].str.isdecimal().all():
        whole = leading[0].str.fullmatch(r"-?\d+").all()
        if whole and (leading[0].eq("-0").any() or leading[1].str.match(r"0\d").any()):
            raise ValueError(
                f"{grid.source}: is the comma in {','.join(outline.cells(first))!r} a decimal mark? If so, "
                "say --separator ';'. If not, say --header none."
            )
    return header


def _check_widths(outline: Outline, header: Header | None, share: np.ndarray) -> None:
    """A number too many or too few may have shifted the others."""
    grid, body = outline.grid, outline.body
    widths = grid.widths[body]
    width = len(header.names) if header else int(np.median(widths))
    wrong = (widths > width) & outline.has_figures(width)
    if grid.separator == " ":  # White space cannot show which cell is empty. The last line may be cut off.
        width = min(width, int(np.median(widths)))
        wrong[:-1] |= (widths[:-1] < width) & outline.has_figures(width - 1).any()
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(
            f"{grid.source}, line {grid.lines[body[row]]}: it has {widths[row]} cells, where {width} are "
            "expected. Give every column a name and every row a cell for it. If the cells are split wrongly, "
            "as at decimal commas, give the --separator."
        )


def _count_other_rows(outline: Outline, header: Header | None, notes: Notes) -> dict[int, Break]:
    """Returns what interrupts the table."""
    grid, body = outline.grid, outline.body
    left = np.ones(len(grid.lines), bool)
    left[body] = False
    empty, heads = left & (outline.filled == 0), np.isin(grid.lines, header.lines if header else [])
    within = grid.lines < grid.lines[body[-1]]
    spellings = [outline.cells(row) for row in np.flatnonzero(heads).tolist()]
    for row in np.flatnonzero(left & ~empty & within)[:: 1 if spellings else len(left)]:
        heads[row] |= row > body[0] and outline.cells(row) in spellings
    comments = left & outline.comment & ~heads
    text = left & ~(empty | heads | comments)
    unseen = grid.lines - np.arange(1, len(left) + 1) if grid.separator is None else np.zeros(1, int)
    notes.add(Kind.EMPTY_ROWS, grid.source, empty.sum() + unseen[-1])
    for kind, rows in {
        Kind.HEADERS: heads,
        Kind.COMMENTS: comments,
        Kind.TITLES: text & within,
        Kind.FOOTER: text & ~within,
    }.items():
        notes.add(kind, grid.source, rows.sum(), line=int(grid.lines[rows.argmax()]))

    places = np.flatnonzero(np.diff(grid.lines[body]) > 1)
    if not 0 < 2 * len(places) <= len(body):  # The lines may be spaced out throughout.
        return {}
    # A line without separators is no row of cells, unless the table has only one column.
    cells = np.cumsum(empty & (grid.widths >= min(2, outline.usual))) + unseen
    empties, titles = (
        counts[body[places + 1]] - counts[body[places]] for counts in (cells, np.cumsum(heads | text))
    )
    return {int(n) + 1: Break(int(e), bool(t)) for n, e, t in zip(places, empties, titles, strict=True)}

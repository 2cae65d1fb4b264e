"""Reads the names and the units of columns from the rows above a table."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from crl.io.formats.outline import FIGURE, is_row_of_times
from crl.io.names import fold
from crl.io.vocabulary import TRIAL, Naming, is_unit, names_a_clock, time_naming

_MARK = r"^(#|//|%)+ *"


class HeaderRow(NamedTuple):
    line: int
    cells: list[str]  # As many as the line has.
    comment: bool

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Header(NamedTuple):
    names: list[str]  # Empty where a column has none.
    units: list[str]
    lines: list[int]


class Body(NamedTuple):
    """What the header has to fit."""

    columns: list[int]  # Those that are mostly filled.
    rising: set[int]  # Those that could be a clock.
    time_of_day: int | None  # The column that a space parts from its date.
    row_names: bool  # Whether the first could name the rows, for which R writes no cell in the header.

    @property
    def width(self) -> int:
        return self.columns[-1] + 1


def align(row: HeaderRow, written: str, separator: str | None, body: Body) -> HeaderRow:
    """A header may be split otherwise than its table, as np.savetxt's is, or have spaces within its names."""
    cells = [" ".join(cell.split()) for cell in row.cells]
    splits = [cells]
    if separator is not None and (row.comment or separator == " " or len(cells) == 1):
        bare = (
            re.sub(_MARK + r"(\w+: +)?", "", written.strip().strip(separator))
            if row.comment
            else written.strip()
        )
        others = [re.split(mark, bare) for mark in (r" *[,;\t] *", r"\s\s+|\t", r"\s+(?![(\[])")]
        if row.comment and (first := re.sub(_MARK, "", cells[0])):
            splits = [[first, *cells[1:]]]
        if separator == " ":
            splits = [*others[:1], *others[2:], *splits, others[1]] if '"' not in written else splits
        else:
            splits += others
    found = next((split for split in splits if len(split) == body.width), None)
    fewer = next((split for split in splits if len(split) == body.width - 1), None)
    if found is None and fewer and (place := body.time_of_day):
        found = [*fewer[:place], f"{fewer[place - 1]} (time of day)", *fewer[place:]]
    if found is None and body.row_names and len(cells) == body.width - 1 and not row.comment:
        found = ["", *cells]
    if found is None and separator == " ":
        return row._replace(cells=cells if not row.comment and len(cells) < body.width else [])
    return row._replace(cells=found or splits[0])


def read_header(rows: Sequence[HeaderRow], body: Body, given: bool) -> Header | None:
    """With `given`, an option has said that all these rows belong to the header."""
    if len(rows) > 1 and not rows[-1].cell(0) and is_row_of_times(rows[-1].cells):
        # A plate reader names the labels in one row, and gives the times in the next.
        upper, lower = rows[-2:]
        return Header(
            [cell or upper.cell(n) for n, cell in enumerate(lower.cells)], [], [upper.line, lower.line]
        )
    wide = [row for row in rows if _spans(row, body)]
    wide = [row for row in wide if not row.comment] or wide
    wide = [row for n, row in enumerate(wide) if n == 0 or not _holds_units(row)]
    if given and not wide:
        wide = list(rows[-1:])
    if not wide:
        return None
    base = _choose_names(wide, body)
    others = [row for row in rows if row is not base and (row.comment == base.comment or _holds_units(row))]
    below = [row for row in others if row.line > base.line]
    index = next((row for row in below if _names_the_index(row, body)), None)
    units = next((row for row in [*below, *_run_above(base, others)[:1]] if _holds_units(row)), None)
    parts = [row for row in [*below, *_run_above(base, others)] if row not in (index, units)]

    stack = [base]
    for row in parts:
        wider = sorted([*stack, row])
        groups = any(row.cells[body.columns[0] + 1 :]) or names_a_clock(row.cell(body.columns[0]))
        if groups and (given or _distinct(wider, body) > _distinct(stack, body)):
            stack = wider
    names = _join(stack)
    if index is not None:
        names = [index.cell(n) or name for n, name in enumerate(names)]
    # What stands straight under whole names can only be their units, however they are spelt.
    units = units or next(
        (row for row in below if row not in stack and _spans(row, body) and not _has_figures(row)), None
    )
    lines = sorted(row.line for row in (*stack, index, units) if row is not None)
    spelt = [re.sub(r"^[(\[](.*)[)\]]$", r"\1", units.cell(n)) if units else "" for n in range(len(names))]
    return Header(names, spelt, lines)


def _choose_names(wide: list[HeaderRow], body: Body) -> HeaderRow:
    """The lowest row that names the clock, or else the lowest row of words."""
    near = [wide[-1], *_run_above(wide[-1], wide)]
    clocks = [
        row
        for row in near
        if any(names_a_clock(row.cell(n)) for n in body.rising) and (row is near[0] or not _has_figures(row))
    ]
    if clocks:  # Descriptions, such as "Time since the start", may stand under the names.
        return max(clocks, key=lambda row: any(time_naming(row.cell(n)) == Naming.PLAIN for n in body.rising))
    near = [row for row in near if not _has_figures(row)] or near
    whole = [_distinct([row], body) == len(body.columns) for row in near[:2]]
    repeats = len(set(filled := list(filter(None, near[0].cells)))) < len(filled)
    return near[1] if whole == [False, True] and repeats else near[0]


def _run_above(row: HeaderRow, rows: Sequence[HeaderRow]) -> list[HeaderRow]:
    """The rows above this one with no other line between them, the nearest first."""
    above = [other for other in reversed(rows) if other.line < row.line]
    return [other for n, other in enumerate(above, 1) if other.line == row.line - n]


def _spans(row: HeaderRow, body: Body) -> bool:
    named = sum(bool(row.cell(n)) for n in body.columns)
    index = not row.cell(body.columns[0])
    if _has_figures(row) or row.comment:
        return (
            named + index == len(body.columns)
            and named > 0
            and not (row.comment and any(row.cells[body.width :]))
        )
    return len(row.cells) >= body.width and named > 0 and 2 * (named + index) > len(body.columns)


def _has_figures(row: HeaderRow) -> bool:
    return any(re.match(FIGURE, cell) for cell in row.cells)


def _holds_units(row: HeaderRow) -> bool:
    cells = list(filter(None, row.cells))
    return (
        bool(cells) and not any(map(names_a_clock, cells)) and sum(map(is_unit, cells)) >= 0.75 * len(cells)
    )


def _names_the_index(row: HeaderRow, body: Body) -> bool:
    """Below stacked names, pandas gives the index a row of its own."""
    cells = list(filter(None, row.cells))
    known = any(names_a_clock(cell) or TRIAL.fullmatch(fold(cell)) for cell in cells)
    return known and cells == row.cells[: len(cells)] and len(cells) < body.width <= len(row.cells)


def _distinct(stack: list[HeaderRow], body: Body) -> int:
    names = _join(stack)
    return len({names[n] for n in body.columns if n < len(names)} - {""})


def _join(stack: list[HeaderRow]) -> list[str]:
    """A merged cell holds for the columns to its right that have a name below it."""
    width = max(len(row.cells) for row in stack)
    names = [stack[-1].cell(n) for n in range(width)]
    for row in reversed(stack[:-1]):
        merged = ""
        for n, lower in enumerate(names):
            merged = (row.cell(n) or merged) if lower else ""
            upper = row.cell(n) or merged
            names[n] = ".".join(dict.fromkeys(filter(None, [upper, lower])))
    return names

"""Tells the rows of a table from the titles, comments and footers around and between them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from crl.io.cells import MISSING, Cells, as_text, matches
from crl.io.names import fold
from crl.io.numbers import NUMBER
from crl.io.table import LEAST_FRAMES
from crl.io.times import TIME, series_in
from crl.io.vocabulary import SUBJECT, TRIAL, Naming, names_a_clock, time_naming

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

FIGURE = f"{NUMBER}|{TIME}"  # A number or a time.
_PLAIN = r"^-?\d+([.,]\d+)?([eE][-+]?\d+)?$"  # Most figures, for a fraction of the time.
_EMPTY, _ABSENT, _FIGURE, _WORD = range(4)
_COMMENT = r"^(#|//|%|[-=_*]{4})"
_SUMMARY = (
    r"(?i)^((grand |sub)?totals?|sum(me)?|mean|average|avg|median|sd|sem|std|stdev|gesamt|mittelwert|moyenne"
    r"|min(imum)?|max(imum)?|count|var(iance)?|skew(ness)?|kurtosis|range|peak|rms|cv|standard \w+)([ .:(]|$)"
)
_SURVEYED_ROWS, _SURVEYED_NUMBERS = 10_000, 200


class Grid(NamedTuple):
    """Every row of a text file or a sheet, split into cells."""

    source: str
    columns: list[Cells]
    lines: np.ndarray  # A sheet's empty rows are left out.
    widths: np.ndarray  # How many cells each row has, with the empty ones.
    separator: str | None = None
    spaced: Sequence[str] = ()  # The first lines as written, where white space separates the cells.


def is_row_of_times(cells: Sequence[str]) -> bool:
    """Such as "Time [s]", 0, 60, 120, 180, with at most empty cells before it."""
    label, *rest = list(filter(None, cells)) or [""]
    return len(rest) >= 4 and time_naming(label) == Naming.PLAIN and series_in(rest) is not None


class Outline:
    """Sorts the rows by which of their cells hold figures, and which words.

    `below` is the last line of the header, if an option gives it. `headless` says that there is none.
    """

    def __init__(self, grid: Grid, below: int | None, headless: bool) -> None:
        self.grid, self.texts = grid, [as_text(column) for column in grid.columns]
        self.kinds = np.zeros((len(grid.lines), len(self.texts)), np.int8, order="F")
        for n, text in enumerate(self.texts):
            self.kinds[:, n] = np.where(matches(text, _PLAIN), np.int8(_FIGURE), np.int8(_WORD))
            rest = np.flatnonzero(self.kinds[:, n] == _WORD)
            cells = text if len(rest) == len(text) else text.take(rest)
            figures = matches(cells, FIGURE)
            self.kinds[rest[figures], n] = _FIGURE
            self.kinds[rest[matches(cells, MISSING) & ~figures], n] = _ABSENT
            self.kinds[rest[~matches(cells, ".")], n] = _EMPTY
        every = range(len(self.texts))
        self.filled = len(every) - self._count(_EMPTY, every)
        self.comment = matches(self.texts[0], _COMMENT) & ~matches(
            self.texts[0], "(?i)^#(n/a|nv|.*[!?]|##+)$"
        )
        if grid.separator != " " and len(self.texts) > 1:  # A column of row numbers may be named #.
            full = grid.widths == np.median(grid.widths)
            self.comment &= ~(full & matches(self.texts[0], "^#$") & (self._count(_FIGURE, every) == 0))
        self.weights = self._weights(below)
        self.body: Rows = np.zeros(0, np.intp)
        self.top = 0  # No row above this one can belong to the header.
        if self.weights.any():
            self._find_numeric_columns()
            self._find_body(below, headless)

    def cells(self, row: int) -> list[str]:
        return [text[row].as_py() for text in self.texts]

    def share_filled(self) -> np.ndarray:
        """Of each column, within the table."""
        return np.array([np.count_nonzero(kinds[self.body]) for kinds in self.kinds.T]) / len(self.body)

    def has_figures(self, first: int) -> Mask:
        """For each row of the table, from this column on."""
        return (self.kinds[:, first:] == _FIGURE).any(1)[self.body]

    def _count(self, kind: int, columns: Sequence[int]) -> np.ndarray:
        """For each row."""
        return sum((self.kinds[:, n] == kind for n in columns), np.zeros(len(self.kinds), np.int16))

    def _weights(self, below: int | None) -> np.ndarray:
        """How much each row looks like one of a table. A setting, such as "Gain,5", has a name of its own."""
        weights = self._count(_FIGURE, range(len(self.texts))).astype(np.float32) ** 2
        named = np.flatnonzero(self.kinds[:, 0] == _WORD)
        weights[named[self._repeats(0, named) == 1]] *= 0.05
        weights[self.comment & matches(self.texts[0], r"^(#|//|%)+( |$)")] *= 1e-4
        if below is not None:
            weights[self.grid.lines <= below] = 0
            weights[np.flatnonzero(weights >= 0.01)[LEAST_FRAMES:]] *= 1e-9  # A larger table may follow.
        return weights

    def _repeats(self, column: int, rows: Rows) -> np.ndarray:
        """How often each of these rows' cells comes among them."""
        text = self.texts[column].take(rows)
        codes = np.asarray(pc.index_in(text, pc.unique(text)), np.intp)
        return np.bincount(codes)[codes]

    def _find_numeric_columns(self) -> None:
        """The table's rows are those with the commonest pattern of words."""
        kinds, rows = self.kinds, np.flatnonzero(self.weights)
        rows = np.append(rows[:_SURVEYED_ROWS], rows[_SURVEYED_ROWS :: 1 + len(rows) // _SURVEYED_ROWS])
        patterns = np.packbits(np.ascontiguousarray(kinds[rows] == _WORD), 1)
        _, groups, sizes = np.unique(patterns.view(f"V{patterns.shape[1]}").ravel(), False, True, True)
        typical = rows[
            groups == np.argmax(np.bincount(groups, self.weights[rows]) * np.minimum(sizes, 5) ** 3)
        ]
        heavy = typical[self.weights[typical] >= np.mean(self.weights[typical], dtype=np.float64) / 2]
        self.usual = int(np.median(self.filled[heavy]))
        numeric = [n for n in range(kinds.shape[1]) if (kinds[heavy, n] == _FIGURE).any()]
        self.lead = next(n for n in range(kinds.shape[1]) if kinds[heavy, n].any())
        while len(numeric) > 1 and self._holds_labels(numeric[0], numeric[1]):
            del numeric[0]
        self.first = kinds[:, numeric[0]]
        self.figures, self.clashes, self.absent = (
            self._count(kind, numeric) for kind in (_FIGURE, _WORD, _ABSENT)
        )
        if numeric[0] > 0:  # A trial may be named #2.
            like_data = (self.filled >= self.usual) & (self.clashes == 0) & (self.figures > 0)
            spaced = matches(self.texts[0], r"^(#|//|%)+( |$)") & (self.comment[heavy].mean() < 0.5)
            self.comment = self.comment & (spaced | ~like_data)

    def _holds_labels(self, column: int, following: int) -> bool:
        """Such as 1, 2 and "control": a word that comes in row after row, or in many."""
        rows = np.flatnonzero((self.kinds[:, column] == _WORD) & (self.kinds[:, following] == _FIGURE))
        rows = rows[
            (self.filled[rows] >= self.usual) & ~matches(self.texts[column].take(rows), r"^(#|//|%)+( |$)")
        ]
        rows = rows[self._repeats(column, rows) >= 3]
        return bool((rows[2:] - rows[:-2] == 2).any() or len(rows) > 0.2 * np.count_nonzero(self.weights))

    def _find_body(self, below: int | None, headless: bool) -> None:
        live = ~self.comment & (self.filled > 0) & (self.grid.lines > (below or 0))
        fits = live & (self.figures > 0) & (self.first != _WORD) & (self.clashes <= self.figures)
        heading = (
            live
            & ~fits
            & (self.first != _FIGURE)
            & (self.filled >= max(min(2, self.usual), 0.6 * self.usual))
        )
        numbered = np.flatnonzero(heading & (self.clashes <= self.figures))
        heading[numbered[:1000]] = [
            names_a_clock(self.texts[self.lead][row].as_py()) for row in numbered[:1000]
        ]
        heading[numbered[1000:]] = False
        heading &= self.clashes > 0
        if not fits.any():
            return
        summary = matches(self.texts[self.lead], _SUMMARY)
        hollow = live & (self.figures == 0) & (self.clashes == 0) & (self.grid.widths >= min(2, self.usual))
        # A row with a word among its numbers stays, so that the error can name the cell.
        flawed = (
            live & ~summary & (self.figures > 0) & ((self.first == _FIGURE) | (self.filled >= self.usual))
        )
        stays, lost = fits | hollow | flawed, hollow & (self.absent > 0)

        blocks, headings = self._choose_blocks(
            np.flatnonzero(fits | lost), fits, np.flatnonzero(heading), below
        )
        within = np.zeros(len(stays), bool)
        for block in blocks:
            within[block[0] : block[-1] + 1] = True
        del blocks, block
        rows = np.flatnonzero(within & stays)
        if self._is_mistyped(rows[0] - 1, flawed, headings[0]):
            rows = np.append(rows[0] - 1, rows)
        self.top = int(np.flatnonzero(fits[: rows[0]]).max(initial=-1)) + 1
        if below is None and not headless:
            under_a_header = headings[0] >= 0 and self.filled[headings[0]] >= self.usual - 1
            if len(rows) > 1 and under_a_header and is_row_of_times(self.cells(rows[0])):
                rows = rows[1:]
            while len(rows) > 1 and not under_a_header and self._is_above(rows[0], rows[1:]):
                rows = rows[1:]
        while len(rows) > 1 and self._is_footer(rows[-1], rows):
            rows = rows[:-1]
        self.body = rows

    def _choose_blocks(
        self, rows: Rows, fits: Mask, headings: Rows, below: int | None
    ) -> tuple[list[Rows], list[int]]:
        """Rows under the same header are one table. Returns its blocks, and their headers' last rows."""
        tables: dict[tuple[str, ...], list[tuple[Rows, int]]] = {}
        for block in np.split(rows, np.searchsorted(rows, headings)):
            if fits[block].any():
                place = np.searchsorted(headings, block[0]) - 1
                row = int(
                    headings[place]
                    if place >= 0
                    else np.searchsorted(self.grid.lines, below or 0, "right") - 1
                )
                tables.setdefault(tuple(map(fold, self.cells(row))) if row >= 0 else (), []).append(
                    (block, row)
                )
        sizes = {
            key: np.concatenate([block for block, _ in blocks], dtype=np.int32)
            for key, blocks in tables.items()
        }
        main = (
            next(iter(tables))
            if below is not None
            else max(sizes, key=lambda key: self.weights[sizes[key]].sum())
        )
        for key, own in sizes.items() if below is None and len(sizes) > 1 else ():
            alike = np.median(self.filled[own]) == self.usual and np.median(self.weights[own]) >= np.median(
                self.weights[sizes[main]]
            )
            large = self.weights[own].sum() > 0.25 * self.weights[sizes[main]].sum()
            if (
                key != main
                and max(len(block) for block, _ in tables[key]) >= LEAST_FRAMES
                and (alike or large)
            ):
                first, second = sorted(self.grid.lines[each[0]] for each in (own, sizes[main]))
                raise ValueError(
                    f"{self.grid.source} holds two tables with different headers, whose numbers begin in the "
                    f"lines {first} and {second}. Choose one by its header's line, as in --header "
                    f"{second - 1}."
                )
        return [block for block, _ in tables[main]], [row for _, row in tables[main]]

    def _is_mistyped(self, row: int, flawed: Mask, heading: int) -> bool:
        """A first row with a cell such as "0..1" is no title."""
        words = [cell for cell, kind in zip(self.cells(row), self.kinds[row], strict=True) if kind == _WORD]
        return (
            0 <= heading == row - 1
            and flawed[row]
            and any(re.search(r"\d\W+\d|\d$", cell) for cell in words[-1:])
        )

    def _is_above(self, row: int, below: Rows) -> bool:
        """A lone number, or a header whose names are numbers: times, channels, or pandas' 0, 1, 2."""
        cells, kinds, following = self.cells(row), self.kinds[row], below[0]
        if self.filled[row] < 0.6 * self.usual and self.grid.widths[row] < self.grid.widths[following]:
            return True
        figures = [cell for cell, kind in zip(cells, kinds, strict=True) if kind == _FIGURE]
        numbered = len(figures) > 1 and figures == list(map(str, range(len(figures))))
        if len(figures) == self.filled[row] > 1 and all(map(str.isdecimal, figures)):
            self._check_first_row(row, below[:_SURVEYED_NUMBERS], numbered)
        if numbered and kinds[self.lead] != _WORD:
            return True
        label = cells[self.lead]
        if kinds[self.lead] == _FIGURE or label == self.cells(following)[self.lead]:
            return False
        if row > 0 and self.figures[row - 1] >= self.figures[row]:  # Only one row of numbers is a header.
            return False
        known = names_a_clock(label) or TRIAL.fullmatch(fold(label)) or SUBJECT.fullmatch(fold(label))
        return len(figures) >= (2 if known else 4) and series_in(figures) is not None

    def _check_first_row(self, row: int, below: Rows, numbered: bool) -> None:
        """0 and 1 may begin a sine and a cosine, and 101 and 205 may name two channels."""
        columns = np.flatnonzero(self.kinds[row] == _FIGURE)
        cells = pd.DataFrame({n: self.texts[n].take(np.append(row, below)).to_pylist() for n in columns})
        numbers = cells.apply(pd.to_numeric, errors="coerce").to_numpy(float)
        if len(below) < LEAST_FRAMES or not np.isfinite(numbers).all():
            return
        steps, spans = np.abs(np.diff(numbers, axis=0)), np.ptp(numbers[1:], axis=0)
        whole, largest = not (numbers % 1).any(), steps[1:].max(0)
        if numbered:
            by_pandas = self.kinds[row, 0] == _EMPTY or cells.stack().str.endswith(".0").any()
            leads_in = (steps[0] <= 1.5 * largest).all() and (whole or (largest < spans / 3).all())
            unclear = len(columns) == 2 and leads_in and not by_pandas
        else:
            unclear = not whole and (numbers[0] > 0).all() and (steps[0] > 5 * spans).all() and spans.all()
        if unclear:
            line = self.grid.lines[row]
            raise ValueError(
                f"{self.grid.source}, line {line}: do these numbers name the columns? If so, say --header "
                f"{line}. If they are measurements, say --header none."
            )

    def _is_footer(self, row: int, rows: Rows) -> bool:
        if self.filled[row] == 1 == self.grid.widths[row] < self.usual:
            return True
        for column in np.flatnonzero(self.kinds[row] == _WORD).tolist():
            cell = self.texts[column][row].as_py()
            short = self.filled[row] < self.usual - 1 or self.grid.widths[row] < self.usual
            # A row of many numbers may be a recording that ends early.
            apart = re.match(_SUMMARY, cell) or (column == self.lead and short and self.figures[row] < 4)
            if apart and self._repeats(column, rows[-1000:])[-1] == 1:
                return True
        return False

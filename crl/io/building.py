"""Gathers the trials of all tables into a `Dataset`, and resamples them unless it is told not to."""

from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crl.io import sampling, summary
from crl.io.absences import Absences, hide_gaps, reveal_gaps
from crl.io.angles import find_circle
from crl.io.annotations import read_regimes
from crl.io.cells import as_text, first_filled, release_memory, take
from crl.io.constants import find_constants, find_residues
from crl.io.dataset import Dataset
from crl.io.dropouts import flag_dropouts
from crl.io.files import File, short_names
from crl.io.formats import read_tables
from crl.io.formats.base import NoTable
from crl.io.names import listed
from crl.io.notes import SKIPPED_LINES, Kind, Notes, totals
from crl.io.numbers import read_numbers
from crl.io.plan import Layout, Plan, Reason, Role
from crl.io.planning import Planner
from crl.io.rates import SLOWER, choose_rate
from crl.io.sampling import Piece
from crl.io.table import MOST_NUMBERS, Table
from crl.io.trials import Trial, split_trials
from crl.io.wide import make_long


class DatasetBuilder:
    """Takes one table after the other. With a known rate, it keeps nothing at a higher one."""

    def __init__(
        self, planner: Planner, least: int, label: str | None = None, keep_gaps: bool = False
    ) -> None:
        self.label, self.keep_gaps = label, keep_gaps
        self.regimes: dict[str, NDArray[Any]] = {}
        self.absences: dict[str, Absences] = {}
        self.planner, self.least, self.notes = planner, least, Notes()
        self.pieces: list[Piece] = []
        self.files: dict[str, Path | None] = {}
        self.labels: dict[str, dict[str, str | float]] = {}
        self.rates: set[float] = set()
        self.timed: dict[bool, str] = {}  # A table that has a rate, and one that has none.
        self.empty_cells = Counter[str]()  # Of each column.
        self.rows, self.numbers, self.computed = 0, 0, False

    def add_files(self, files: list[File]) -> None:
        for file, stem in zip(files, short_names(files), strict=True):
            # A file may be skipped after some of its tables were taken in.
            pieces, notes, names = len(self.pieces), len(self.notes), len(self.files)
            undo = (
                (self.planner.snapshot(), set(self.rates), dict(self.timed), self.rows) if file.odd else None
            )
            try:
                for table in read_tables(file.path, self.planner.asked, self.notes):
                    self.add(stem, file.path, table)
            except ValueError as error:
                if isinstance(error, NoTable) and not file.asked_for:
                    del self.notes[notes:]
                    self.notes.add(Kind.OTHER_FILES, file.path.name)
                elif undo is not None and pieces and self.numbers <= MOST_NUMBERS:
                    del self.pieces[pieces:], self.notes[notes:]
                    while len(self.files) > names:
                        self.files.popitem()
                    self.planner, self.rates, self.timed, self.rows = undo
                    self.notes.add(Kind.UNLIKE_FILES, file.path.name, error=str(error))
                else:
                    raise

    def add(self, stem: str, path: Path | None, table: Table) -> None:
        planner = self.planner
        table = make_long(table, planner.asked)
        keys, described = planner.plan(table)
        release_memory(table.rows)
        self.rows += table.rows
        self.computed |= table.computed
        first_rows = np.unique(keys.trials.codes, return_index=True)[1] if described else np.zeros(0, int)
        labels = {table.names[n]: _cells_at(table, n, first_rows, planner.layout) for n in described}
        regimes = self.label and read_regimes(table.columns[table.require(self.label, "Check --label.")])
        for place, trial in enumerate(
            split_trials(table, keys, planner.layout, self.notes, self._absent(table))
        ):
            name = ":".join(filter(None, [stem, table.part, trial.label]))
            self.files[name] = path
            if isinstance(regimes, np.ndarray):
                self.regimes[name] = regimes[trial.rows]
            for column, cells in labels.items():
                self.labels.setdefault(column, {})[name] = cells[place]
            if not trial.timed and planner.asked.rate and planner.earlier is None:
                # --rate says what the file does not.
                planner.layout = replace(planner.layout, file_rate=planner.asked.rate)
                trial = trial._replace(times=trial.times / planner.asked.rate, timed=True)
            self.timed.setdefault(trial.timed, table.source)
            self._add_trial(name, trial, table.source)

    def finish(self) -> Dataset:
        release_memory(self.rows)
        planner = self.planner
        planner.check_that_tables_agree()
        if planner.layout.resample:
            self._check_that_no_column_is_mostly_empty()
        if not self.pieces:
            said = summary.sentences(planner.columns.values(), self.notes)
            raise ValueError(" ".join(["Found no recording of two rows or more.", *said]))
        if planner.earlier is None:
            chosen = planner.asked.columns or planner.layout.objects
            meant = planner.layout.columns if chosen else planner.units
            residues = find_residues(self.pieces, planner.layout, meant, self.computed)
            self._drop_constants(residues, Reason.CONSTANT if self.computed else Reason.ROUNDING)
            self._settle_the_rate()
        if planner.layout.resample:
            self._drop_short_pieces()
        if planner.earlier is None:
            self._drop_constants(find_constants(self.pieces, planner.layout), Reason.CONSTANT)
        files = {piece.recording: self.files[piece.recording] for piece in self.pieces}
        for name in self.files:
            self.notes.add(Kind.EMPTY_RECORDINGS, name, name not in files)
        for piece in self.pieces:
            self.notes.add(Kind.LAST_ROWS, piece.recording, piece.spare_rows)
        self._note_angles()
        for n, piece in enumerate(self.pieces):
            if absences := self.absences.get(piece.recording):
                self.pieces[n] = reveal_gaps(piece, absences, planner.layout.columns)
        return Dataset(self._plan(), self.notes, self.pieces, files, self.labels, self.regimes)

    def _absent(self, table: Table) -> list[str]:
        """The columns that a table lacks or leaves empty, if it may.

        With most of them gone, it is another kind.
        """
        columns = self.planner.layout.columns if self.keep_gaps else ()
        places = {name: table.find(name) for name in columns}
        absent = [name for name, n in places.items() if n is None or not first_filled(table.columns[n])]
        return absent if 2 * len(absent) <= len(columns) else []

    def _add_trial(self, name: str, trial: Trial, source: str) -> None:
        layout = self.planner.layout
        names, empty = (*layout.columns, *layout.inputs), np.isnan(trial.values)
        if len(trial.times) < 2 or empty.all():
            self.notes.add(Kind.INCOMPLETE_ENDS, name, len(trial.times))
            return
        if self.keep_gaps and empty.any():
            self.absences[name] = hide_gaps(trial.values, trial.times, layout.columns)
            for column, cells in self.absences[name].cells.items():
                self.notes.add(Kind.ABSENT_COLUMNS, name, cells.sum(), column=column)
            empty = np.isnan(trial.values)
        if empty.any():  # Rows that are empty throughout are no fault of one column.
            self.empty_cells.update(
                dict(zip(names, (empty.sum(0) - empty.all(1).sum()).tolist(), strict=True))
            )
        if layout.missing is None:
            flag_dropouts(name, trial.values, names, self.notes)
        recorded = sampling.as_recorded(name, trial.values, trial.times, trial.frames)
        # `crl apply` must fill the gaps that its run would have filled, and no longer ones.
        earlier = self.planner.earlier
        wanted = layout.rate if earlier is None or earlier.rate_reason == Reason.OPTION else None
        for piece in sampling.regularise(recorded, self.notes, wanted) if layout.resample else [recorded]:
            if len(piece.values) < 2:
                self.notes.add(Kind.SHORT_PIECES, name, len(piece.frames), least=self.least)
                continue
            self.rates.add(piece.rate)
            self.pieces.append(self._at_the_rate(piece, trial.timed, source))
            self.numbers += self.pieces[-1].values.size
        if self.numbers > MOST_NUMBERS:
            raise ValueError(f"The files hold over {MOST_NUMBERS:,} numbers. Use fewer, or a lower --rate.")

    def _at_the_rate(self, piece: Piece, timed: bool, source: str) -> Piece:
        layout, earlier = self.planner.layout, self.planner.earlier
        if layout.rate is None:
            return piece
        if layout.timed and not timed:
            raise ValueError(f"{source} has no time column. Give its frames a second with --file-rate.")
        rate = layout.rate * (1 if layout.timed or not timed else piece.rate)
        if rate > SLOWER * piece.rate:
            if earlier is not None and _slowest_accepted(earlier, rate) > SLOWER * piece.rate:
                raise ValueError(
                    f"{piece.recording} has {piece.rate:.4g} frames a second, and the run needs {rate:.4g}. "
                    f"The frames between would be invented. Fit the run with --rate {piece.rate:g}, or "
                    "record faster."
                )
            self.notes.add(Kind.UPSAMPLED, piece.recording, len(piece.frames))
        return sampling.resample(piece, rate)

    def _settle_the_rate(self) -> None:
        layout = self.planner.layout
        if layout.rate is not None:
            return
        if len(self.timed) > 1:
            raise ValueError(
                f"{self.timed[False]} has no time column, but {self.timed[True]} has a rate. Give the "
                "frames a second of the first with --file-rate."
            )
        self.planner.layout = layout = replace(layout, timed=True in self.timed)
        if layout.resample:
            moving = np.flatnonzero(~find_constants(self.pieces, layout)[: len(layout.columns)])
            rate = choose_rate(self.pieces, moving, (*layout.columns, *layout.inputs))
            self.planner.layout = replace(layout, rate=rate)
            self.pieces = [sampling.resample(piece, rate) for piece in self.pieces]

    def _check_that_no_column_is_mostly_empty(self) -> None:
        kept = sum(len(piece.frames) for piece in self.pieces if len(piece.frames) >= self.least)
        sparse = [name for name, count in self.empty_cells.items() if count > self.rows / 2]
        if sparse and kept < self.rows / 2:
            raise ValueError(
                f"Most cells of {listed(sparse, 8)} are empty, so most rows would be lost. Leave that out "
                "with --ignore, or if it was recorded less often than the rest, give its own --rate."
            )

    def _drop_short_pieces(self) -> None:
        for piece in self.pieces:
            if len(piece.values) < self.least:
                self.notes.add(Kind.SHORT_PIECES, piece.recording, len(piece.frames), least=self.least)
        self.pieces = [piece for piece in self.pieces if len(piece.values) >= self.least]
        if not self.pieces:
            raise ValueError(
                f"No recording has {self.least} frames without a gap, at this rate. Record for longer, or if "
                "time runs along the rows, give the --layout."
            )

    def _drop_constants(self, constant: NDArray[np.bool_], reason: Reason) -> None:
        layout = self.planner.layout
        if constant[: len(layout.columns)].all():
            raise ValueError(f"None of the columns {listed(layout.columns, 8)} changes over time.")
        constant[: len(layout.columns)] &= not layout.objects  # Every object keeps all its features.
        if constant.any():
            names = list(compress((*layout.columns, *layout.inputs), constant))
            levels = np.array([np.fmax.reduce(piece.values[:, constant]) for piece in self.pieces])
            marks = [name for name, role in self.planner.columns if role == Role.TRIAL]
            for name, own in zip(names, levels.T, strict=True):
                same = self.computed or reason == Reason.ROUNDING or np.allclose(own, own[0], 1e-12, 0)
                if name not in marks and not same:
                    self.labels[name] = {
                        piece.recording: level for piece, level in zip(self.pieces, own, strict=True)
                    }
            self.planner.drop_constants(names, list(self.labels), reason)
            for n, piece in enumerate(self.pieces):
                self.pieces[n] = piece._replace(values=piece.values[:, ~constant])

    def _note_angles(self) -> None:
        for n, name in enumerate(self.planner.layout.columns):
            wraps = any(find_circle(piece.values[:, n]) for piece in self.pieces[:20])
            self.notes.add(Kind.WRAPPED_ANGLES, "", wraps, column=name)

    def _plan(self) -> Plan:
        planner, counts = self.planner, totals(self.notes)
        chosen = Reason.OPTION if planner.asked.rate else Reason.SIGNAL if planner.layout.resample else None
        return Plan(
            planner.layout,
            tuple(planner.columns.values()),
            Reason.EARLIER_PLAN if planner.earlier else chosen,
            (min(self.rates), max(self.rates)),
            counts,
            planner.units,
            tuple(planner.shapes),
            self.rows + sum(counts.get(kind, 0) for kind in SKIPPED_LINES),
            sum(len(piece.frames) - piece.spare_rows for piece in self.pieces),
        )


def _slowest_accepted(plan: Plan, rate: float) -> float:
    """A run of release 0.1.0 does not record its files' rates. With --rate, they may have been any."""
    return min(plan.recorded_rates, default=0 if plan.rate_reason == Reason.OPTION else rate)


def _cells_at(table: Table, column: int, rows: NDArray[np.intp], layout: Layout) -> list[Any]:
    numbers = read_numbers(table, column, layout)
    return (
        as_text(take(table.columns[column], rows)).to_pylist() if numbers is None else numbers[rows].tolist()
    )

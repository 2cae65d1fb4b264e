"""The front door: from files to tables, from tables to a plan, and by the plan to recordings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io import sampling, summary
from crl.io.constants import find_constants, find_residues
from crl.io.dataset import Dataset
from crl.io.dropouts import flag_dropouts
from crl.io.files import File, find_files, short_names
from crl.io.formats import read_tables
from crl.io.formats.base import NoTable
from crl.io.formats.dataframe import from_frame
from crl.io.names import listed
from crl.io.notes import Kind, Notes, totals
from crl.io.plan import Layout, Plan, Reason
from crl.io.planning import Planner
from crl.io.sampling import Piece
from crl.io.table import MOST_NUMBERS, Table
from crl.io.trials import split_trials
from crl.validation import check_integer, check_positive

_LEAST_FRAMES = 6  # The longest lag that a fit may choose, and two steps.


def read(
    sources: Any,
    *,
    time: str | None = None,
    trial: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    inputs: str | Sequence[str] = (),
    objects: Mapping[str, Sequence[str]] | None = None,
    rate: float | None = None,
    file_rate: float | None = None,
    window: int | None = None,
    array: str | None = None,
    decimal: str | None = None,
    clock: str | None = None,
    missing: Sequence[float] | None = None,
    like: Dataset | None = None,
) -> Dataset:
    """Reads recordings in any of the formats of docs/recordings.md.

    Parameters
    ----------
    sources : a file, a folder, a glob or a DataFrame, or a list of them
    time, trial : column names
        By default they are known by their names, such as "time" and "trial".
    columns, inputs : column names or patterns
        What is modelled, by default every other column of numbers, and the known drives.
    objects : dict from names to columns
        Groups the columns, as many for each object.
    rate : float
        The frames a second to resample to. By default it is chosen from the signal.
    file_rate : float
        The rate of files without a time column.
    window : int
        Cuts recordings into windows of this many frames.
    array : str
        Which array of an NPZ, MAT or HDF5 file to read.
    decimal : "." or ","
    clock : "mm:ss" or "hh:mm"
        What times such as 12:30 mean, where the file leaves that open.
    missing : numbers
        Those that stand for a missing value. By default, placeholders such as -999 are recognised.
    like : Dataset
        Takes its columns and rate, so that a model fitted to it serves these recordings too.
    """

    def names(given: str | Sequence[str]) -> tuple[str, ...]:
        return (given,) if isinstance(given, str) else tuple(map(str, given))

    groups = tuple((name, names(members)) for name, members in (objects or {}).items())
    layout = Layout(
        time,
        names(trial),
        names(columns),
        names(inputs),
        groups,
        rate,
        file_rate,
        window,
        array,
        decimal,
        clock=clock,
    )
    if missing is not None:
        layout = replace(layout, missing=tuple(map(float, np.ravel(missing))))
    return read_dataset(sources, layout, None if like is None else like.plan)


def read_dataset(
    sources: Any, asked: Layout, earlier: Plan | None = None, least: int = _LEAST_FRAMES
) -> Dataset:
    """`least` is the number of frames below which a piece is of no use."""
    _check(asked)
    builder = _DatasetBuilder(Planner(asked, earlier))
    sources = list(sources) if isinstance(sources, list | tuple) else [sources]
    if sources and all(isinstance(source, pd.DataFrame) for source in sources):
        for n, frame in enumerate(sources):
            builder.add("table" + f"_{n}" * (len(sources) > 1), None, from_frame(f"DataFrame {n}", frame))
    elif sources and all(isinstance(source, str | os.PathLike) for source in sources):
        builder.add_files(find_files(sources, builder.notes))
    else:
        raise TypeError("sources must be paths, or DataFrames. Arrays go straight to an estimator's fit.")
    return builder.finish(least)


class _DatasetBuilder:
    """Takes one table after the other. With a known rate, it keeps nothing at a higher one."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.notes = planner, Notes()
        self.pieces: list[Piece] = []
        self.files: dict[str, Path | None] = {}
        self.rates: set[float] = set()
        self.timed: dict[bool, str] = {}  # A table that has a rate, and one that has none.
        self.numbers, self.computed = 0, False

    def add_files(self, files: list[File]) -> None:
        for file, stem in zip(files, short_names(files), strict=True):
            path, before = file.path, len(self.pieces)
            undo = self.planner.snapshot() if file.odd else None
            try:
                for table in read_tables(path, self.planner.asked.array, self.notes):
                    self.add(stem, path, table)
            except ValueError as error:
                if isinstance(error, NoTable) and not file.asked_for:
                    self.notes.add(Kind.OTHER_FILES, path.name)
                elif undo is not None and before:
                    del self.pieces[before:]
                    self.planner = undo
                    self.notes.add(Kind.UNLIKE_FILES, path.name, error=str(error))
                else:
                    raise

    def add(self, stem: str, path: Path | None, table: Table) -> None:
        planner = self.planner
        keys = planner.plan(table)
        layout = planner.layout
        for trial in split_trials(table, keys, layout, self.notes):
            name = ":".join(filter(None, [stem, table.part, trial.label]))
            self.files[name] = path
            if not trial.timed and layout.rate and planner.earlier is None:
                planner.layout = replace(layout, file_rate=layout.rate)  # --rate says what the file does not.
                trial = trial._replace(times=trial.times / layout.rate, timed=True)
            self.computed |= table.computed
            self.timed.setdefault(trial.timed, table.source)
            if layout.missing is None:
                flag_dropouts(name, trial.values, (*layout.columns, *layout.inputs), self.notes)
            for piece in sampling.regularise(name, trial, self.notes):
                self.rates.add(piece.rate)
                self.pieces.append(self._at_the_rate(piece, trial.timed, table.source))
                self.numbers += self.pieces[-1].values.size
            if self.numbers > MOST_NUMBERS:
                raise ValueError(
                    f"The files hold over {MOST_NUMBERS:,} numbers. Use fewer, or a lower --rate."
                )

    def finish(self, least: int) -> Dataset:
        planner = self.planner
        planner.check_that_tables_agree()
        if not self.pieces:
            said = summary.sentences(planner.columns.values(), self.notes)
            raise ValueError(" ".join(["Found no recording of two rows or more.", *said]))
        if planner.earlier is None:
            self._drop_constants(find_residues(self.pieces, planner.layout, planner.asked, self.computed))
        if planner.layout.rate is None:
            self._choose_rate()
        self._drop_short_pieces(least)
        if planner.earlier is None:
            self._drop_constants(find_constants(self.pieces, planner.layout))
        plan = Plan(
            planner.layout,
            tuple(planner.columns.values()),
            Reason.EARLIER_PLAN
            if planner.earlier
            else Reason.OPTION
            if planner.asked.rate
            else Reason.SIGNAL,
            (min(self.rates), max(self.rates)),
            totals(self.notes),
        )
        files = {piece.recording: self.files[piece.recording] for piece in self.pieces}
        return Dataset(plan, self.notes, self.pieces, files)

    def _at_the_rate(self, piece: Piece, timed: bool, source: str) -> Piece:
        layout = self.planner.layout
        if layout.rate is None:
            return piece
        if layout.timed and not timed:
            raise ValueError(f"{source} has no time column. Give its frames a second with --file-rate.")
        rate = layout.rate * (1 if layout.timed or not timed else piece.rate)
        if rate > 1.2 * piece.rate:
            self.notes.add(Kind.UPSAMPLED, piece.recording, len(piece.frames))
        return sampling.resample(piece, rate)

    def _choose_rate(self) -> None:
        if len(self.timed) > 1:
            raise ValueError(
                f"{self.timed[False]} has no time column, but {self.timed[True]} has a rate. Give the "
                "frames a second of the first with --file-rate."
            )
        layout = self.planner.layout
        moving = np.flatnonzero(~find_constants(self.pieces, layout)[: len(layout.columns)])
        rate = sampling.choose_rate(self.pieces, moving)
        self.planner.layout = replace(layout, rate=rate, timed=True in self.timed)
        self.pieces = [sampling.resample(piece, rate) for piece in self.pieces]

    def _drop_short_pieces(self, least: int) -> None:
        for piece in self.pieces:
            if len(piece.values) < least:
                self.notes.add(Kind.SHORT_PIECES, piece.recording, len(piece.frames), least=least)
        self.pieces = [piece for piece in self.pieces if len(piece.values) >= least]
        if not self.pieces:
            raise ValueError(
                f"No recording has {least} frames without a gap, at this rate. Record for longer."
            )

    def _drop_constants(self, constant: NDArray[np.bool_]) -> None:
        layout = self.planner.layout
        if constant[: len(layout.columns)].all():
            raise ValueError(f"None of the columns {listed(layout.columns, 8)} changes over time.")
        constant[: len(layout.columns)] &= not layout.objects  # Every object keeps all its features.
        if constant.any():
            self.planner.drop_constants(compress((*layout.columns, *layout.inputs), constant))
            self.pieces = [piece._replace(values=piece.values[:, ~constant]) for piece in self.pieces]


def _check(layout: Layout) -> None:
    for name in ("rate", "file_rate"):
        if getattr(layout, name) is not None:
            check_positive(name, getattr(layout, name))
    if layout.window is not None:
        check_integer("window", layout.window, minimum=_LEAST_FRAMES)
    if layout.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {layout.decimal!r}.')
    if layout.clock not in (None, "mm:ss", "hh:mm"):
        raise ValueError(f'clock must be "mm:ss" or "hh:mm", got {layout.clock!r}.')
    if not np.isfinite(layout.missing or ()).all():
        raise ValueError("missing takes finite numbers. NaN and infinity always count as missing.")
    if layout.objects and layout.columns:
        raise ValueError("The objects already say which columns to use. Leave out --columns.")

"""The front door: from any of the formats to what the estimators take."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl.io import sampling
from crl.io.dropouts import flag_dropouts
from crl.io.formats import File, find_files, from_frame, read_file
from crl.io.sampling import Piece
from crl.io.table import MOST_NUMBERS, Notes, Table, listed
from crl.io.trials import Layout, choose_columns, find_roles, split_trials
from crl.validation import Floats, check_integer, check_positive

_LEAST_FRAMES = 6  # The longest lag that a fit may choose, and two steps.


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Recordings at one rate, with the same columns. Print it to see what was read.

    Attributes
    ----------
    X : list of arrays, ``[time, column]`` or ``[time, object, feature]``
        A recording gives several where it was split at a gap or cut into windows.
    inputs : list of arrays, ``[time, input]``, or None
    groups : list of str
        The recording that each comes from.
    columns : tuple of str
    rate : float or None
        Frames a second, if the files say.
    notes : list of str
        What was repaired, left out or found suspect.
    """

    notes: list[str]
    _layout: Layout
    _pieces: list[Piece]
    _files: dict[str, Path | None]  # Of each recording.
    _summary: list[str]

    @property
    def X(self) -> list[Floats]:
        objects = len(self._layout.objects)
        parts = (values[:, : len(self.columns)] for _, values in self._windows())
        return [x.reshape(len(x), objects, -1) if objects else x for x in parts]

    @property
    def inputs(self) -> list[Floats] | None:
        return (
            [values[:, len(self.columns) :] for _, values in self._windows()] if self._layout.inputs else None
        )

    @property
    def groups(self) -> list[str]:
        return [name for name, _ in self._windows()]

    @property
    def columns(self) -> tuple[str, ...]:
        return self._layout.columns

    @property
    def rate(self) -> float | None:
        return self._layout.rate if self._layout.timed else None

    def statistics(self) -> pd.DataFrame:
        """Each column's lowest value, mean, highest value and spread, to hold against what you expect."""
        rows = np.concatenate([piece.values for piece in self._pieces])
        figures = {"lowest": rows.min(0), "mean": rows.mean(0), "highest": rows.max(0), "spread": rows.std(0)}
        return pd.DataFrame(figures, [*self.columns, *self._layout.inputs])

    def __repr__(self) -> str:
        return "\n".join([*self._summary, *(f"Note: {note}" for note in self.notes)])

    def _windows(self) -> Iterator[tuple[str, Floats]]:
        """The last window of a piece takes in what is left over."""
        size = self._layout.window
        for piece in self._pieces:
            cuts = range(size, len(piece.values) - size + 1, size) if size else []
            yield from ((piece.recording, part) for part in np.split(piece.values, cuts))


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
    like : Dataset
        Takes its columns and rate, so that a model fitted to it serves these recordings too.
    """

    def names(given: str | Sequence[str]) -> tuple[str, ...]:
        return (given,) if isinstance(given, str) else tuple(map(str, given))

    groups = tuple((name, names(members)) for name, members in (objects or {}).items())
    layout = Layout(
        time, names(trial), names(columns), names(inputs), groups, rate, file_rate, window, array, decimal
    )
    return load(sources, layout, None if like is None else like._layout)


def load(sources: Any, asked: Layout, like: Layout | None = None, least: int = _LEAST_FRAMES) -> Dataset:
    """`least` is the number of frames below which a piece is of no use."""
    _check(asked)
    if like is not None:
        own = {name: getattr(asked, name) for name in ("time", "trial", "file_rate", "array", "decimal")}
        asked = replace(like, window=None, **{name: value for name, value in own.items() if value})
    reading = _Reading(asked, like is not None)
    sources = list(sources) if isinstance(sources, list | tuple) else [sources]
    if sources and all(isinstance(source, pd.DataFrame) for source in sources):
        for n, frame in enumerate(sources):
            reading.add("table" + f"_{n}" * (len(sources) > 1), None, from_frame(f"DataFrame {n}", frame))
    elif sources and all(isinstance(source, str | os.PathLike) for source in sources):
        _add_files(reading, find_files(sources, reading.notes))
    else:
        raise TypeError("sources must be paths, or DataFrames. Arrays go straight to an estimator's fit.")
    return reading.finish(least)


class _Reading:
    """Takes one table after the other. With a known rate, it keeps nothing at a higher one."""

    def __init__(self, asked: Layout, settled: bool) -> None:
        self.asked, self.layout, self.settled, self.notes = asked, asked, settled, Notes()
        self.pieces: list[Piece] = []
        self.files: dict[str, Path | None] = {}
        self.rates: set[float] = set()
        self.timed: dict[bool, str] = {}
        self.roles: dict[str, dict[str, None]] = {"time": {}, "trial": {}}
        self.first, self.numbers = "", 0

    def add(self, stem: str, path: Path | None, table: Table) -> None:
        if not self.settled:
            self._settle(table)
        for trial in split_trials(table, self.layout, self.notes):
            name = ":".join(filter(None, [stem, table.part, trial.label]))
            self.files[name] = path
            if not trial.timed and self.asked.rate and not self.settled:
                self.layout = replace(self.layout, file_rate=self.asked.rate)
                trial = trial._replace(times=trial.times / self.asked.rate, timed=True)
            self.timed.setdefault(trial.timed, table.source)
            flag_dropouts(name, trial.values, (*self.layout.columns, *self.layout.inputs), self.notes)
            for piece in sampling.regularise(name, trial, self.notes):
                self.rates.add(piece.rate)
                self.pieces.append(self._at_the_rate(piece, trial.timed, table.source))
                self.numbers += self.pieces[-1].values.size
            if self.numbers > MOST_NUMBERS:
                raise ValueError(
                    f"The files hold over {MOST_NUMBERS:,} numbers. Use fewer, or a lower --rate."
                )

    def _settle(self, table: Table) -> None:
        roles = find_roles(table, self.asked)
        self.roles["trial"] |= dict.fromkeys(table.names[n] for n in roles.trial)
        self.roles["time"] |= dict.fromkeys([] if roles.time is None else [table.names[roles.time]])
        if not self.first:
            self.first, self.layout = table.source, choose_columns(table, self.asked, self.notes)
            if self.asked.time is not None:
                table.require(self.asked.time, "Check --time.")
            for name in self.asked.trial:
                table.require(name, "Check --trial.")
        elif table.source != self.first:
            known = {table.find(name) for name in (*self.layout.columns, *self.layout.inputs)}
            if len(known | roles.ignored) < len(table.names) and not (
                self.asked.columns or self.asked.objects
            ):
                for name in choose_columns(table, self.asked, self.notes).columns:
                    if table.find(name) not in known:
                        self.notes.add(f"Left out columns that {self.first} lacks", name)

    def _at_the_rate(self, piece: Piece, timed: bool, source: str) -> Piece:
        if self.layout.rate is None:
            return piece
        if self.layout.timed and not timed:
            raise ValueError(f"{source} has no time column. Give its frames a second with --file-rate.")
        rate = self.layout.rate * (1 if self.layout.timed or not timed else piece.rate)
        if rate > 1.2 * piece.rate:
            self.notes.add("Interpolated to a higher rate than was recorded", piece.recording)
        return sampling.resample(piece, rate)

    def finish(self, least: int) -> Dataset:
        if not self.pieces:
            raise ValueError(" ".join(["Found no recording of two rows or more.", *self.notes.lines()]))
        layout = self.layout
        if layout.rate is None:
            if len(self.timed) > 1:
                raise ValueError(
                    f"{self.timed[False]} has no time column, but {self.timed[True]} has a rate. Give the "
                    "frames a second of the first with --file-rate."
                )
            rate = sampling.choose_rate(self.pieces, len(layout.columns))
            layout = replace(layout, rate=rate, timed=True in self.timed)
            self.pieces = [sampling.resample(piece, rate) for piece in self.pieces]
        for piece in self.pieces:
            if len(piece.values) < least:
                self.notes.add(f"Left out stretches of under {least} frames", piece.recording)
        if not (pieces := [piece for piece in self.pieces if len(piece.values) >= least]):
            raise ValueError(
                f"No recording has {least} frames without a gap, at this rate. Record for longer."
            )
        if not self.settled:
            layout, pieces = _without_constants(layout, pieces, self.notes)
        files = {piece.recording: self.files[piece.recording] for piece in pieces}
        return Dataset(self.notes.lines(), layout, pieces, files, self._describe(layout, pieces))

    def _describe(self, layout: Layout, pieces: list[Piece]) -> list[str]:
        lengths: Counter[str] = Counter()
        for piece in pieces:
            lengths[piece.recording] += len(piece.values)
        rate = f"{layout.rate:.4g} frames a second, from {_span([*self.rates], '.4g')} in the files"
        if not layout.timed:
            rate = "not stated" + f", and {1 / (layout.rate or 1):.4g} rows make a frame" * (layout.rate != 1)
        lines = {
            "Recordings": f"{len(lengths):,} ({listed(list(lengths), 8)})",
            "Frames": f"{_span([*lengths.values()], ',')} a recording",
            "Rate": rate,
            "Columns": f"{len(layout.columns)} ({listed(layout.columns, 16)})",
            "Objects": listed([name for name, _ in layout.objects], 16),
            "Inputs": listed(layout.inputs, 16),
            "Time column": listed(list(self.roles["time"]), 4),
            "Trial column": listed(list(self.roles["trial"]), 4),
        }
        return [f"{label}: {text}" for label, text in lines.items() if text]


def _check(layout: Layout) -> None:
    for name in ("rate", "file_rate"):
        if getattr(layout, name) is not None:
            check_positive(name, getattr(layout, name))
    if layout.window is not None:
        check_integer("window", layout.window, minimum=_LEAST_FRAMES)
    if layout.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {layout.decimal!r}.')
    if layout.objects and layout.columns:
        raise ValueError("The objects already say which columns to use. Leave out --columns.")


def _add_files(reading: _Reading, files: list[File]) -> None:
    stems, names = (Counter(getattr(file.path, part) for file in files) for part in ("stem", "name"))
    for file in files:
        path, before = file.path, len(reading.pieces)
        stem = path.stem if stems[path.stem] == 1 else path.name if names[path.name] == 1 else path.as_posix()
        try:
            for table in read_file(file, reading.asked.array, reading.notes):
                reading.add(stem, path, table)
        except ValueError as error:
            if not file.odd or not before:
                raise
            del reading.pieces[before:]
            reading.notes.add("Skipped a file that is unlike the others in its folder", str(error))


def _without_constants(layout: Layout, pieces: list[Piece], notes: Notes) -> tuple[Layout, list[Piece]]:
    """A column that only differs between recordings is a label, which would give the answer away."""
    names, count = (*layout.columns, *layout.inputs), len(layout.columns)
    high, low = (np.array([extreme(piece.values, 0) for piece in pieces]) for extreme in (np.max, np.min))
    change = np.concatenate([(high - low).max(0)[:count], (high.max(0) - low.min(0))[count:]])
    keep = change > np.maximum(
        1e-12 * np.abs(high).max(0), 1e-12 * np.median(change[change > 0].tolist() or [0])
    )
    if not keep[:count].any():
        raise ValueError(f"None of the columns {listed(layout.columns, 8)} changes over time.")
    keep[:count] |= bool(layout.objects)
    for name in np.array(names)[~keep]:
        notes.add("Left out constant columns", str(name))
    kept = [name for name, wanted in zip(names, keep, strict=True) if wanted]
    layout = replace(
        layout, columns=tuple(kept[: keep[:count].sum()]), inputs=tuple(kept[keep[:count].sum() :])
    )
    return layout, pieces if keep.all() else [
        piece._replace(values=piece.values[:, keep]) for piece in pieces
    ]


def _span(values: list[Any], spelling: str) -> str:
    return " to ".join(dict.fromkeys(format(value, spelling) for value in (min(values), max(values))))

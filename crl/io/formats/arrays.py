"""Turns the arrays of an NPY, NPZ, MAT or HDF5 file into tables, a batch of trials at a time.

Every shape is checked against the limits before its array is loaded.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from crl.io.formats.base import Found
from crl.io.formats.choosing import Catalogue, Choice, joined
from crl.io.formats.stored import INPUTS, NAMES, RATE, STAMPS, TIME, Contents, Stored, decoded
from crl.io.names import made_up_names
from crl.io.notes import Kind, Notes
from crl.io.plan import Layout
from crl.io.table import MOST_NUMBERS, Table, check_size
from crl.io.vocabulary import Naming, time_naming

_NUMBERS_A_BATCH = 1 << 20


def tables_of_arrays(path: Path, contents: Contents, key: str | None, notes: Notes) -> Iterator[Found]:
    catalogue = Catalogue(path, contents)
    chosen = catalogue.choose(key)
    in_folder = Counter(choice.folder for choice in chosen if not choice.cell)
    used: set[Stored] = set()
    readers = []
    for choice in chosen:
        part = choice.path if choice.cell or in_folder[choice.folder] > 1 else choice.folder
        readers.append(_Reader(catalogue, choice, part if len(chosen) > 1 else "", used))
    yield from _tables(path, readers)
    for name, array in contents.items():
        if any(cell in used for cell in array.cells.values()):
            left = [joined(name, number) for number, cell in array.cells.items() if cell not in used]
        else:
            left = [] if array in used else [name]
        for each in left:
            notes.add(Kind.UNUSED_ARRAYS, each)


def tables_of_array(path: Path, array: Stored) -> Iterator[Found]:
    return _tables(path, [_Reader(Catalogue(path, {}), Choice("", "", {"": array}), "", set())])


def _tables(path: Path, readers: list["_Reader"]) -> Iterator[Found]:
    yield partial(_check_total, path, readers)
    for reader in readers:
        yield from reader.tables()


def _check_total(path: Path, readers: list["_Reader"], layout: Layout) -> None:
    if sum(reader.numbers_kept(layout) for reader in readers) > MOST_NUMBERS:
        raise ValueError(
            f"{path} holds more than {MOST_NUMBERS:,} numbers. Use a part of it, or a lower --rate."
        )


class _Reader:
    """Reads one choice. It adds the arrays that it takes to `used`."""

    def __init__(self, catalogue: Catalogue, choice: Choice, part: str, used: set[Stored]) -> None:
        self.catalogue, self.choice, self.part, self.used = catalogue, choice, part, used
        self.source = f"{catalogue.path}, {choice.path}" if choice.path else str(catalogue.path)
        used.update(choice.arrays.values())

    def numbers_kept(self, layout: Layout) -> float:
        """With --rate, trials are thinned as they come. How much is not known ahead if they have times."""
        declared = sum(array.size for array in self.choice.arrays.values())
        if layout.rate is None:
            return declared
        if any(self.catalogue.beside(self.choice, TIME)):
            return 0
        own = (self._rate() or layout.file_rate or layout.rate) if layout.timed else 1
        return declared * min(1, layout.rate / own)

    def tables(self) -> Iterator[Table]:
        array = self.choice.first
        if self.choice.are_columns:
            yield self._from_vectors()
        elif array.dtype.names and array.size in array.shape:
            yield self._from_records(array)
        elif array.dtype.kind in "biuf" and 1 <= len(array.shape) <= 4 and array.size:
            turned = Stored(array.shape[::-1], array.dtype, lambda: array.load().T)
            yield from self._from_numbers(turned if self.catalogue.has_time_last(self.choice) else array)
        else:
            raise ValueError(
                f"{self.source} holds {array.dtype} of shape {list(array.shape)}. It needs real numbers, as "
                "[time, column], [trial, time, column] or [trial, time, object, feature]."
            )

    def _from_vectors(self) -> Table:
        vectors, steps = dict(self.choice.arrays), self.choice.first.size
        timed = any(time_naming(name) >= Naming.LETTER for name in vectors)
        if not timed and (time := self._take(TIME, lambda each: each.shape == (steps,))):
            vectors["time"] = time
        check_size(self.source, steps, len(vectors))
        stated = [each.attributes[n] for each in vectors.values() for n in RATE if n in each.attributes]
        if len(rates := set(map(self._as_rate, stated))) > 1:
            raise ValueError(f"{self.source} holds vectors of different rates. Choose one with --array.")
        names = [_with_unit(name, each) for name, each in vectors.items()]
        columns = [decoded(each.load().ravel()) for each in vectors.values()]
        return Table(self.source, names, columns, self.part, rate=rates.pop() if rates else self._rate())

    def _from_records(self, array: Stored) -> Table:
        widths = [math.prod(array.dtype[name].shape) for name in array.dtype.names or ()]
        check_size(self.source, array.size, sum(widths))
        columns = dict(_fields(array.load().ravel(), ""))
        return Table(self.source, list(columns), list(columns.values()), self.part, rate=self._rate())

    def _from_numbers(self, array: Stored) -> Iterator[Table]:
        shape, rate = array.shape, self._rate()
        leading = shape[: 1 + (len(shape) > 2)]
        steps, width = leading[-1], math.prod(shape[len(leading) :])
        check_size(self.source, steps, width)
        names, named = self._column_names(shape, width)
        objects = [names[n : n + shape[3]] for n in range(0, width, shape[3])] if len(shape) == 4 else []
        parts = [array]
        if inputs := self._along(INPUTS, shape, leading):
            count = inputs.size // math.prod(leading)
            check_size(self.source, steps, width + count)
            parts, names = [*parts, inputs], [*names, *(f"input_{n}" for n in range(count))]
        if time := self._along(TIME, shape, leading):
            parts, names, named = [*parts, time], [*names, _with_unit("time", time)], True
        if len(leading) == 1:
            columns = [column for each in parts for column in np.array(each.load()).reshape(steps, -1).T]
            yield Table(self.source, names, list(map(decoded, columns)), self.part, rate=rate, named=named)
            return
        size = array.chunk * max(1, _NUMBERS_A_BATCH // (array.chunk * steps * width))
        check_size(self.source, steps * (min(size, shape[0]) if array.rows else shape[0]), width)
        readers = [each.rows or each.load().__getitem__ for each in parts]
        for first in range(0, shape[0], size):
            trials = np.arange(first, min(first + size, shape[0])).repeat(steps)
            blocks = [np.array(rows(slice(first, first + size))).reshape(len(trials), -1) for rows in readers]
            columns = [decoded(column) for block in blocks for column in block.T]
            yield Table(self.source, names, columns, self.part, trials=trials, rate=rate, objects=objects)

    def _along(
        self, names: tuple[str, ...], shape: tuple[int, ...], leading: tuple[int, ...]
    ) -> Stored | None:
        """The times or the inputs, with `leading` as their first axes. One vector serves every trial."""

        def fits(each: Stored) -> bool:
            whole = each.shape[: len(leading)] == leading and (
                names == INPUTS or each.size == math.prod(leading)
            )
            return whole or (each.is_vector and each.size == leading[-1])

        for each, own in self.catalogue.beside(self.choice, names):
            if fits(each):
                self.used.add(each)
                if each.shape[: len(leading)] == leading:
                    return each
                shared = np.broadcast_to(each.load().ravel(), leading)
                return replace(each, shape=leading, load=shared.view, rows=shared.__getitem__)
            if own and each.size > 1 and each not in dict(self.catalogue.beside(self.choice, STAMPS)):
                raise ValueError(
                    f"{self.source} has shape {list(shape)}, but its {names[0]} has {list(each.shape)}. "
                    "Save one for each frame, or choose another array with --array."
                )
        return None

    def _column_names(self, shape: tuple[int, ...], width: int) -> tuple[list[str], bool]:
        if given := self._take(NAMES, lambda each: each.size == width):
            names = [str(name).strip() for name in decoded(given.load().ravel())]
            if len(set(names)) < width:
                raise ValueError(f"{self.source}: two of the columns' names are the same. Rename one.")
            return names, True
        if len(shape) == 4:
            return [f"object_{n}.{feature}" for n in range(shape[2]) for feature in range(shape[3])], False
        return made_up_names(width), False

    def _rate(self) -> float | None:
        """An array of that name which is as long as the recording is a signal, such as a heart rate."""
        shape = self.choice.first.shape
        given = self._take(RATE, lambda each: each.size == 1 or shape[len(shape) > 2] not in each.shape)
        return self._as_rate(given) if given else None

    def _as_rate(self, given: Stored) -> float:
        check_size(self.source, given.size, 1)
        try:
            rate = float(np.unique(given.load()).item())
        except (TypeError, ValueError):
            rate = math.nan
        if not 0 < rate < math.inf:
            raise ValueError(f"{self.source}: its rate must be one positive number, the frames a second.")
        return rate

    def _take(self, names: tuple[str, ...], fits: Callable[[Stored], bool]) -> Stored | None:
        found = next((each for each, _ in self.catalogue.beside(self.choice, names) if fits(each)), None)
        self.used.update([found] if found else [])
        return found


def _fields(records: np.ndarray, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name in records.dtype.names or ():
        values = np.array(records[name])
        if values.dtype.names:
            yield from _fields(values, f"{prefix}{name}.")
        elif values.ndim > 1:
            yield from (
                (f"{prefix}{name}_{n}", each) for n, each in enumerate(values.reshape(len(values), -1).T)
            )
        else:
            yield prefix + name, decoded(values)


def _with_unit(name: str, array: Stored) -> str:
    """The time's unit reaches the later stages in its name, as it does from a table's header."""
    full = f"{name} ({array.unit})"
    return full if array.unit and name.casefold() in TIME and time_naming(full) == Naming.PLAIN else name

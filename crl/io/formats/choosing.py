"""Decides which arrays of an NPZ, MAT or HDF5 file are recordings, and what describes each of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from crl.io.formats.stored import COMPANIONS, INPUTS, NAMES, RATE, TIME, Contents, Stored
from crl.io.names import listed

_MAIN = ("states", "observations", "values", "data", "trajectories", "X")
_TRIAL = re.compile(r"(trial|run|episode|session|subject|recording|trajectory)[ _-]?\d+", re.IGNORECASE)


class Choice(NamedTuple):
    """One array of recordings, or else vectors that are the columns of one recording."""

    folder: str
    name: str
    arrays: Contents
    cell: str = ""  # Its number, if `name` is a cell array.
    are_columns: bool = False

    @property
    def path(self) -> str:
        return joined(self.folder, self.name, self.cell)

    @property
    def first(self) -> Stored:
        return next(iter(self.arrays.values()))


class Catalogue:
    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self.contents = path, contents
        self.folders: dict[str, Contents] = {}
        self._companions: dict[tuple[str, str], Stored] = {}
        for place, array in contents.items():
            folder, _, name = place.rpartition("/")
            self.folders.setdefault(folder, {})[name] = array
            # t comes before T, which may also be a table.
            if not array.dtype.names and (
                name in COMPANIONS or (folder, name.casefold()) not in self._companions
            ):
                self._companions[folder, name.casefold()] = array

    def choose(self, key: str | None) -> list[Choice]:
        """`key` is --array."""
        if not (chosen := self._unasked(list(self.folders)) if key is None else self._asked(key)):
            wanted = "array of real numbers" if key is None else f"array {key!r}"
            has = listed(list(self.contents), 12) or "nothing usable"
            raise ValueError(f"{self.path} has no {wanted}. It has: {has}.")
        return chosen

    def beside(self, choice: Choice, names: Sequence[str]) -> Iterator[tuple[Stored, bool]]:
        """The arrays of these names, the nearest first, and whether each can only be meant for this choice.

        An array's own attributes come first. A folder's arrays also serve the folders inside it.
        """
        if not choice.are_columns:
            yield from ((choice.first.attributes[n], True) for n in names if n in choice.first.attributes)
        for folder in _lineage(choice.folder):
            for array in filter(None, (self._companions.get((folder, name)) for name in names)):
                own = folder == choice.folder
                if own and choice.cell in array.cells:
                    yield array.cells[choice.cell], True
                elif not array.cells and array not in choice.arrays.values():
                    yield array, own and not choice.cell

    def has_time_last(self, choice: Choice) -> bool:
        """Whether the times or the names beside an array show it to be [column, time]."""
        if len(shape := choice.first.shape) != 2 or shape[0] >= shape[1]:
            return False
        times, names = (
            next((each.size for each, _ in self.beside(choice, kind) if each.is_vector), None)
            for kind in (TIME, NAMES)
        )
        return times == shape[1] or (names == shape[0] and times != shape[0])

    def _form(self, choice: Choice) -> tuple[int, ...] | None:
        """The shape of a frame, or None if the columns have names."""
        if choice.are_columns or choice.first.dtype.names or any(self.beside(choice, NAMES)):
            return None
        shape = choice.first.shape
        return shape[:1] if self.has_time_last(choice) else shape[1 + (len(shape) > 2) :] or (1,)

    def _asked(self, key: str) -> list[Choice]:
        """MATLAB's users write a struct's field as s.data."""
        for wanted in (key.strip("/"), key.replace(".", "/")):
            if named := [
                choice
                for folder, arrays in self.folders.items()
                for name, array in arrays.items()
                for choice in _choices(folder, name, array)
                if wanted in (name, joined(folder, name), choice.path)
            ]:
                return named
            if inside := [folder for folder in self.folders if wanted in _lineage(folder)]:
                return self._unasked(inside, wanted)
        return []

    def _unasked(self, folders: list[str], asked: str | None = None) -> list[Choice]:
        found = {folder: _in_folder(folder, self.folders[folder], folder == asked) for folder in folders}
        chosen = [choice for choices, _ in found.values() for choice in choices]
        if mains := [choice for choice in chosen if _is_main(choice.name)]:
            # What lies below such an array, or has other columns, describes it: a calibration, say.
            homes, forms = {main.folder for main in mains}, set(map(self._form, mains))
            chosen = [
                choice
                for choice in chosen
                if _is_main(choice.name)
                or (
                    self._form(choice) in forms
                    and found[choice.folder][1]
                    and homes.isdisjoint(_lineage(choice.folder))
                )
            ]
        # So does an array with one row for each of the recordings below it, such as their masses.
        below = Counter(folder for each in chosen for folder in _lineage(each.folder)[not each.cell :])
        chosen = [
            choice
            for choice in chosen
            if choice.cell
            or _is_main(choice.name)
            or choice.first.shape[0] != below[choice.folder]
            or len(choice.first.shape) > 2
        ]
        clear = all(choice.cell or found[choice.folder][1] for choice in chosen)
        if not clear or len(set(map(self._form, chosen))) > 1:
            shapes = {
                joined(choice.folder, name, choice.cell): list(array.shape)
                for choice in chosen
                for name, array in choice.arrays.items()
            }
            several = listed([f"{name} {shape}" for name, shape in shapes.items()], 12)
            raise ValueError(f"{self.path} holds several arrays: {several}. Choose one with --array.")
        return chosen


def _in_folder(folder: str, arrays: Contents, asked: bool) -> tuple[list[Choice], bool]:
    """What may be a recording, and whether it is clear that all of that is."""
    free = {
        name: array
        for name, array in arrays.items()
        if name.casefold() not in (*TIME, *INPUTS, *NAMES) or array.dtype.names
    }
    every = [
        choice
        for name, array in free.items()
        for choice in _choices(folder, name, array)
        if choice.first.holds_numbers and not (choice.cell and name.casefold() in RATE)
    ]
    cells, plain = [each for each in every if each.cell], [each for each in every if not each.cell]
    tables = [each for each in plain if len(each.first.shape) > 1 or each.first.dtype.names]
    if main := next((each.name for each in tables + cells if _is_main(each.name)), None):
        return [each for each in every if each.name == main], True
    if not plain or _are_numbered(tables):
        return cells + tables, True
    if not all(each.first.is_vector for each in plain):
        return cells + plain if not asked else cells + tables, asked
    lengths = {each.first.size for each in plain}
    trials = len(plain) > 1 and all(_TRIAL.fullmatch(each.name) for each in plain)
    if trials or (len(lengths) > 1 and (asked or _are_numbered(plain))):
        return cells + plain, True
    lengths = {a.size for name, a in arrays.items() if name.casefold() in TIME} & lengths or lengths
    if len(lengths) > 1:
        mains = [each for each in plain if _is_main(each.name)]
        return cells + (mains[:1] or plain), bool(mains)
    columns = {
        name: array
        for name, array in arrays.items()
        if array.is_vector and array.size in lengths and not array.cells and name.casefold() not in NAMES
    }
    return [*cells, Choice(folder, "", columns, are_columns=True)], True


def _choices(folder: str, name: str, array: Stored) -> list[Choice]:
    if not array.cells:
        return [Choice(folder, name, {name: array})]
    return [Choice(folder, name, {name: cell}, n) for n, cell in array.cells.items() if cell.holds_numbers]


def _is_main(name: str) -> bool:
    return name in _MAIN or name.casefold() in _MAIN


def _are_numbered(choices: list[Choice]) -> bool:
    return len({(choice.name.rstrip("0123456789"), choice.first.shape[1:]) for choice in choices}) == 1


def _lineage(folder: str) -> list[str]:
    """The folder, and those that hold it."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:n]) for n in range(len(parts), -1, -1)]


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))

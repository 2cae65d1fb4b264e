"""Turns the named arrays of an NPY, NPZ, MAT or HDF5 file into tables, a batch of trials at a time."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from crl.io.names import listed, made_up_names
from crl.io.notes import Kind, Notes
from crl.io.table import Table, check_size

_NUMBERS_A_BATCH = 1 << 20
_MAIN = ("states", "observations", "values", "data", "trajectories", "X")
_TIME, RATE, NAMES = ("time", "times", "t"), ("rate", "fs", "sampling_rate"), ("columns", "names")


def tables_of_arrays(path: Path, arrays: Mapping[str, Any], key: str | None, notes: Notes) -> Iterator[Table]:
    folders: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        folder, _, own = name.rpartition("/")
        folders.setdefault(folder, {})[own] = array
    shared = {name: array for name, array in folders.get("", {}).items() if name.casefold() in RATE + NAMES}
    chosen = [(folder, name) for folder in folders for name in _choose(path, folder, folders[folder], key)]
    if not chosen:
        wanted = "array of numbers" if key is None else f"array {key!r}"
        raise ValueError(f"{path} has no {wanted}. It has: {listed(list(arrays), 12) or 'nothing usable'}.")
    for folder, name in chosen:
        beside = {own.casefold(): array for own, array in (shared | folders[folder]).items() if own != name}
        several = sum(other == folder for other, _ in chosen) > 1
        part = "/".join(filter(None, [folder, name if several else ""])) if len(chosen) > 1 else ""
        source = f"{path}, {'/'.join(filter(None, [folder, name]))}".rstrip(", ")
        if name:
            yield from tables_of_array(source, part, folders[folder][name], beside)
        else:
            vectors = {own: array for own, array in folders[folder].items() if _is_vector(own, array)}
            check_size(source, max(map(len, vectors.values())), len(vectors))
            yield Table(
                source, list(vectors), [a[()] for a in vectors.values()], part, rate=_rate(source, beside)
            )
    used = {f"{folder}/{name}".lstrip("/") for folder, name in chosen}
    for name, array in arrays.items():
        known = name.rpartition("/")[2].casefold() in (*_TIME, *RATE, *NAMES, "inputs")
        if name not in used and array.ndim > 1 and not known:
            notes.add(Kind.UNUSED_ARRAYS, name.rpartition("/")[2])


def _choose(path: Path, folder: str, arrays: Mapping[str, Any], key: str | None) -> list[str]:
    """The arrays that are recordings. An empty name stands for the vectors, as the columns of one."""
    if key is not None:
        return [name for name in arrays if key in (name, f"{folder}/{name}") or key == folder]
    numeric = {name: a for name, a in arrays.items() if a.dtype.kind in "biufV" and a.size > 1}
    numeric = {name: a for name, a in numeric.items() if name.casefold() not in (*_TIME, "inputs")}
    tables = [name for name, array in numeric.items() if array.ndim > 1 or array.dtype.names]
    if main := [name for name in tables if name in _MAIN or name.casefold() in _MAIN]:
        return main[:1]
    stems = {name.rstrip("0123456789") for name in tables}
    if len(stems) == 1 and len({numeric[name].shape[1:] for name in tables}) == 1:
        return tables
    if not tables and len({len(array) for name, array in arrays.items() if _is_vector(name, array)}) <= 1:
        return [""] if numeric else []
    shapes = [f"{name} {list(array.shape)}" for name, array in numeric.items()]
    raise ValueError(f"{path} holds several arrays: {listed(shapes, 12)}. Choose one with --array.")


def _is_vector(name: str, array: Any) -> bool:
    return array.ndim == 1 and array.size > 1 and name.casefold() not in NAMES


def _rate(source: str, beside: Mapping[str, Any]) -> float | None:
    for name in RATE:
        if name in beside:
            value = np.ravel(beside[name][()]) if beside[name].size == 1 else np.zeros(1)
            if value.dtype.kind not in "iuf" or not 0 < value[0] < np.inf:
                raise ValueError(f"{source}: {name!r} must be one positive number, the frames a second.")
            return float(value[0])
    return None


def tables_of_array(source: str, part: str, array: Any, beside: Mapping[str, Any]) -> Iterator[Table]:
    shape, rate = tuple(array.shape), _rate(source, beside)
    if array.dtype.names and array.ndim == 1 and all(array.dtype[n].ndim == 0 for n in array.dtype.names):
        check_size(source, len(array), len(array.dtype.names))
        yield Table(source, array.dtype.names, [array[name] for name in array.dtype.names], part, rate=rate)
        return
    if array.dtype.kind not in "biuf" or not 1 <= len(shape) <= 4 or 0 in shape:
        raise ValueError(
            f"{source} holds {array.dtype} of shape {list(shape)}. It needs real numbers, as [time, column], "
            "[trial, time, column] or [trial, time, object, feature]."
        )
    leading = shape[: 1 + (len(shape) > 2)]
    steps, width = leading[-1], math.prod(shape[len(leading) :])
    check_size(source, steps, width)
    names, named = _column_names(source, shape, width, beside)
    objects = [names[n : n + shape[3]] for n in range(0, width, shape[3])] if len(shape) == 4 else []
    parts, time = [array], next((beside[name] for name in _TIME if name in beside), None)
    for name, other in (("inputs", beside.get("inputs")), ("time", time)):
        if (
            other is not None
            and tuple(other.shape) != (steps,)
            and tuple(other.shape[: len(leading)]) != leading
        ):
            raise ValueError(f"{source} has shape {list(shape)}, but its {name} have {list(other.shape)}.")
        if other is not None:
            parts.append(np.broadcast_to(other[()], leading) if other.ndim == 1 else other)
            count = math.prod(parts[-1].shape[len(leading) :])
            names = [*names, *(["time"] if name == "time" else [f"input_{n}" for n in range(count)])]
    if len(leading) == 1:
        columns = [column for each in parts for column in np.array(each).reshape(steps, -1).T]
        yield Table(source, names, columns, part, rate=rate, named=named or time is not None)
        return
    size = max(1, _NUMBERS_A_BATCH // (steps * width))
    for first in range(0, shape[0], size):
        trials = np.arange(first, min(first + size, shape[0])).repeat(steps)
        blocks = [np.array(each[first : first + size]).reshape(len(trials), -1) for each in parts]
        yield Table(
            source, names, [c for block in blocks for c in block.T], part, None, trials, rate, objects
        )


def _column_names(
    source: str, shape: tuple[int, ...], width: int, beside: Mapping[str, Any]
) -> tuple[list[str], bool]:
    for key in NAMES:
        if key in beside and beside[key].size == width:
            names = [
                (x.decode() if isinstance(x, bytes) else str(x)).strip() for x in np.ravel(beside[key][()])
            ]
            if len(set(names)) < width:
                raise ValueError(f"{source}: two of the {key} are the same. Rename one.")
            return names, True
    if len(shape) == 4:
        return [f"object_{n}.{feature}" for n in range(shape[2]) for feature in range(shape[3])], False
    return made_up_names(width), False

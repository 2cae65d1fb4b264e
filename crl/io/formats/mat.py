"""MATLAB's files. SciPy reads those before version 7.3, and mat73.py the later ones, which are HDF5.

Both give a tree: a dictionary for a struct, a list for a cell or struct array, and `Stored` for an array.
"""

import math
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl.io.formats.arrays import tables_of_arrays
from crl.io.formats.base import MOST_UNPACKED, Format, Found, Head
from crl.io.formats.choosing import joined
from crl.io.formats.stored import Stored, in_memory, unreadable
from crl.io.notes import Kind, Notes
from crl.io.table import check_size

OBJECT = unreadable()  # A table, a string or a date. Their encoding is undocumented, and mat-io knows it.
_OBJECT_MARK = 0xDD000000  # It starts the reference that is left where an object could not be decoded.
_COMPRESSED = 15  # The type of a variable that is packed with zlib.
_FOR_OBJECTS = "MATLAB tables, strings and dates need `pip install mat-io`"


def read_mat(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    from scipy.io import loadmat

    # SciPy calls every object None, and warns of the second one.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        check_size(str(path), _declared_numbers(file), 1)
        if _declared_bytes(file) > MOST_UNPACKED:
            raise ValueError(f"{path} unpacks to more than 2 GiB. Save it with -v7.3, or save a part of it.")
        loaded = loadmat(file)
    variables = {name: _tree(value) for name, value in loaded.items() if not name.startswith("__")}
    return tables_of_variables(path, variables, key, notes)


def _declared_numbers(file: Any) -> int:
    from scipy.io import whosmat

    try:
        return sum(math.prod(shape) for _, shape, kind in whosmat(file) if kind != "sparse")
    except TypeError:  # SciPy cannot list a file with objects, which declare no shape.
        return 0


def _declared_bytes(file: Any) -> int:
    """A cell or a struct declares no shape of what it holds, but each variable begins with its length."""
    file.seek(126)
    order, total = {b"IM": "<", b"MI": ">"}.get(file.read(2)), 0
    while order and len(tag := file.read(8)) == 8:
        kind, length = struct.unpack(f"{order}II", tag)
        end = file.tell() + length
        if kind == _COMPRESSED:
            tag = zlib.decompressobj().decompress(file.read(min(length, 1024)), 8).ljust(8, b"\0")
        total += struct.unpack(f"{order}II", tag)[1]
        file.seek(end)
    file.seek(0)
    return total


def tables_of_variables(
    path: Path, variables: dict[str, Any], key: str | None, notes: Notes
) -> Iterator[Found]:
    holders = [name for name, tree in variables.items() if OBJECT in _leaves(tree)]
    if holders and find_spec("matio"):
        variables = {name: tree for name, tree in variables.items() if name not in holders}
        variables |= _with_objects(path, set(variables))
    contents = dict(_flatten("", variables))
    objects = [name for name, array in contents.items() if array is OBJECT]
    for name in objects:
        del contents[name]
        notes.add(Kind.UNUSED_ARRAYS, f"{name} ({_FOR_OBJECTS})")
    if objects and not any(leaf.holds_numbers for leaf in _leaves(variables)):
        raise ValueError(f"{path} has no plain array of numbers. {_FOR_OBJECTS}.")
    return tables_of_arrays(path, contents, key, notes)


def _with_objects(path: Path, known: set[str]) -> dict[str, Any]:
    """SciPy does not know the names of objects, so they are those that it did not find."""
    import matio

    with warnings.catch_warnings(action="ignore"):  # What it cannot decode is counted as left out.
        wanted = [name for name in matio.whosmat(path) if name not in known and not name.startswith("__")]
        loaded = matio.load_from_mat(path, variable_names=list(wanted))
    return {name: _tree(loaded.get(name)) for name in wanted}


def _tree(value: Any) -> Any:
    from scipy.io.matlab import MatlabFunction, MatlabOpaque
    from scipy.sparse import issparse

    if isinstance(value, MatlabOpaque):
        return OBJECT
    if isinstance(value, pd.DataFrame):
        return _records(value)
    if issparse(value):
        return as_matlab_array(value.shape, value.dtype, value.toarray)
    if not isinstance(value, np.ndarray) or isinstance(value, MatlabFunction):
        return unreadable()
    if value.dtype == np.uint32 and value.size and value.flat[0] == _OBJECT_MARK:
        return unreadable()
    if "EnumerationInstanceTag" in (value.dtype.names or ()):
        return unreadable()
    if names := value.dtype.names:
        structs = [{name: _tree(each[name]) for name in names} for each in value.flat]
        return structs[0] if len(structs) == 1 else structs
    if value.dtype.kind == "O":
        return [_tree(cell) for cell in value.flat]
    if value.dtype.kind in "UT":
        return in_memory(value.ravel().tolist() or [""])
    return as_matlab_array(value.shape, value.dtype, value.view)


def _records(table: pd.DataFrame) -> Stored:
    if isinstance(table.index, pd.DatetimeIndex | pd.TimedeltaIndex):
        table = table.reset_index()
    return in_memory(table.to_records(index=False)) if table.size else unreadable()


def as_matlab_array(shape: tuple[int, ...], dtype: np.dtype, load: Callable[[], np.ndarray]) -> Stored:
    """MATLAB has no vectors, only single rows and columns."""
    if len(shape) == 2 and 1 in shape:
        return Stored((math.prod(shape),), dtype, lambda: load().ravel())
    return Stored(shape, dtype, load)


def _leaves(tree: Any) -> Iterator[Stored]:
    if isinstance(tree, Stored):
        yield tree
    else:
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(each)


def _flatten(place: str, tree: Any) -> Iterator[tuple[str, Stored]]:
    """Structs become folders. The arrays of a cell array stay together, as the trials of one variable."""
    if isinstance(tree, Stored):
        yield place, tree
    elif isinstance(tree, dict) and (tree or not place):
        for name, value in tree.items():
            yield from _flatten(joined(place, name), value)
    elif tree and all(
        isinstance(cell, Stored) and cell.size == 1 and cell.dtype.kind == "U" for cell in tree
    ):
        yield place, Stored((len(tree),), np.dtype(str), lambda: np.array([x.load().item() for x in tree]))
    else:
        cells = dict(_numbered("", tree))
        arrays = {n: cell for n, cell in cells.items() if isinstance(cell, Stored) and cell is not OBJECT}
        if arrays or not cells:
            yield place, replace(unreadable(), shape=(0,), cells=arrays)
        for n, cell in cells.items():
            if n not in arrays:
                yield from _flatten(joined(place, n), cell)


def _numbered(prefix: str, cells: list[Any]) -> Iterator[tuple[str, Any]]:
    for n, cell in enumerate(cells, 1):
        if isinstance(cell, list):
            yield from _numbered(f"{prefix}{n}/", cell)
        else:
            yield f"{prefix}{n}", cell


def _is_mat(head: Head) -> bool:
    content = head.content
    if content.startswith(b"MATLAB 5") or content[124:128] in (b"\0\1IM", b"\1\0MI"):
        return True
    # Version 4 has no signature. It starts with a type, a shape, a flag for complex numbers, and a name.
    for order, types in (("<", range(53)), (">", range(1000, 1053))):
        kind, _, _, is_complex, length = struct.unpack(f"{order}5I", content[:20].ljust(20, b"\xff"))
        name = content[20 : 20 + length]
        if (
            kind in types
            and is_complex < 2
            and name.endswith(b"\0")
            and name[:-1].decode("latin-1").isidentifier()
        ):
            return True
    return False


MAT = Format((".mat",), _is_mat, read_mat)

"""NumPy's NPY and NPZ files. Nothing in them is unpickled."""

import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from crl.io.formats.arrays import tables_of_array, tables_of_arrays
from crl.io.formats.base import Format, Found, Head
from crl.io.formats.stored import Stored, in_memory
from crl.io.notes import Kind, Notes


def read_npy(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    with path.open("rb") as file:
        if _declared(file)[1].hasobject:
            raise ValueError(
                f"{path} holds Python objects, which could run code. Save plain arrays in an NPZ."
            )
    return tables_of_array(path, in_memory(np.load(path, mmap_mode="r")))


def read_npz(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    def load(member: zipfile.ZipInfo) -> np.ndarray:
        with archive.open(member) as file:
            return npy.read_array(file, allow_pickle=False)

    with zipfile.ZipFile(path) as archive:
        contents = {}
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                shape, dtype = _declared(file)
            if dtype.hasobject:
                notes.add(Kind.PYTHON_OBJECTS, path.name, array=name)
            else:
                contents[name] = Stored(shape, dtype, partial(load, member))
        yield from tables_of_arrays(path, contents, key, notes)


def _declared(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """Version 3 differs from 2 only in how the names of fields are encoded."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape, dtype


def _is_npz(head: Head) -> bool:
    return head.members is not None and all(name.endswith(".npy") for name in head.members)


NPY = Format((".npy",), lambda head: head.content.startswith(b"\x93NUMPY"), read_npy)
NPZ = Format((".npz",), _is_npz, read_npz)

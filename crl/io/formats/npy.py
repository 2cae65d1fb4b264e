"""NumPy's NPY and NPZ files. Nothing in them is unpickled."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from crl.io.formats.arrays import tables_of_array, tables_of_arrays
from crl.io.formats.base import Format, Head
from crl.io.notes import Kind, Notes
from crl.io.table import Table


def read_npy(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    with path.open("rb") as file:
        if b"'|O" in file.read(4096):
            raise ValueError(
                f"{path} holds Python objects, which could run code. Save plain arrays in an NPZ."
            )
    return tables_of_array(str(path), "", np.load(path, mmap_mode="r"), {})


def read_npz(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    arrays = {}
    with np.load(path) as archive:
        for name in archive:
            try:
                arrays[name] = np.asarray(archive[name])
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                notes.add(Kind.PYTHON_OBJECTS, path.name, array=name)
    return tables_of_arrays(path, arrays, key, notes)


def _is_npz(head: Head) -> bool:
    return head.members is not None and all(name.endswith(".npy") for name in head.members)


NPY = Format((".npy",), lambda head: head.content.startswith(b"\x93NUMPY"), read_npy)
NPZ = Format((".npz",), _is_npz, read_npz)

"""HDF5 files. Links to other files are not followed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from crl.io.formats.arrays import NAMES, RATE, tables_of_arrays
from crl.io.formats.base import Format, Head
from crl.io.formats.mat import without_padding
from crl.io.notes import Notes
from crl.io.table import Table, check_size

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def read_hdf5(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    import h5py

    arrays: dict[str, Any] = {}

    def visit(name: str, node: Any) -> None:
        # Links, and data that is stored elsewhere, would read other files.
        if (
            isinstance(node, h5py.Dataset)
            and node.shape is not None
            and not (node.is_virtual or node.external)
        ):
            if "MATLAB_class" in node.attrs:
                check_size(str(path), node.size, 1)
                node = without_padding(node[()].T)
            arrays[name] = node
        for attribute in (*RATE, *NAMES):
            if attribute in node.attrs:
                folder = name if isinstance(node, h5py.Group) else name.rpartition("/")[0]
                arrays[f"{folder}/{attribute}".lstrip("/")] = np.asarray(node.attrs[attribute])

    with h5py.File(path, "r") as file:
        visit("", file)
        file.visititems(visit)
        yield from tables_of_arrays(path, arrays, key, notes)


def _is_hdf5(head: Head) -> bool:
    """MATLAB puts 512 bytes of its own in front."""
    return _SIGNATURE in (head.content[:8], head.content[512:520])


HDF5 = Format((".h5", ".hdf5", ".hdf"), _is_hdf5, read_hdf5)

"""MATLAB's files before version 7.3. Later ones are HDF5."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from crl.io.formats.arrays import NAMES, tables_of_arrays
from crl.io.formats.base import Format
from crl.io.notes import Notes
from crl.io.table import Table, check_size


def read_mat(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    from scipy.io import loadmat, whosmat

    with path.open("rb") as file:
        check_size(str(path), sum(math.prod(shape) for _, shape, _ in whosmat(file)), 1)
        variables = {name: value for name, value in loadmat(file).items() if not name.startswith("__")}
    return tables_of_arrays(path, dict(_unnest(variables)), key, notes)


def _unnest(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """MATLAB's structs and cells become folders."""
    for name, value in variables.items():
        if not isinstance(value, np.ndarray):
            continue
        if value.dtype.names and value.size == 1:
            yield from _unnest(
                {field: value.flat[0][field] for field in value.dtype.names}, f"{prefix}{name}/"
            )
        elif value.dtype.hasobject and name.casefold() in NAMES:
            yield prefix + name, np.array([str(np.squeeze(cell)) for cell in value.flat])
        elif value.dtype.hasobject:
            cells = value.reshape(-1, 1) if value.dtype.names else value.flat
            yield from _unnest({str(n + 1): cell for n, cell in enumerate(cells)}, f"{prefix}{name}/")
        else:
            yield prefix + name, without_padding(value)


def without_padding(array: np.ndarray) -> np.ndarray:
    """MATLAB has no vectors."""
    return array.ravel() if array.ndim == 2 and 1 in array.shape else array


MAT = Format((".mat",), lambda head: head.content.startswith(b"MATLAB 5"), read_mat)

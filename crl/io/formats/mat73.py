"""The variables of a MATLAB 7.3 file, as the tree that mat.py describes.

Such files are often larger than the memory, so h5py lists them, and only the chosen arrays are loaded.
"""

from typing import Any

import numpy as np

from crl.io.formats.mat import OBJECT, as_matlab_array
from crl.io.formats.stored import Stored, in_memory, unreadable
from crl.io.table import check_size

_CLASS = "MATLAB_class"
_INTERNAL = ("#refs#", "#subsystem#")  # The contents of cells, and of objects.


def is_matlab(file: Any) -> bool:
    return any(name in _INTERNAL or _CLASS in node.attrs for name, node in _members(file).items() if node)


def is_stored_here(dataset: Any) -> bool:
    """Virtual and external datasets would read other files."""
    return dataset.shape is not None and not (dataset.is_virtual or dataset.external)


def variables(file: Any) -> dict[str, Any]:
    return {name: _value(file, node) for name, node in _members(file).items() if name not in _INTERNAL}


def _members(group: Any) -> dict[str, Any]:
    """None stands for a link, which MATLAB never writes."""
    import h5py

    return {
        name: group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        for name in group
    }


def _value(file: Any, node: Any) -> Any:
    import h5py

    if not isinstance(node, h5py.Group) and not (isinstance(node, h5py.Dataset) and is_stored_here(node)):
        return unreadable()
    kind = node.attrs.get(_CLASS, "")
    kind = kind.decode() if isinstance(kind, bytes) else kind
    if "MATLAB_object_decode" in node.attrs:
        return OBJECT if node.attrs["MATLAB_object_decode"] == 3 else unreadable()
    if node.attrs.get("MATLAB_empty"):  # It holds its dimensions, and no values.
        return in_memory([""] if kind == "char" else [])
    if "MATLAB_sparse" in node.attrs:
        return _sparse(node)
    if isinstance(node, h5py.Group):
        return _struct(file, node)
    if h5py.check_ref_dtype(node.dtype):
        check_size(file.filename, node.size, 1)
        return [_value(file, file[cell] if cell else None) for cell in np.ravel(node[()].T)]
    reference = node.ref

    def load() -> np.ndarray:
        return np.asarray(file[reference][()]).T  # MATLAB stores the axes in reverse.

    if kind == "char":
        lines = node.shape[-1] if node.ndim > 1 else 1
        return Stored((lines,), np.dtype(str), lambda: _text(load().reshape(lines, -1)))
    dtype = np.dtype(complex) if node.dtype.names == ("real", "imag") else node.dtype
    return as_matlab_array(node.shape[::-1], dtype, load)


def _struct(file: Any, group: Any) -> Any:
    """In a struct array, each field is a list of references that has no class of its own."""
    members = _members(group)
    fields = {name: _value(file, node) for name, node in members.items()}
    if fields and all(isinstance(fields[n], list) and _CLASS not in members[n].attrs for n in fields):
        return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    return fields


def _text(lines: np.ndarray) -> np.ndarray:
    return np.array([line.astype("<u2").tobytes().decode("utf-16-le", "replace") for line in lines])


def _sparse(group: Any) -> Stored:
    from scipy.sparse import csc_array

    parts = _members(group)
    shape = (int(group.attrs["MATLAB_sparse"]), len(parts["jc"]) - 1)
    if "data" not in parts:
        return as_matlab_array(shape, np.dtype(float), lambda: np.zeros(shape))
    if parts["data"].dtype.names:
        return unreadable()

    def load() -> np.ndarray:
        matrix = csc_array(tuple(parts[name][()] for name in ("data", "ir", "jc")), shape)
        matrix.check_format()
        return matrix.toarray()

    return as_matlab_array(shape, parts["data"].dtype, load)

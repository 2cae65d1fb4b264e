"""HDF5 files, which include netCDF-4 and MATLAB 7.3. Links to other files are not followed."""

import posixpath
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crl.io.formats import mat73
from crl.io.formats.arrays import tables_of_arrays
from crl.io.formats.base import Format, Found, Head
from crl.io.formats.choosing import joined
from crl.io.formats.mat import tables_of_variables
from crl.io.formats.stored import COMPANIONS, NAMES, RATE, Contents, Stored, decoded, in_memory, unreadable
from crl.io.notes import Notes

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def read_hdf5(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    import h5py

    with h5py.File(path, "r") as file:
        if mat73.is_matlab(file):
            yield from tables_of_variables(path, mat73.variables(file), key, notes)
        else:
            yield from tables_of_arrays(path, _contents(file), key, notes)


def _contents(file: Any) -> Contents:
    """A second name for a dataset counts only where it shares times, names or a rate between groups."""
    import h5py

    contents: Contents = {}
    places = {hash(file.id): ""}
    aliases: dict[str, str] = {}

    def visit(group: Any, folder: str) -> None:
        contents.update({joined(folder, name): each for name, each in _attributes(group).items()})
        for name in sorted(group):
            link, place = group.get(name, getlink=True), joined(folder, name)
            if isinstance(link, h5py.SoftLink):
                aliases[place] = posixpath.normpath(posixpath.join("/", folder, link.path))[1:]
            elif isinstance(link, h5py.ExternalLink):
                contents[place] = unreadable()
            elif (first := places.setdefault(hash((node := group[name]).id), place)) != place:
                aliases[place] = first
            elif isinstance(node, h5py.Group):
                visit(node, place)
            elif isinstance(node, h5py.Dataset):
                contents[place] = _dataset(file, node) if mat73.is_stored_here(node) else unreadable()

    visit(file, "")
    known = set(places.values())
    for place, target in aliases.items():
        if target not in known:
            contents[place] = unreadable()
        elif target in contents and posixpath.basename(place).casefold() in COMPANIONS:
            contents[place] = contents[target]
    return contents


def _attributes(node: Any) -> Contents:
    names = [name for name in node.attrs if name.casefold() in RATE + NAMES]
    return {name.casefold(): in_memory(node.attrs[name]) for name in names}


def _dataset(file: Any, node: Any) -> Stored:
    """An open dataset keeps a cache of its chunks, so it is opened anew for each reading."""
    read = partial(_read, file, node.name)
    units = [node.attrs[name] for name in node.attrs if name.casefold() in ("units", "unit")]
    unit = "".join(map(str, decoded(np.ravel(units[:1]))))
    chunk = node.chunks[0] if node.chunks else 1
    return Stored(node.shape, node.dtype, partial(read, ...), read, chunk, _attributes(node), unit=unit)


def _read(file: Any, name: str, rows: Any) -> np.ndarray:
    import h5py

    node = file[name]
    settings = node.id.get_create_plist()
    for code, *_, label in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{file.filename}, {name[1:]} is compressed with {label.decode(errors='replace') or code}, "
                "which h5py cannot unpack. Save it with gzip, or without compression."
            )
    values, attributes = node[rows], node.attrs
    if values.dtype.kind not in "iuf":
        return values
    # The CF conventions, which netCDF files follow, mark missing values and pack numbers into integers.
    if marks := [np.ravel(attributes[n]) for n in ("_FillValue", "missing_value") if n in attributes]:
        values = np.where(np.isin(values, np.concatenate(marks)), np.nan, values)
    if "scale_factor" in attributes or "add_offset" in attributes:
        values = values.astype(float) * attributes.get("scale_factor", 1) + attributes.get("add_offset", 0)
    return values


def _is_hdf5(head: Head) -> bool:
    """A user block of 512 bytes, or of twice, four times, ... as many, may come first. It may be text."""
    offset, size = 0, head.path.stat().st_size
    with head.path.open("rb") as file:
        while offset < size:
            file.seek(offset)
            if file.read(8) == _SIGNATURE:
                return True
            offset = max(512, 2 * offset)
    return False


HDF5 = Format((".h5", ".hdf5", ".hdf"), _is_hdf5, read_hdf5)

"""From a file's bytes to tables. To add a format, write a module with a `Format`, and list it in FORMATS."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from crl.io.formats import acclaim, bvh, delimited, hdf5, mat, npy, parquet, uavdt, xlsx
from crl.io.formats.base import Format, Head, NoTable
from crl.io.notes import Notes
from crl.io.plan import Layout
from crl.io.table import Table
from crl.validation.memory import out_of_memory

# The first that recognises a file reads it. Delimited text takes any text, so it comes last.
FORMATS = (
    npy.NPY,
    hdf5.HDF5,
    mat.MAT,
    parquet.PARQUET,
    xlsx.XLSX,
    npy.NPZ,
    bvh.BVH,
    acclaim.AMC,
    uavdt.UAVDT,
    delimited.DELIMITED,
)
EXTENSIONS = {extension for each in FORMATS for extension in each.extensions}


def read_tables(path: Path, layout: Layout, notes: Notes) -> Iterator[Table]:
    """Reads a file by what it holds, whatever its extension. Raises NoTable if it is no recording."""
    try:
        head = Head(path)
        if (found := _format_of(head)) is None:
            raise _refusal(head)
        empty = True
        for each in found.read(path, layout.array, notes):
            if (table := each if isinstance(each, Table) else each(layout)) is not None:
                empty = False
                yield table
        if empty:
            where = f" in a sheet {layout.sheet!r}" if layout.sheet and found is xlsx.XLSX else ""
            raise NoTable(f"{path} holds no table of numbers{where}. It needs a row for each frame.")
    except Exception as error:  # Each library has its own errors for a damaged file.
        if out_of_memory(error):
            raise MemoryError(
                f"Out of memory while reading {path}. Close other programs, or read a part of it."
            ) from None
        if isinstance(error, OSError):
            raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from None
        if isinstance(error, ValueError) and (str(path) in str(error) or ".asf" in str(error).lower()):
            raise
        raise ValueError(f"{path} is damaged or cut off ({error}). Export it again.") from None


def looks_like_a_recording(path: Path) -> bool:
    """For a file whose extension says nothing. Prose and code have numbers in only a few lines."""
    try:
        found = _format_of(Head(path))
        return delimited.holds_mostly_numbers(path) if found is delimited.DELIMITED else found is not None
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def _format_of(head: Head) -> Format | None:
    if acclaim.is_skeleton(head):
        return None
    return next((each for each in FORMATS if each.recognises(head)), None)


def _refusal(head: Head) -> ValueError:
    path = head.path
    if head.content.startswith(b"\xd0\xcf\x11\xe0"):
        return ValueError(f"{path} is an old or encrypted Excel file. Save it as XLSX or CSV.")
    if head.members is not None:
        return NoTable(f"{path} is an archive, but neither XLSX nor NPZ. Unpack it, or export it as CSV.")
    if acclaim.is_skeleton(head):
        return NoTable(f"{path} is a skeleton. Name its AMC files, and keep it beside them.")
    return NoTable(f"{path} is in no known format. Unpack it if it is an archive, or export it as CSV.")

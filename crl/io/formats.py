"""Finds the files that the user means, and reads each by what it holds, whatever its extension."""

import glob
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from crl.io import arrays
from crl.io.acclaim import read_motion
from crl.io.bvh import read_bvh
from crl.io.dropouts import flag_dropouts
from crl.io.grid import NoTable, read_delimited, read_workbook
from crl.io.recording import Recording
from crl.io.table import Notes, Table, check_size, made_up_names, natural_order
from crl.io.text import Source, decode
from crl.io.uavdt import read_uavdt

MOST_FILES = 100_000
_MOST_UNPACKED = 2**31
_HDF5 = b"\x89HDF\r\n\x1a\n"
_EXTENSIONS = ".csv .tsv .tab .txt .dat .xlsx .xlsm .xls .npy .npz .mat .h5 .hdf5 .hdf .parquet .pq .amc .bvh"
_UAVDT = re.compile(r"(-?\d+[,;\t ] *){6}[0-3][,;\t ] *[0-4][,;\t ] *[1-3]")
_AMC = re.compile(
    r"^\s*:(fully-specified|degrees|radians)|^\s*\d+\s*^\s*root\s", re.IGNORECASE | re.MULTILINE
)


class File(NamedTuple):
    path: Path
    asked_for: bool  # By name. A folder's other files are skipped if they are no recordings.
    odd: bool = False  # Of another type than most in its folder. It is skipped if it does not fit them.


def find_files(sources: Iterable[Source], notes: Notes) -> list[File]:
    """Each source is a file, a folder or a glob. A folder's subfolders are not searched."""
    files: dict[Path, File] = {}
    for source in sources:
        path = Path(os.path.expanduser(source))
        if path.is_file():
            found = [File(path, True)]
        else:
            matches = path.iterdir() if path.is_dir() else map(Path, glob.iglob(str(path), recursive=True))
            every = sorted(matches, key=lambda match: natural_order(str(match)))
            wanted = [match for match in every if _is_wanted(match, notes)]
            types = Counter(match.suffix.lower() for match in wanted)
            usual = max(types, key=lambda suffix: (suffix != "", types[suffix], suffix != ".txt"), default="")
            found = [File(match, False, match.suffix.lower() != usual) for match in wanted]
            if not found:
                problem = "holds no recordings" if path.is_dir() or every else "was not found"
                raise ValueError(f"{source} {problem}. Name a file, a folder of files, or a pattern.")
        for file in found:
            files.setdefault(file.path.resolve(), file)
        if len(files) > MOST_FILES:
            raise ValueError(
                f"There are more than {MOST_FILES:,} files. Join them into tables with a trial column."
            )
    return sorted(files.values(), key=lambda file: file.odd)


def read_file(file: File, key: str | None, notes: Notes) -> Iterator[Table]:
    path = file.path
    try:
        yield from _read(path, key, notes)
    except NoTable:
        if file.asked_for:
            raise
        notes.add("Skipped files that are no recordings", path.name)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # Each library has its own errors for a damaged file.
        if isinstance(error, ValueError) and (str(path) in str(error) or ".asf" in str(error).lower()):
            raise
        raise ValueError(f"{path} is damaged or cut off ({error}). Export it again.") from None


def from_frame(source: str, frame: pd.DataFrame) -> Table:
    if isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex) or any(frame.index.names):
        frame = frame.reset_index()
    named = list(frame.columns) != list(range(frame.shape[1]))
    names = list(map(str, frame.columns)) if named else made_up_names(frame.shape[1])
    if frame.empty or len(set(names)) < len(names):
        raise ValueError(f"{source} is empty, or has two columns of one name.")
    return Table(source, names, [column.to_numpy() for _, column in frame.items()], named=named)


def _is_wanted(path: Path, notes: Notes) -> bool:
    if path.suffix.lower() == ".asf" or path.name.startswith("."):  # A skeleton is read with its motions.
        return False
    wanted = (
        path.is_file()
        and path.suffix.lower() in ("", *_EXTENSIONS.split())
        and not path.name.startswith("~$")
    )
    if not wanted:
        notes.add(
            "Skipped subfolders" if path.is_dir() else "Skipped files that are no recordings", path.name
        )
    return wanted


def _read(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    with path.open("rb") as file:
        start = file.read(8192)
    if start.startswith(b"\x93NUMPY"):
        return arrays.read_npy(path, key, notes)
    if _HDF5 in (start[:8], start[512:520]):
        return arrays.read_hdf5(path, key, notes)
    if start.startswith(b"MATLAB 5"):
        return arrays.read_mat(path, key, notes)
    if start.startswith(b"PAR1"):
        return _read_parquet(path)
    if start.startswith(b"PK\x03\x04"):
        return _read_archive(path, key, notes)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{path} is an old or encrypted Excel file. Save it as XLSX or CSV.")
    text = decode(start)
    if "\0" in text or start.startswith((b"\x80", b"\x1f\x8b", b"%PDF")):
        raise NoTable(f"{path} is in no known format. Unpack it if it is an archive, or export it as CSV.")
    lines = text.split("\n")[:-1] if len(start) == 8192 else text.splitlines()
    lines = [line.strip().replace('"', "") for line in lines if line.strip()]
    if lines and lines[0].upper().startswith("HIERARCHY"):
        return iter([_from_recording(path, "", read_bvh(path), stated=True)])
    if re.search(r"^:(bonedata|root|units)", text, re.IGNORECASE | re.MULTILINE):
        raise NoTable(f"{path} is a skeleton. Name its AMC files, and keep it beside them.")
    if _AMC.search(text):
        return _read_amc(path, notes)
    if lines and all(map(_UAVDT.fullmatch, lines)):
        return (_from_recording(path, str(n), track) for n, track in read_uavdt(path).items())
    return read_delimited(path, notes)


def _read_archive(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > _MOST_UNPACKED:
        raise ValueError(f"{path} unpacks to more than 2 GiB. Save it as NPY or HDF5.")
    if any(member.filename.startswith("xl/") for member in members):
        return read_workbook(path, notes)
    if all(member.filename.endswith(".npy") for member in members):
        return arrays.read_npz(path, key, notes)
    raise NoTable(f"{path} is an archive, but neither XLSX nor NPZ. Unpack it, or export it as CSV.")


def _read_parquet(path: Path) -> Iterator[Table]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        check_size(str(path), file.metadata.num_rows, file.metadata.num_columns)
        frame = file.read().to_pandas(ignore_metadata=True)
    yield from_frame(str(path), frame.loc[:, ~frame.columns.str.startswith("__index_level")])


def _read_amc(path: Path, notes: Notes) -> Iterator[Table]:
    skeleton, channels = read_motion(path)
    names = [bone for bone, values in channels.items() for _ in values.T]
    flag_dropouts(path.stem, np.hstack(list(channels.values())), names, notes)
    yield _from_recording(path, "", skeleton.move(channels, 120.0))


def _from_recording(path: Path, part: str, recording: Recording, stated: bool = False) -> Table:
    table = Table(str(path), recording.columns, list(recording.values.T), part, usual_rate=recording.rate)
    return replace(table, rate=recording.rate) if stated else table

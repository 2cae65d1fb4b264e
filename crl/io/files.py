"""Finds the files that the user means by a name, a folder or a pattern."""

import glob
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from crl.io.formats import EXTENSIONS, looks_like_a_recording
from crl.io.formats.text import Source
from crl.io.names import natural_order
from crl.io.notes import Kind, Notes

MOST_FILES = 100_000
_BACKUPS = (".bak", ".old", ".orig", ".tmp", "~")  # They would bring a recording in twice.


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
            types = Counter(_extension(match) for match in wanted)
            usual = max(types, key=lambda own: (types[own], own in EXTENSIONS, own != ".txt"), default="")
            found = [File(match, False, _extension(match) != usual) for match in wanted]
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


def _extension(path: Path) -> str:
    """What follows a decimal point, as in dose_0.5 or dose_0.5mg, is part of the name."""
    return "" if path.suffix[1:2].isdigit() else path.suffix.lower()


def short_names(files: list[File]) -> list[str]:
    """Each file's stem, or as much more as tells it from the others."""
    paths = [file.path for file in files]
    stems, names = Counter(map(_stem, paths)), Counter(path.name for path in paths)
    return [
        _stem(path) if stems[_stem(path)] == 1 else path.name if names[path.name] == 1 else path.as_posix()
        for path in paths
    ]


def _stem(path: Path) -> str:
    return path.stem if _extension(path) else path.name


def _is_wanted(path: Path, notes: Notes) -> bool:
    if _extension(path) == ".asf":  # A skeleton is read with its motions.
        return False
    if path.name.startswith("."):
        notes.add(Kind.HIDDEN_FILES, path.name)
    elif path.is_dir():
        notes.add(Kind.SUBFOLDERS, path.name)
    elif path.name.lower().endswith(_BACKUPS) or path.name.startswith("~$"):
        notes.add(Kind.BACKUPS, path.name)
    elif path.is_file() and (_extension(path) in EXTENSIONS or looks_like_a_recording(path)):
        return True
    else:
        notes.add(Kind.OTHER_FILES, path.name)
    return False

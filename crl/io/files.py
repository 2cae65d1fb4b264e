"""Finds the files that the user means by a name, a folder or a pattern."""

import glob
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from crl.io.formats import EXTENSIONS
from crl.io.formats.text import Source
from crl.io.names import natural_order
from crl.io.notes import Kind, Notes

MOST_FILES = 100_000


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


def _is_wanted(path: Path, notes: Notes) -> bool:
    if path.suffix.lower() == ".asf" or path.name.startswith("."):  # A skeleton is read with its motions.
        return False
    wanted = path.is_file() and path.suffix.lower() in ("", *EXTENSIONS) and not path.name.startswith("~$")
    if not wanted:
        notes.add(Kind.SUBFOLDERS if path.is_dir() else Kind.OTHER_FILES, path.name)
    return wanted

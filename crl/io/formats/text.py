"""Reads a text file line by line, with errors that name the file and the line."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

Source = str | os.PathLike[str]

PADDING = "\0\x1a"  # Loggers fill a file up with zeros, and DOS ends it with Ctrl-Z.
_LARGEST_FILE = 2**29
_LARGEST_NUMBER = 1e30


class Line(NamedTuple):
    path: Path
    number: int
    words: list[str]

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.number}: {problem}")

    def numbers(self, count: int, skip: int = 0) -> list[float]:
        """The words after the first `skip`, which must be `count` finite numbers."""
        if (found := len(self.words) - skip) != count:
            raise self.error(f"expected {count} numbers, but found {found}. Is the file damaged or cut off?")
        return [self._number(word) for word in self.words[skip:]]

    def _number(self, word: str) -> float:
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not abs(value) < _LARGEST_NUMBER:
            raise self.error(f"{word[:40]!r} is not a usable number. Correct it, or cut the recording there.")
        return value


def decode(content: bytes) -> str:
    """A byte-order mark decides, and else the first encoding that fits. Latin-1 fits any bytes."""
    encodings = ["utf-8", "cp1252", "latin-1"]
    return str(UnicodeDammit(content, user_encodings=encodings).unicode_markup) if content else ""


def read_text(path: Path) -> str:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file. Name one recording.")
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than 512 MiB. Split it, or save it as Parquet or HDF5.")
    # Files that were joined end to end each bring their byte-order mark.
    text = decode(path.read_bytes()).rstrip(PADDING).replace("\n\ufeff", "\n")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file. If it is an archive, unpack it first.")
    return text


def read_lines(source: Source, comments: tuple[str, ...] = ("#",), separators: str = "") -> list[Line]:
    """The lines that are neither blank nor a comment, split at white space and at `separators`."""
    path = Path(source)
    text = read_text(path)
    for separator in separators:
        text = text.replace(separator, " ")
    rows = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = [Line(path, n, row.split()) for n, row in enumerate(rows, 1)]
    if not (lines := [line for line in lines if line.words and not line.words[0].startswith(comments)]):
        raise ValueError(f"{path} is empty.")
    return lines

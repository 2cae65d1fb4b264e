"""What a format is: a test on the start of a file, and a function from the file to tables."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from crl.io.formats.text import PADDING, decode
from crl.io.notes import Notes
from crl.io.plan import Layout, Shape
from crl.io.recording import Recording
from crl.io.table import Table

_HEAD_BYTES = 8192
MOST_UNPACKED = 2**31
_BINARY = (b"\x80", b"\x1f\x8b", b"%PDF")  # A pickle, gzip and PDF, which may start without a zero byte.


# Where the table within a sheet or a text depends on the options, a format hands on a function of them.
Found = Table | Callable[[Layout], Table | None]


class NoTable(ValueError):
    """The file is no recording. In a folder, it is skipped."""


class Head:
    """The start of a file, by which its format is recognised."""

    def __init__(self, path: Path, size: int = _HEAD_BYTES) -> None:
        self.path, self.size = path, size
        with path.open("rb") as file:
            self.content = file.read(size)
        text = decode(self.content).rstrip(PADDING)
        self.is_text = "\0" not in text and not self.content.startswith(_BINARY)
        self.text = text if self.is_text else ""

    @cached_property
    def lines(self) -> list[str]:
        """The whole lines that are not blank, without quotation marks."""
        lines = self.text.split("\n")[:-1] if len(self.content) == self.size else self.text.splitlines()
        return [line.strip().replace('"', "") for line in lines if line.strip()]

    @cached_property
    def members(self) -> list[str] | None:
        """The names in a ZIP archive, or None for any other file."""
        if not self.content.startswith(b"PK\x03\x04"):
            return None
        with zipfile.ZipFile(self.path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED:
                raise ValueError(f"{self.path} unpacks to more than 2 GiB. Save it as NPY or HDF5.")
            return archive.namelist()


class Format(NamedTuple):
    extensions: tuple[str, ...]
    recognises: Callable[[Head], bool]
    read: Callable[[Path, str | None, Notes], Iterator[Found]]  # The second argument is --array.


def from_recording(path: Path, part: str, recording: Recording, states_rate: bool = False) -> Table:
    table = Table(
        str(path), recording.columns, list(recording.values.T), part, usual_rate=recording.rate, computed=True
    )
    return replace(table, rate=recording.rate if states_rate else None, shape=Shape(up=recording.up))

"""Text with a row on each line, such as CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from crl.io.formats.base import Format, Head, NoTable
from crl.io.formats.grid import SAMPLED_ROWS, find_table, is_data, tidy_rows
from crl.io.formats.text import read_text
from crl.io.notes import Notes
from crl.io.table import Table

_SAMPLED_BYTES = 1 << 20


def read_delimited(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    text = read_text(path)
    lines = [line for line in text[:_SAMPLED_BYTES].splitlines()[:SAMPLED_ROWS] if line.strip()]
    delimiter = _delimiter(lines)
    if delimiter == " ":
        text = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text).replace("\t", " ")
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        rows = tidy_rows((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from None
    if (table := find_table(str(path), "", rows, notes, "," if delimiter == ";" else None)) is None:
        raise NoTable(f"{path} holds no table of numbers. It needs a row for each frame.")
    yield table


def holds_mostly_numbers(path: Path) -> bool:
    """Looks past a long preamble, and leaves out JSON and XML, which may have a number on every line."""
    head = Head(path, _SAMPLED_BYTES)
    if re.match(r'\s*([{<]|\[\s*[\[{"\d-])', head.text):
        return False
    lines = head.lines[len(head.lines) // 2 :][-SAMPLED_ROWS:]
    delimiter = _delimiter(lines)
    rows = tidy_rows((0, line.split(None if delimiter == " " else delimiter)) for line in lines)
    return len(rows) > 1 and 2 * sum(map(is_data, rows)) > len(rows)


def _delimiter(lines: list[str]) -> str:
    if lines and (declared := re.match(r'"?sep=(.)', lines[0])):
        return declared[1]
    bare = [re.sub(r'"[^"]*"', "_", line).strip(" ") for line in lines[len(lines) // 2 :]]
    return next((mark for mark in "\t;|, " if sum(mark in line for line in bare) > 0.6 * len(bare)), ";")


DELIMITED = Format((".csv", ".tsv", ".tab", ".txt", ".dat"), lambda head: head.is_text, read_delimited)

"""Text with a row on each line, such as CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from crl.io.formats.base import Format, NoTable
from crl.io.formats.grid import SAMPLED_ROWS, find_table, tidy_rows
from crl.io.formats.text import read_text
from crl.io.notes import Notes
from crl.io.table import Table


def read_delimited(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    text = read_text(path)
    lines = [line for line in text[: 1 << 20].splitlines()[:SAMPLED_ROWS] if line.strip()]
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


def _delimiter(lines: list[str]) -> str:
    if lines and (declared := re.match(r'"?sep=(.)', lines[0])):
        return declared[1]
    bare = [re.sub(r'"[^"]*"', "_", line).strip(" ") for line in lines[len(lines) // 2 :]]
    return next((mark for mark in "\t;|, " if sum(mark in line for line in bare) > 0.6 * len(bare)), ";")


DELIMITED = Format((".csv", ".tsv", ".tab", ".txt", ".dat"), lambda head: head.is_text, read_delimited)

"""Text with a row on each line, such as CSV and TSV."""

import io
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from crl.io.cells import Text, concatenate, matches, release_memory, take
from crl.io.formats.base import Format, Found, Head
from crl.io.formats.grid import SAMPLED_ROWS, find_table, is_data, tidy_rows
from crl.io.formats.outline import FIGURE, Grid
from crl.io.formats.text import read_text
from crl.io.notes import Notes
from crl.io.plan import Layout
from crl.io.table import Table, check_size

_SAMPLED_BYTES = _BLOCK_BYTES = 1 << 18
_SPARE_CELLS = 1 << 16
# A cell that holds no separator, but for a decimal comma or commas between thousands.
_WHOLE = re.compile(r"[^\t;|,]*(,\d+[^\t;|,.]*)?|\W*\d{1,3}(,\d{3})+(\.\d*)?")
_REMARK = re.compile(r"# (?!\d+[,;\t])|% |//")  # A trial may be named "# 2".
_QUOTES = "Check its quotation marks."


def read_delimited(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    def table(layout: Layout) -> Table | None:
        grid = _split(path, layout.separator)
        return grid and find_table(grid, "", layout, notes)

    yield table


def holds_mostly_numbers(path: Path) -> bool:
    """Looks past a long preamble, and leaves out JSON and XML, which may have a number on every line."""
    head = Head(path, 4 * _SAMPLED_BYTES)
    if re.match(r'\s*([{<]|\[\s*[\[{"\d-])', head.text):
        return False
    lines = head.lines[len(head.lines) // 2 :][-SAMPLED_ROWS:]
    separator = _separator(lines)
    rows = tidy_rows((0, _roughly_split(line, separator)) for line in lines)
    return len(rows) > 1 and 2 * sum(map(is_data, rows)) > len(rows)


def _split(path: Path, separator: str | None) -> Grid | None:
    content = read_text(path).encode(errors="replace").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not (sample := _sample(content)):
        return None
    declared = re.match(rb'"?sep=([ -~\t])', content)
    separator = separator or (declared[1].decode() if declared else _separator(sample))
    spaced = content[:_SAMPLED_BYTES].decode(errors="replace").split("\n") if separator == " " else []
    content = _tidy(content, separator)
    width = Counter(len(_roughly_split(line, separator)) for line in sample).most_common(1)[0][0]
    check_size(str(path), 0, width)
    blank = [line for line, text in enumerate(io.BytesIO(content), 1) if text == b"\n"]
    count, padded = content.count(b"\n"), any(mark in content for mark in (b" ", b"\t", b"\xc2\xa0"))
    release_memory(count)
    try:
        columns, widths = _columns(str(path), content, separator, width)
    except pa.ArrowInvalid:
        raise ValueError(f"{path} has a row of over {_BLOCK_BYTES:,} bytes. {_QUOTES}") from None
    del content
    release_memory(count)
    lines = np.arange(1, len(widths) + 1, dtype=np.int32)
    if count > len(widths):
        lines += _line_breaks_above(path, columns, separator)
    widths[np.isin(lines, blank)] = 1
    for n, column in enumerate(columns if padded else ()):
        columns[n] = pc.utf8_trim_whitespace(column)
    release_memory(count)
    return Grid(str(path), columns, lines, widths, separator, spaced)


def _sample(content: bytes) -> list[str]:
    """Lines that hold numbers, from the middle and the end, since settings at the top may be many."""
    middle = content.rfind(b"\n", 0, len(content) // 2) + 1
    parts = [content[middle : middle + _SAMPLED_BYTES], content[:_SAMPLED_BYTES]]
    for lines in (part.decode(errors="replace").split("\n") for part in parts):
        lines = [line for line in lines if re.search(r"\d", line) and not _REMARK.match(line)]
        if lines:
            return lines[:: 1 + len(lines) // 60]
    return []


def _separator(lines: list[str]) -> str:
    """The one that leaves the most characters within whole numbers and times."""
    scores = {}
    for mark in "\t;|, ":
        rows = [row for line in lines if len(row := _roughly_split(line[:2000], mark)) > 1]
        cells = (cell.strip() for row in rows for cell in row)
        figures = [cell for cell in cells if re.match(FIGURE, cell) and _WHOLE.fullmatch(cell)]
        # "Mouse 1,5" is not one number, unless others stand beside it.
        least = 1.5 * len(rows) if mark == " " and "," in scores else 1
        if 3 * len(rows) > len(lines) and len(figures) >= least:
            scores[mark] = sum(map(len, figures))
    return max(scores, key=scores.__getitem__, default="\t")


def _roughly_split(line: str, separator: str) -> list[str]:
    """Good enough to count cells by. What is quoted stands for one number."""
    return re.sub(r'"[^"]*"', "0", line).split(None if separator == " " else separator)


def _tidy(content: bytes, separator: str) -> bytes:
    """Arrow takes one separator between cells, and a quotation mark only straight after it."""
    if b" # " in content:  # A remark may follow a row's last number.
        rest = rb"[^\n]*" if separator == " " else rb'[^\n"' + re.escape(separator.encode()) + rb"]*"
        content = re.sub(rb"(?m)(?<=\d) +# (?=[^\d\n])" + rest + b"$", b"", content)
    if separator == " ":
        narrow = io.BytesIO()
        narrow.writelines(b" ".join(line.split()) + b"\n" for line in io.BytesIO(content))
        content = narrow.getvalue()
    if b'"' in content:
        content = re.sub(rb'(?m)^# [^"\n]*"[^"\n]*$', lambda comment: comment[0].replace(b'"', b""), content)
        content = content.replace(separator.encode() + b' "', separator.encode() + b'"')
    return content if content.endswith(b"\n") else content + b"\n"


def _columns(source: str, content: bytes, separator: str, width: int) -> tuple[list[Text], np.ndarray]:
    """Arrow splits rows of one length. The others are set aside, split by their lengths, and merged in."""
    others: dict[int, tuple[array[int], io.BytesIO]] = {}

    def set_aside(row: csv.InvalidRow) -> str:
        places, text = others.setdefault(row.actual_columns, (array("i"), io.BytesIO()))
        places.append(row.number - 1)
        text.write(row.text.encode() + b"\n")
        return "skip"

    def split(text: bytes, count: int) -> list[Text]:
        check_size(source, 0, count)
        names = list(map(str, range(count)))
        block = max(_BLOCK_BYTES, count << 13)  # Each block costs each column a few pages of memory.
        return csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
            csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ).columns

    groups = [split(content, width)]
    for count, (_, text) in list(others.items()):
        with text:
            groups.append(split(text.getvalue(), count))
    widths = np.full(sum(len(group[0]) for group in groups), width, np.int32)
    for count, (places, _) in others.items():
        widths[places] = count
    if not others:
        return groups[0], widths
    order = np.argsort(np.concatenate([np.flatnonzero(widths == count) for count in (width, *others)]))
    # One long line of prose must not widen a million rows, so its end stays in one cell.
    most = min(widths.max(), max(width + 1, (4 * int(widths.sum()) + _SPARE_CELLS) // len(widths)))
    sizes, columns = [len(group[0]) for group in groups], []
    for group in groups:
        if len(group) > most:
            group[most - 1 :] = [pc.binary_join_element_wise(*group[most - 1 :], " ")]
    for _ in range(most):
        parts = (
            group.pop(0) if group else pa.repeat("", size) for group, size in zip(groups, sizes, strict=True)
        )
        columns.append(take(concatenate(parts), order))
        release_memory(len(order))
    return columns, widths


def _line_breaks_above(path: Path, columns: list[Text], separator: str) -> np.ndarray:
    """A quoted cell may span lines. If it holds what looks like a row, its closing mark is missing."""
    breaks = sum(np.asarray(pc.count_substring(column, "\n")) for column in columns)
    above = np.cumsum(breaks) - breaks
    row = rf"\n[^\n]*\d[{separator}] *[-+.]?\d" if len(columns) > 1 else r"\n[-+.]?\d"
    if (swallows := np.any([matches(column, row) for column in columns], 0)).any():
        first = int(swallows.argmax())
        raise ValueError(
            f"{path}, line {first + above[first] + 1}: a cell runs on into the next rows. {_QUOTES}"
        )
    return above


DELIMITED = Format((".csv", ".tsv", ".tab", ".txt", ".dat"), lambda head: head.is_text, read_delimited)

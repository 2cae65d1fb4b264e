"""The data for learn_graph.py: a CSV file, or a simulation."""

import csv
import io
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class Recordings(NamedTuple):
    trials: list[Tensor]  # each [frame, channel]
    channels: list[str]
    graph: Tensor | None = None  # bool [channel, channel]: the row depends on the column


def simulate() -> Recordings:
    """Eight noisy channels, each of which relaxes and is pushed by up to two others."""
    couplings = torch.zeros(8, 8)
    for target, source in [(1, 0), (2, 1), (3, 1), (4, 2), (4, 3), (5, 4), (0, 5), (7, 6), (6, 7)]:
        couplings[target, source] = 0.8 if (target + source) % 2 and target > source else -0.8
    frames = [torch.randn(30, 8)]
    for _ in range(200):
        frames.append(0.5 * frames[-1] + frames[-1].tanh() @ couplings.T + 0.4 * torch.randn(30, 8))
    return Recordings(list(torch.stack(frames, 1)), list("abcdefgh"), couplings != 0)


def read_csv(path: Path, least_frames: int) -> Recordings:
    """Takes commas, semicolons or tabs; with the latter two, decimal commas as well."""
    (_, header), *rows = _read_rows(path)
    roles = [name.lower() for name in header]
    columns = [n for n, role in enumerate(roles) if role not in ("trial", "frame", "time", "")]
    if words := [
        n for n in columns if not any(c.isdigit() for _, cells in rows for c in "".join(cells[n : n + 1]))
    ]:
        print(f"Leaving out columns without numbers: {', '.join(header[n] for n in words)}", file=sys.stderr)
        columns = [n for n in columns if n not in words]
    trials = defaultdict(list)
    for line, cells in rows:
        if any(cells[len(header) :]) or len(cells) <= max(columns, default=0):
            raise ValueError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
        trial = dict(zip(roles, cells, strict=False)).get("trial", "of this file")
        trials[trial].append([_number(cells[n], line, header[n]) for n in columns])
    for name, frames in trials.items():
        if len(frames) < least_frames:
            raise ValueError(f"the trial {name} has {len(frames)} frames, and each needs {least_frames}")

    values = [torch.tensor(frames, dtype=torch.float64) for frames in trials.values()]
    moves = torch.cat([trial.diff(dim=0) for trial in values]).any(0)
    if not moves.all():
        constant = [header[n] for n, moving in zip(columns, moves, strict=True) if not moving]
        print(f"Leaving out constant channels: {', '.join(constant)}", file=sys.stderr)
    if moves.sum() < 2:
        raise ValueError("a graph needs at least two channels that change")
    names = [header[n] for n, moving in zip(columns, moves, strict=True) if moving]
    return Recordings([trial[:, moves] for trial in values], names)


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The header and the rows below it, with their line numbers. Titles and blank rows are skipped."""
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    last_line = (text.strip().splitlines() or [""])[-1]
    delimiter = next((mark for mark in "\t;" if mark in last_line), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV ({error})") from None
    rows = [(line, cells) for line, cells in rows if any(cells)]
    while rows and sum(map(bool, rows[0][1])) < 2:
        del rows[0]
    if len(rows) < 2 or all(cell.lstrip("+-.")[:1].isdigit() for cell in rows[0][1] if cell):
        raise ValueError("it needs a header that names two or more channels, and a row for each frame")
    return rows


def _number(cell: str, line: int, channel: str) -> float:
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        number = math.nan
    if not abs(number) < 1e100:
        raise ValueError(
            f"line {line} has {cell!r} for {channel}. Give a number, or remove that row or column"
        )
    return number

"""Tables that read well as text, too."""

import os
import platform
import re
from pathlib import Path

import torch

from sparse_attn.backends.cpu import extension


def machine() -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    threads = f"{torch.get_num_threads()} threads on {os.cpu_count()} cores"
    processor = named[1] if named else platform.machine()
    return f"{processor}, {threads}, {extension.instruction_set}, torch {torch.__version__}."


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * (width - 1) + ":" for width in widths], *rows]
    return ["| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in lines]

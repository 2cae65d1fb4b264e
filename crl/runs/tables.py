"""Writes a table that a spreadsheet can open safely."""

import csv
import re
from pathlib import Path
from typing import Any

import pandas as pd


def write_table(path: Path, table: pd.DataFrame) -> None:
    table = table.rename(columns=_as_text)
    texts = set(table.columns)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe = {cell: _as_text(cell) if isinstance(cell, str) else cell for cell in set(table[name])}
        table[name] = table[name].map(safe)
        texts |= set(map(str, safe.values()))
    # Some spreadsheets split a line at semicolons, and would find the start of a cell there.
    risky = any(";" in text for text in texts)
    quoting: Any = csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL
    table.to_csv(path, index=False, quoting=quoting, errors="replace")


def _as_text(text: str) -> str:
    """A spreadsheet would take a cell that starts with one of these signs for a formula."""
    return re.sub(r"(^|(?<=;))(?=\s*[=+\-@])", "'", re.sub(r"[\x00-\x1f\x7f]", " ", text))

"""Writes a table that a spreadsheet can open safely."""

import csv
import re
from pathlib import Path
from typing import Any

import pandas as pd


def write_table(path: Path, table: pd.DataFrame) -> None:
    table = table.rename(columns=_as_text)
    if "recording" in table:
        table["recording"] = table["recording"].map(
            {name: _as_text(name) for name in set(table["recording"])}
        )
    # Some spreadsheets split a line at semicolons, and would find the start of a cell there.
    risky = any(";" in text for text in (*table.columns, *set(table.get("recording", []))))
    quoting: Any = csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL
    table.to_csv(path, index=False, quoting=quoting, errors="replace")


def _as_text(text: str) -> str:
    """A spreadsheet would take a cell that starts with one of these signs for a formula."""
    return re.sub(r"(^|(?<=;))(?=\s*[=+\-@])", "'", re.sub(r"[\x00-\x1f\x7f]", " ", text))

"""What either model makes of a set of recordings."""

from typing import NamedTuple

import pandas as pd

from crl.runs.page import Page


class Answer(NamedTuple):
    file: str
    table: pd.DataFrame
    page: Page  # The answer, how far to trust it, and the plots.
    summary: list[str]  # For the terminal.
    more: tuple[tuple[str, pd.DataFrame], ...] = ()  # Further tables, with their files.

"""Prints the comparison at the end of `pytest bench`, in place of pytest-benchmark's own table."""

from pathlib import Path
from typing import Any

import pytest

from .table import report


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--table", type=Path, help="also write the comparison to this Markdown file")


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any, config: Any) -> None:
    session = config._benchmarksession
    timed = [record for record in session.benchmarks if record and not record.has_error]
    if not timed:
        return
    session.display = lambda _: None
    text = report(timed)
    terminalreporter.write("\n" + text)
    if path := config.getoption("table", None):
        path.write_text(text, encoding="utf-8")

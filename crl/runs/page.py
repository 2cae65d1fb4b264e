"""A report: one self-contained HTML page, from a template. All that it is given is text, never markup."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

REPEAT = "To repeat this run"  # The last heading of every report.
_OPENING = '<!doctype html><html lang="en"><head><meta charset="utf-8">'  # As templates/base.html begins.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("crl.runs"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


class Page:
    """A model's template and its values. The methods append what the command has to say after it."""

    def __init__(self, template: str, **values: Any) -> None:
        self.template, self.values = template, values
        self.appendix: list[tuple[str, str | list[str]]] = []

    def heading(self, text: str) -> None:
        self.appendix.append(("heading", text))

    def paragraph(self, text: str) -> None:
        self.appendix.append(("paragraph", text))

    def items(self, lines: Iterable[str]) -> None:
        self.appendix.append(("items", list(lines)))

    def code(self, text: str) -> None:
        self.appendix.append(("code", text))

    def write(self, path: Path) -> None:
        text = _TEMPLATES.get_template(self.template).render(self.values, appendix=self.appendix)
        path.write_text(text, "utf-8", "replace")


def is_report(path: Path, mentioning: str = "") -> bool:
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    return text.startswith(_OPENING) and f"<h2>{REPEAT}</h2>" in text and mentioning in text

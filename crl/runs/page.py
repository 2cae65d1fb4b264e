"""One self-contained HTML page. Everything that it is given is text, never markup."""

import base64
import io
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

REPEAT = "To repeat this run"  # The last heading of every report.
_OPENING = '<!doctype html><html lang="en"><head><meta charset="utf-8">'
_DOTS_AN_INCH = 130
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 56rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem } h2 { font-size: 1.25rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dae1 }
.good, .doubt { padding: .7rem 1rem; border-left: 5px solid #23803f; background: #ebf6ee }
.doubt { border-color: #b5650a; background: #fdf3e3 }
.scroll { overflow-x: auto } table { border-collapse: collapse; margin: .8rem 0; overflow-wrap: normal }
th, td { padding: .3rem .9rem .3rem 0; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e4e8ed }
figure { margin: 1.2rem 0 } img { max-width: 100% } figcaption { color: #515c6b; font-size: .9rem }
pre { background: #f3f5f8; padding: .8rem; white-space: pre-wrap }
"""


class Page:
    def __init__(self, title: str) -> None:
        self.title, self.parts = title, [f"<h1>{escape(title)}</h1>"]

    def heading(self, text: str) -> None:
        self.parts.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self.parts.append(f"<p>{escape(text)}</p>")

    def verdict(self, text: str, good: bool) -> None:
        self.parts.append(f'<p class="{"good" if good else "doubt"}">{escape(text)}</p>')

    def items(self, lines: Iterable[str]) -> None:
        self.parts.append(f"<ul>{_wrapped('li', lines)}</ul>")

    def code(self, text: str) -> None:
        self.parts.append(f"<pre>{escape(text)}</pre>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [_wrapped("th", header), *(_wrapped("td", row) for row in rows)]
        self.parts.append(f'<div class="scroll"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>')

    def figure(self, figure: Figure, caption: str) -> None:
        picture = io.BytesIO()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of glyphs that the font lacks.
            figure.savefig(picture, format="png", dpi=_DOTS_AN_INCH, metadata={"Software": None})
        source, width = base64.b64encode(picture.getvalue()).decode(), round(96 * figure.get_figwidth())
        self.parts.append(
            f'<figure><img src="data:image/png;base64,{source}" width="{width}" alt="{escape(caption)}">'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )

    def write(self, path: Path) -> None:
        head = [
            _OPENING,
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
            f"<title>{escape(self.title)}</title><style>{_STYLE}</style></head><body>",
        ]
        path.write_text("\n".join([*head, *self.parts, "</body></html>\n"]), "utf-8", "replace")


def is_report(path: Path, mentioning: str = "") -> bool:
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    return text.startswith(_OPENING) and f"<h2>{REPEAT}</h2>" in text and mentioning in text


def new_figure(width: float, height: float) -> Figure:
    """In inches. It needs no window system."""
    return Figure(figsize=(width, height), layout="constrained")


def short(name: str) -> str:
    """A label that fits a plot."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def _wrapped(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

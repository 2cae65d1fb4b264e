"""Matplotlib figures for a report, which holds its pictures within itself."""

import base64
import io
import warnings
from typing import NamedTuple

from matplotlib.figure import Figure

_DOTS_AN_INCH, _CSS_PIXELS_AN_INCH = 130, 96


class Picture(NamedTuple):
    png: str  # In base64.
    width: int  # In CSS pixels.


def to_picture(figure: Figure) -> Picture:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of glyphs that the font lacks.
        figure.savefig(file, format="png", dpi=_DOTS_AN_INCH, metadata={"Software": None})
    width = round(_CSS_PIXELS_AN_INCH * figure.get_figwidth())
    return Picture(base64.b64encode(file.getvalue()).decode(), width)


def new_figure(width: float, height: float) -> Figure:
    """In inches. It needs no window system."""
    return Figure(figsize=(width, height), layout="constrained")


def short(name: str) -> str:
    """A label that fits a plot."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"

"""Checks the options of a reading, from Python, the command line or a plan's file, and makes a `Layout`."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from crl.io.formats.text import Source, read_text
from crl.io.plan import Layout
from crl.io.table import LEAST_FRAMES
from crl.validation import check_integer, check_positive

SEPARATORS = {"\t": "tab", " ": "space"}
_LISTS, _TABLES = ("trial", "columns", "inputs", "labels", "ignore"), ("objects", "units")
_CHOICES = {
    "decimal": (".", ","),
    "clock": ("mm:ss", "hh:mm"),
    "dates": ("day-first", "month-first"),
    "up": ("y", "z"),
    "empty_rows": ("skip", "missing"),
    "layout": ("long", "columns", "rows", "transposed", "blocks"),
}
_NOT_IN_A_FILE = {"timed", "missing_words", "arrangement", "resample"}
_IN_A_FILE = {"layout", *(each.name for each in fields(Layout))} - _NOT_IN_A_FILE


def make_layout(given: Mapping[str, Any], plan: Source | None = None) -> Layout:
    """`given` holds the keywords of `read`. None, and an empty list of names, stand for the default."""
    unset = [name for name in (*_LISTS, *_TABLES) if given.get(name) is not None and len(given[name]) == 0]
    options = _read_file(Path(plan)) if plan is not None else {}
    options |= {name: value for name, value in given.items() if value is not None and name not in unset}
    _check(options)
    for name in _LISTS:
        options[name] = _names(options.get(name, ()))
    options["objects"] = tuple(
        (name, _names(members)) for name, members in options.get("objects", {}).items()
    )
    options["units"] = tuple((name, str(unit)) for name, unit in options.get("units", {}).items())
    options |= {name: str(options[name]) for name in ("time", "array", "sheet", "header") if name in options}
    if "separator" in options:
        spelt = {word: mark for mark, word in SEPARATORS.items()} | {r"\t": "\t"}
        options["separator"] = spelt.get(options["separator"], options["separator"])
    if "missing" in options:
        options["missing"], options["missing_words"] = _missing(_names(options["missing"]))
    layout = Layout(arrangement=options.pop("layout", None), **options)
    _check_spellings(layout)
    return layout


def _read_file(path: Path) -> dict[str, Any]:
    try:
        options = {name.replace("-", "_"): value for name, value in tomllib.loads(read_text(path)).items()}
    except OSError as error:
        raise ValueError(f"Cannot read the plan {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f'{path} is not TOML: {error}. Write each option as in time = "clock".') from None
    if unknown := sorted(set(options) - _IN_A_FILE):
        raise ValueError(f"{path} has no use for {unknown[0]!r}. It takes {', '.join(sorted(_IN_A_FILE))}.")
    return options


def _names(given: Any) -> tuple[str, ...]:
    return tuple(map(str, [given] if np.isscalar(given) else given))


def _missing(cells: tuple[str, ...]) -> tuple[tuple[float, ...] | None, tuple[str, ...]]:
    """Words alone leave the usual placeholders in force."""
    numbers, words = [], []
    for cell in cells:
        try:
            numbers.append(float(cell))
        except ValueError:
            words.append(cell.lower())
    if not np.isfinite(numbers).all():
        raise ValueError("missing takes finite numbers. NaN and infinity always count as missing.")
    return tuple(numbers) if numbers or not words or "none" in words else None, tuple(words)


def _check(options: dict[str, Any]) -> None:
    for name in ("rate", "file_rate"):
        if name in options:
            check_positive(name, options[name])
    if "window" in options:
        check_integer("window", options["window"], minimum=LEAST_FRAMES)
    for name, choices in _CHOICES.items():
        if options.get(name, choices[0]) not in choices:
            spelt = " or ".join(f'"{choice}"' for choice in choices)
            raise ValueError(f"{name} must be {spelt}, got {options[name]!r}.")
    for name in _TABLES:
        if not isinstance(options.get(name, {}), Mapping):
            raise ValueError(f"{name} must be a table of names, got {options[name]!r}.")
    if "objects" in options and "columns" in options:
        raise ValueError("The objects already say which columns to use. Leave out --columns.")
    if "rate" in options and not options.get("resample", True):
        raise ValueError("A rate needs resampling. Leave out rate, or give the files' own as file_rate.")


def _check_spellings(layout: Layout) -> None:
    lines = re.fullmatch(r"([1-9]\d{0,8})(?:-([1-9]\d{0,8}))?", layout.header or "")
    if layout.header not in (None, "none") and (not lines or int(lines[2] or lines[1]) < int(lines[1])):
        raise ValueError(
            f'header must be a line such as 3, lines such as 2-4, or "none", got {layout.header!r}.'
        )
    if layout.separator is not None and not re.fullmatch(r'(?![\w".])[\t -~]', str(layout.separator)):
        raise ValueError(
            f'separator must be one punctuation mark, "tab" or "space", got {layout.separator!r}.'
        )
    for name, unit in layout.units:
        if not unit:
            raise ValueError(f"The unit of {name!r} is {unit!r}. Write it as in --unit time=ms.")

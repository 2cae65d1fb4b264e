"""Compares, sorts and lists the names of columns and files."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache


def made_up_names(count: int) -> list[str]:
    return [f"column_{n}" for n in range(count)]


@lru_cache(maxsize=2**14)  # Several tables of the widest kind.
def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def natural_order(name: str) -> list[tuple[int, str]]:
    """2 comes before 10."""
    return [(len(part) if n % 2 else 0, part) for n, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The names that equal a pattern, or fit one with a *."""
    folded = list(map(fold, patterns))
    return [
        name for name in names if any(fold(name) == each or fnmatchcase(fold(name), each) for each in folded)
    ]

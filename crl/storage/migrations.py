"""Brings the tree of an older archive up to the current format, one version at a time."""

from collections.abc import Callable
from typing import Any

# By the version that it starts from: a function from an archive's kind and tree to the next version's tree.
MIGRATIONS: dict[int, Callable[[str, Any], Any]] = {}


def upgrade(kind: str, tree: Any, version: int, current: int) -> Any:
    for start in range(version, current):
        if start not in MIGRATIONS:
            raise ValueError(f"there is no format version {start}")
        tree = MIGRATIONS[start](kind, tree)
    return tree

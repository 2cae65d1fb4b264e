"""Brings the tree of an older archive up to the current format, one version at a time."""

from collections.abc import Callable
from typing import Any


def _spell_out_architecture(kind: str, tree: Any) -> Any:
    """Version 1 had one encoder, and named a decoder by the recipe that trained it."""
    if kind != "ParameterVAE":
        return tree
    decoder, recipe = tree["architecture"]
    architecture = {
        "encoder": "least_squares",
        "decoder": "additive" if recipe == "default" else decoder,
        "normalize": "kept",
        "read_twice": True,
        "warp": False,
    }
    return {**tree, "architecture": architecture, "rules": None}


# By the version that it starts from: a function from an archive's kind and tree to the next version's tree.
MIGRATIONS: dict[int, Callable[[str, Any], Any]] = {1: _spell_out_architecture}


def upgrade(kind: str, tree: Any, version: int, current: int) -> Any:
    for start in range(version, current):
        if start not in MIGRATIONS:
            raise ValueError(f"there is no format version {start}")
        tree = MIGRATIONS[start](kind, tree)
    return tree

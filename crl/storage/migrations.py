"""Brings the tree of an older archive up to the current format, one version at a time."""

from collections.abc import Callable
from typing import Any


def _from_version_1(kind: str, tree: Any) -> Any:
    if kind == "ParameterVAE":
        # There was one encoder, and the recipe "default" stood for the additive decoder.
        decoder, recipe = tree["architecture"]
        attends = recipe == "paper" and decoder in ("spartan", "transformer")
        architecture = {
            "encoder": "least_squares",
            "decoder": "additive" if recipe == "default" else decoder,
            "normalize": "kept" if attends else "all",
            "read_twice": attends,
            "warp": False,
        }
        return tree | {"architecture": architecture, "rules": None}
    if kind == "MechanismMoE":
        design = {"independent": False, "by_state": False, "rules": None}
        return {"held_out_loss": None} | tree | {"kinked": False, "design": design}
    return tree


# By the version that it starts from: a function from an archive's kind and tree to the next version's tree.
MIGRATIONS: dict[int, Callable[[str, Any], Any]] = {1: _from_version_1}


def upgrade(kind: str, tree: Any, version: int, current: int) -> Any:
    for start in range(version, current):
        if start not in MIGRATIONS:
            raise ValueError(f"there is no format version {start}")
        tree = MIGRATIONS[start](kind, tree)
    return tree

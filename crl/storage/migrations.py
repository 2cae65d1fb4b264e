"""Brings the tree of an older archive up to the current format, one version at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def norms_of_version_1(errors: Sequence[float], n_params: int) -> dict[str, Any]:
    """It kept only the mean of the held-out errors, and not their spread. So the limit is a wide one."""
    reach = np.full(n_params, 4.0)
    misfit = max(errors[-1] if len(errors) else 1.0, 1e-6) ** 0.5
    return {"misfit": misfit, "limit": 5.0, "lowest": -reach, "highest": reach, "widening": 1.0}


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
        sizes, tree = tree["sizes"], dict(tree)
        model = {key: tree.pop(key) for key in ("sizes", "network", "scaling")}
        schema = {"frame": tree.pop("frame"), "n_inputs": sizes["inputs"], "names": None, "input_names": None}
        del tree["architecture"]
        return tree | {
            "schema": schema | {"timed": False, "schedule": None},
            "model": {"architecture": architecture, "rules": None, **model, "step": 1.0},
            "diagnosis": tree["diagnosis"]
            | {"dynamics": "one_step", "reason": "", "error": None, "pca_error": None},
            "norms": norms_of_version_1(tree["history"].get("error", []), sizes["params"]),
        }
    if kind == "MechanismMoE":
        design = {"independent": False, "by_state": False, "rules": None}
        return {"held_out_loss": None} | tree | {"kinked": False, "design": design}
    return tree


def _from_version_2(kind: str, tree: Any) -> Any:
    if kind == "ParameterVAE":
        settings = {"kind" if name == "dynamics" else name: value for name, value in tree["settings"].items()}
        added: dict[str, Any] = (
            {"rivals": [], "spread": None, "split": None}
            if tree["diagnosis"]["dynamics"] == "one_step"
            else {}
        )
        diagnosis = tree["diagnosis"] | {"feedback": None, "resets": 0}
        return tree | {"settings": settings, "model": tree["model"] | added, "diagnosis": diagnosis}
    if kind == "MechanismMoE":
        # Signatures and the check need the recordings, so such a model relies on its network alone.
        diagnosis = tree["diagnosis"] | {"check": None, "experts_hold": True}
        return tree | {
            "signatures": None,
            "misfit": 1.0,
            "bias": None,
            "latent_names": None,
            "diagnosis": diagnosis,
        }
    return tree


# By the version that it starts from: a function from an archive's kind and tree to the next version's tree.
MIGRATIONS: dict[int, Callable[[str, Any], Any]] = {1: _from_version_1, 2: _from_version_2}


def upgrade(kind: str, tree: Any, version: int, current: int) -> Any:
    for start in range(version, current):
        if start not in MIGRATIONS:
            raise ValueError(f"there is no format version {start}")
        tree = MIGRATIONS[start](kind, tree)
    return tree

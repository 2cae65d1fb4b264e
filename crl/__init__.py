"""Finds a system's hidden parameters, and its drift between regimes, from recorded trajectories."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crl.mechanisms.estimator import MechanismMoE
    from crl.models import load
    from crl.parameters.estimator import ParameterVAE
    from crl.parameters.identifiability import agreed_identifiability, identifiability

__all__ = ["MechanismMoE", "ParameterVAE", "agreed_identifiability", "identifiability", "load"]

# Loaded at first use, so that the command line answers without waiting for torch.
_HOMES = {
    "MechanismMoE": "crl.mechanisms.estimator",
    "ParameterVAE": "crl.parameters.estimator",
    "agreed_identifiability": "crl.parameters.identifiability",
    "identifiability": "crl.parameters.identifiability",
    "load": "crl.models",
}
_MODULES = ("io", "metrics", "plots", "systems")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"crl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'crl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]

"""Migrates the pickles of MechanismMoE that release 0.1.0 wrote, which name its classes.

pickle looks a class up in the module that held it, so each of those modules answers from this table.
"""

import pkgutil
from collections.abc import Callable

_CLASSES = {
    "crl.mechanisms.diagnosis:Usual": "crl.mechanisms.outliers:NormalRange",
    "crl.mechanisms.experts:Reader": "crl.mechanisms.experts:EdgeGates",
    "crl.mechanisms.flow:Bend": "crl.mechanisms.flow:MonotoneSpline",
    "crl.mechanisms.front:Front": "crl.mechanisms.front:Preprocessor",
}


def renamed_classes(module: str) -> Callable[[str], type]:
    """The `__getattr__` of that module."""

    def find(name: str) -> type:
        if (old := f"{module}:{name}") not in _CLASSES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_CLASSES[old])

    return find


def add_absent(module: object, name: str) -> None:
    """Sets an optional part to None, if the pickle is older than that part."""
    if not hasattr(module, name):
        setattr(module, name, None)

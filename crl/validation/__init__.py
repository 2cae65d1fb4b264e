"""Checks what users pass in. It needs no torch, so the readers share it with the estimators."""

from crl.validation.arrays import Floats, as_floats, check_groups, check_inputs, check_trajectories
from crl.validation.settings import check_choice, check_integer, check_positive

__all__ = [
    "Floats",
    "as_floats",
    "check_choice",
    "check_groups",
    "check_inputs",
    "check_integer",
    "check_positive",
    "check_trajectories",
]

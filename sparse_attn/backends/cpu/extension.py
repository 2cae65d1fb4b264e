"""Loads the compiled module, or records why it cannot be used."""

import importlib
import os
from typing import Any

import torch

module: Any = None
PROBLEM: str | None = None
INSTRUCTION_SETS: list[str] = []


try:
    module = importlib.import_module("sparse_attn._cpu")
    INSTRUCTION_SETS = module.instruction_sets()
except (ImportError, AttributeError) as error:
    PROBLEM = f"the extension sparse_attn._cpu did not load ({error}). Reinstall with `pip install .`"

instruction_set = os.environ.get("SPARSE_ATTN_ISA") or next(iter(INSTRUCTION_SETS), "")
layout = "auto"  # Tests and benchmarks force "tiled" or "tiny".

if not PROBLEM and instruction_set not in INSTRUCTION_SETS:
    PROBLEM = f"SPARSE_ATTN_ISA is {instruction_set!r}. Unset it, or choose from {INSTRUCTION_SETS}"


def run(direction: str, *call: Any) -> bool:
    """Runs the "forward" or "backward" pass, and returns whether all that it computed was finite."""
    if PROBLEM:
        raise RuntimeError(PROBLEM)
    return getattr(module, direction)(instruction_set, layout, torch.get_num_threads(), *call)

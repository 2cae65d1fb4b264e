"""Loads the compiled module, or records why it cannot be used."""

import importlib
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch

module: Any = None
PROBLEM: str | None = None
INSTRUCTION_SETS: list[str] = []


def _import_extension() -> Any:
    """In a source checkout Python finds the sources first, but `pip install .` put the module elsewhere."""
    package = sys.modules["sparse_attn"]
    if Path(package.__path__[0]).with_name("csrc").is_dir():
        package.__path__ = pkgutil.extend_path(package.__path__, package.__name__)
    return importlib.import_module("sparse_attn._cpu")


try:
    module = _import_extension()
    INSTRUCTION_SETS = module.instruction_sets()
except (ImportError, AttributeError) as error:
    PROBLEM = f"the extension sparse_attn._cpu did not load ({error}). Reinstall with `pip install .`"

instruction_set = os.environ.get("SPARSE_ATTN_ISA") or next(iter(INSTRUCTION_SETS), "")
layout = "auto"  # Tests and benchmarks force "tiled" or "tiny".

if not PROBLEM and instruction_set not in INSTRUCTION_SETS:
    PROBLEM = f"SPARSE_ATTN_ISA is {instruction_set!r}. Unset it, or choose from {INSTRUCTION_SETS}"


def run(direction: str, tensors: dict[str, torch.Tensor | None], options: Any) -> bool:
    """Runs the "forward" or "backward" pass, and returns whether all that it computed was finite."""
    if PROBLEM:
        raise RuntimeError(PROBLEM)
    seed = 0 if tensors["seed"] is None else int(tensors["seed"])
    return getattr(module, direction)(
        tensors, options, seed, instruction_set, layout, torch.get_num_threads()
    )

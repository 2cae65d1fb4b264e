"""Loads the compiled module, or records why it cannot be used."""

import importlib
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import torch

module: Any = None
PROBLEM: str | None = None
INSTRUCTION_SETS: list[str] = []


def _build_failure() -> str | None:
    """The cause that setup.py left in place of the extension."""
    for folder in sys.modules["sparse_attn"].__path__:
        if (record := Path(folder, f"_cpu{EXTENSION_SUFFIXES[0]}").with_suffix(".failed")).is_file():
            return record.read_text("utf-8", "replace").rstrip(".")
    return None


if (_cause := _build_failure()) is not None:
    PROBLEM = (
        f"the extension sparse_attn._cpu was not built. {_cause}. When that is put right, reinstall with "
        "`pip install --no-cache-dir -v .`, which also shows the whole build"
    )
else:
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
    """Runs "forward", "backward" or "infer", and returns whether all that it computed was finite."""
    if PROBLEM:
        raise RuntimeError(PROBLEM)
    return getattr(module, direction)(instruction_set, layout, torch.get_num_threads(), *call)

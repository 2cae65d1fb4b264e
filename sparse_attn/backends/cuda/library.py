"""Loads the compiled library at its first use, or says why it cannot be used."""

import ctypes
import importlib.util
from typing import Any

import torch

entry: Any = None
emulated = False  # The tests load a build that runs on the CPU.


def load(path: str) -> Any:
    launch = ctypes.CDLL(path).sparse_attn_launch
    launch.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    launch.restype = ctypes.c_char_p
    return launch


def problem() -> str | None:
    global entry
    if entry is not None:
        return None
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    found = importlib.util.find_spec("sparse_attn._cuda")
    if found is None or found.origin is None:
        return (
            "it was not built. Install the CUDA toolkit, so that nvcc is found, and run `pip install .` again"
        )
    try:
        entry = load(found.origin)
    except (OSError, AttributeError) as error:
        return f"the library sparse_attn._cuda did not load ({error}). Reinstall with `pip install .`"
    return None

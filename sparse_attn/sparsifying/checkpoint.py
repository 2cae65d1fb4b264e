"""The file from which an interrupted run resumes."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

_FORMAT = "sparse_attn.sparsify 1"


def save(path: Path, state: dict[str, Any]) -> None:
    """An interruption, or a full disk, leaves the last file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": _FORMAT, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any] | None:
    """None if there is no file yet."""
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"checkpoint must name a file in a folder that exists, but is {path}")
    if not path.exists():
        return None
    refusal = ValueError(
        f"{path} is no checkpoint of sparsify, or is damaged. Move it, or choose another name"
    )
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise refusal from error
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise refusal
    return state

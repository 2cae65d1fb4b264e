"""A tree of plain values as JSON, with its arrays set apart under the names of their places."""

import hashlib
import math
from typing import Any

import numpy as np
import torch

Tree = dict[str, Any]  # Of numbers, strings, None, arrays, tensors, lists and further trees.


def sha256(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def encode(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        is_tensor = isinstance(value, torch.Tensor)
        arrays[place] = np.asarray(
            value.numpy(force=True) if isinstance(value, torch.Tensor) else value, order="C"
        )
        return {"$tensor" if is_tensor else "$array": place}
    if isinstance(value, dict):
        return {key: encode(part, f"{place}/{key}", arrays) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [encode(part, f"{place}/{n}", arrays) for n, part in enumerate(value)]
    value = value.item() if isinstance(value, np.generic) else value
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"$array": name}:
            return arrays[name].copy()
        case {"$tensor": name}:
            return torch.from_numpy(arrays[name].copy())
        case {"$float": text}:
            return float(text)
        case dict():
            return {key: decode(part, arrays) for key, part in value.items()}
        case list():
            return [decode(part, arrays) for part in value]
    return value

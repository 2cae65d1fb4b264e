"""Refuses bad arguments, by name."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn._call import accumulation_dtype

GATES = ("sample", "threshold", "open")
NORMALIZATIONS = ("kept", "all")
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | torch.SymBool):
            raise TypeError(f"{name} must be True or False, but is {value!r}")


def check_number(
    name: str, value: Any, low: float = -sys.float_info.max, high: float = sys.float_info.max
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, but is a {type(value).__name__}")
    number = torch.sym_float(value)
    if not low <= number <= high:
        limits = f"in [{low:g}, {high:g}]" if high < sys.float_info.max else "finite"
        limits += f" and at least {low:g}" if high == sys.float_info.max and low > -high else ""
        raise ValueError(f"{name} must be {limits}, but is {value}")
    return number


def check_integer(name: str, value: Any, low: int, high: int = 2**31) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, but is a {type(value).__name__}")
    integer = torch.sym_int(value)
    if not low <= integer <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, but is {value}")
    return integer


def check_tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor. Pad nested tensors, and call to_dense() on sparse ones"
        )
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, but has {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the queries are on {device}. Move it there")


def check_module(name: str, value: Any) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be an nn.Module, but is a {type(value).__name__}")


def check_shape(name: str, value: Tensor, **sizes: int | None) -> None:
    """`sizes` names the dimensions in order. None admits any size."""
    fits = value.ndim == len(sizes)
    for wanted, size in zip(sizes.values(), value.shape, strict=False):
        fits = fits and (wanted is None or wanted == size)
    if not fits:
        layout = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in sizes.items())
        raise ValueError(f"{name} must have shape [{layout}], but has {list(value.shape)}")


def check_operands(
    q: Tensor, k: Tensor, v: Tensor, paths: Tensor | None, query_mask: Tensor | None, enable_gqa: bool
) -> None:
    check_tensor("q", q, FLOATS)
    check_tensor("k", k, [q.dtype], q.device)
    check_tensor("v", v, [q.dtype], q.device)
    check_shape("q", q, B=None, H=None, Nq=None, D=None)
    batch, heads, queries, depth = q.shape
    check_shape("k", k, B=batch, H=None, Nk=None, D=depth)
    key_heads = k.shape[1]
    if key_heads != heads and not (enable_gqa and 0 < key_heads < heads and heads % key_heads == 0):
        raise ValueError(
            f"k has {key_heads} heads, but q has {heads}. They must be equal or, with enable_gqa=True, "
            "those of q must be a multiple of those of k"
        )
    check_shape("v", v, B=batch, H=key_heads, Nk=k.shape[2], Dv=None)
    if paths is not None:
        check_tensor("paths", paths, [accumulation_dtype(q.dtype)], q.device)
        check_shape("paths", paths, B=batch, Nk=k.shape[2], R=None)
    if query_mask is not None:
        check_tensor("query_mask", query_mask, [torch.bool], q.device)
        check_shape("query_mask", query_mask, B=batch, Nq=queries)


def check_window(window: Any) -> tuple[int, int]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window_size must be (left, right), where -1 is no limit, but is {window!r}")
    return check_integer("window_size", window[0], -1), check_integer("window_size", window[1], -1)


def check_softcap(softcap: Any) -> float:
    number = check_number("softcap", softcap, 0, 1e30)
    if 0 < number < 1e-30:
        raise ValueError(f"softcap must be 0, for no cap, or at least 1e-30, but is {softcap}")
    return number


def check_attn_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    check_tensor("attn_mask", mask, [torch.bool, *FLOATS], q.device)
    pairs = (*q.shape[:3], k.shape[2])
    if mask.ndim > 4 or any(m != 1 and m != n for m, n in zip(mask.shape[::-1], pairs[::-1], strict=False)):
        raise ValueError(
            f"attn_mask must broadcast to [B, H, Nq, Nk] = {list(pairs)}, but is {list(mask.shape)}"
        )


def check_gate_bias(
    bias: float | Tensor, heads: int, device: torch.device, dtype: torch.dtype
) -> float | Tensor:
    if not isinstance(bias, Tensor):
        if type(bias) is float and not torch.compiler.is_compiling() and bias == bias:
            return bias
        return check_number("gate_bias", bias, -float("inf"), float("inf"))
    # Like PyTorch's own operators, take a CPU scalar on any device.
    check_tensor("gate_bias", bias, FLOATS, None if bias.ndim == 0 and bias.is_cpu else device)
    if bias.ndim > 0:
        check_shape("gate_bias", bias, H=heads)
    return bias.to(device, dtype)


def check_seed(seed: int | Tensor, device: torch.device) -> Tensor:
    """Returns the seed as an int64 scalar."""
    if not isinstance(seed, Tensor):
        number = check_integer("seed", seed, -(2**63), 2**64 - 1)
        return torch.full((), number - 2**64 if number >= 2**63 else number, dtype=torch.int64, device=device)
    check_tensor("seed", seed, [torch.int64])
    if seed.numel() != 1:
        raise ValueError(f"seed must hold one number, but has shape {list(seed.shape)}")
    return (seed.reshape(()) if seed.ndim else seed).to(device)

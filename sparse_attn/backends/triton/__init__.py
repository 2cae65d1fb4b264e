"""The Triton back end. Triton itself is imported at the first launch."""

import functools
import importlib.util
import os

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import gpu
from sparse_attn.backends.modes import constant_when_compiled
from sparse_attn.backends.record import Backend, Run
from sparse_attn.backends.self_check import passes_self_check

_INTERPRETED = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


@constant_when_compiled
def _problem() -> str | None:
    return _find_problem()


@functools.cache
def _find_problem() -> str | None:
    if not _INTERPRETED and not torch.cuda.is_available():
        return "torch sees no GPU. Set TRITON_INTERPRET=1 before Python starts, to emulate one"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    return None


def _refusal(x: Operands, _: Options) -> str | None:
    if x.q.shape[3] > gpu.MOST_DEPTH or x.v.shape[3] > gpu.MOST_DEPTH:
        return f"its depth is more than {gpu.MOST_DEPTH}"
    return gpu.refusal(x, _INTERPRETED, (8, 0))


@constant_when_compiled
def _kernel(dtype: torch.dtype) -> str:
    """The precision is part of the name, since backward must recompute forward's products bit for bit."""
    coarse = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "triton-tf32" if coarse else "triton"


def _attend(x: Operands, options: Options, run: Run) -> AttentionResult:
    kernel, keys, value_depth = _kernel(x.q.dtype), x.k.shape[2], x.v.shape[3]
    if x.attn_mask is not None and x.trains_mask() and x.attn_mask.shape[3] != keys:
        x = x._replace(attn_mask=x.attn_mask.expand(-1, -1, -1, keys))  # A program owns its keys' gradients.
    if x.q.shape[3] % gpu.DEPTH_MULTIPLE or value_depth % gpu.DEPTH_MULTIPLE:
        q, k, v = (_padded(tensor) for tensor in x[:3])
        x = x._replace(q=q, k=k, v=v)
    result = run(kernel, x, options, keys <= gpu.KEYS_PER_SLAB)
    return (
        result if x.v.shape[3] == value_depth else result._replace(out=result.out[..., :value_depth].clone())
    )


def _padded(tensor: Tensor) -> Tensor:
    spare = -tensor.shape[3] % gpu.DEPTH_MULTIPLE
    return F.pad(tensor, (0, spare)) if spare else tensor


def _trusted(x: Operands, options: Options) -> bool:
    return passes_self_check(_kernel(x.q.dtype), x, options)


BACKEND = Backend(
    "triton",
    "cuda",
    {kernel: gpu.Passes(kernel) for kernel in ("triton", "triton-tf32")},
    _problem,
    _refusal,
    _attend,
    trusted=_trusted,
)

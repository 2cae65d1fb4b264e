"""The three fused back ends: whether each is installed, which calls it serves, and how it is called."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn._modes import constant_when_compiled
from sparse_attn.backends import gpu, ops
from sparse_attn.backends.cpu import extension
from sparse_attn.backends.cuda import library

# Up to this many keys, a row's packed edges are no larger than 64 floats, and the CPU's backward reads them.
# With more it draws them again, which keeps memory linear in the length.
MOST_KEYS_TO_KEEP_EDGES = 2048
MOST_CUDA_TOKENS, MOST_TRITON_DEPTH = 64, 256
# Triton uses wide loads only for rows whose length is a multiple of this. Without them it spills registers.
DEPTH_MULTIPLE = 16

_INTERPRETED = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


class Backend(NamedTuple):
    problem: Callable[[], str | None]  # Why it is unavailable, if it is.
    refusal: Callable[[Operands, Options], str | None]  # Why it cannot serve a call, if it cannot.
    attend: Callable[[Operands, Options], AttentionResult]


def _cpu_refusal(x: Operands, _: Options) -> str | None:
    return None if x.q.is_cpu else f"q is on {x.q.device}"


def _attend_cpu(x: Operands, options: Options) -> AttentionResult:
    dtype, mask = x.q.dtype, x.attn_mask
    sums = accumulation_dtype(dtype)
    if dtype != sums or (mask is not None and mask.dtype not in (sums, torch.bool)):
        x = x.to(sums)
    result = ops.attend("cpu", x, options, x.k.shape[2] <= MOST_KEYS_TO_KEEP_EDGES)
    return result if dtype == sums else result._replace(out=result.out.to(dtype))


def _gpu_refusal(x: Operands, emulated: bool, least: tuple[int, int]) -> str | None:
    q = x.q
    if not (q.is_cuda or (emulated and q.is_cpu)):
        return f"q is on {q.device}"
    if q.dtype == torch.float64:
        return "q is float64"
    if q.is_cuda and _capability(q.device.index) < least:
        return f"it needs an NVIDIA GPU of compute capability {least[0]}.{least[1]} or more"
    return None


@constant_when_compiled
def _capability(device: int) -> tuple[int, int]:
    return gpu.capability(device)


@constant_when_compiled
def _cuda_problem() -> str | None:
    return library.problem()


def _cuda_refusal(x: Operands, options: Options) -> str | None:
    (_, heads, queries, _), (_, key_heads, keys, _) = x.q.shape, x.k.shape
    if queries > MOST_CUDA_TOKENS or keys > MOST_CUDA_TOKENS:
        return f"it has more than {MOST_CUDA_TOKENS} tokens"
    if heads != key_heads or options.softcap or options.window_size != (-1, -1):
        return "it has grouped queries, a window or a soft cap"
    if needs_mask_gradient(x):
        return "attn_mask needs a gradient"
    return _gpu_refusal(x, library.emulated, (7, 5))


def needs_mask_gradient(x: Operands) -> bool:
    return x.attn_mask is not None and x.attn_mask.requires_grad and torch.is_grad_enabled()


@constant_when_compiled
def _triton_problem() -> str | None:
    return _find_triton_problem()


@functools.cache
def _find_triton_problem() -> str | None:
    if not _INTERPRETED and not torch.cuda.is_available():
        return "torch sees no GPU. Set TRITON_INTERPRET=1 before Python starts, to emulate one"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    return None


def _triton_refusal(x: Operands, _: Options) -> str | None:
    if x.q.shape[3] > MOST_TRITON_DEPTH or x.v.shape[3] > MOST_TRITON_DEPTH:
        return f"its depth is more than {MOST_TRITON_DEPTH}"
    return _gpu_refusal(x, _INTERPRETED, (8, 0))


@constant_when_compiled
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def triton_kernel(dtype: torch.dtype) -> str:
    """The precision is part of the name, since backward must recompute forward's products bit for bit."""
    return "triton-tf32" if dtype == torch.float32 and _allows_tf32() else "triton"


def _attend_triton(x: Operands, options: Options) -> AttentionResult:
    kernel, keys, value_depth = triton_kernel(x.q.dtype), x.k.shape[2], x.v.shape[3]
    if needs_mask_gradient(x) and x.attn_mask is not None and x.attn_mask.shape[3] != keys:
        x = x._replace(attn_mask=x.attn_mask.expand(-1, -1, -1, keys))  # A program owns its keys' gradients.
    if x.q.shape[3] % DEPTH_MULTIPLE == 0 and value_depth % DEPTH_MULTIPLE == 0:
        return ops.attend(kernel, x, options, keys <= gpu.KEYS_PER_SLAB)
    q, k, v = (F.pad(t, (0, spare)) if (spare := -t.shape[3] % DEPTH_MULTIPLE) else t for t in x[:3])
    result = ops.attend(kernel, x._replace(q=q, k=k, v=v), options, keys <= gpu.KEYS_PER_SLAB)
    return result._replace(out=result.out[..., :value_depth].clone())


FUSED = {
    "cpu": Backend(lambda: extension.PROBLEM, _cpu_refusal, _attend_cpu),
    "triton": Backend(_triton_problem, _triton_refusal, _attend_triton),
    "cuda": Backend(_cuda_problem, _cuda_refusal, lambda x, options: ops.attend("cuda", x, options, True)),
}

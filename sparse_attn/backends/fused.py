"""The three fused back ends: whether each is installed, which calls it serves, and how it is called."""

import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import torch

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends import ops
from sparse_attn.backends.cpu import extension
from sparse_attn.backends.cuda import library

# Up to this many keys, a row's packed edges are no larger than 64 floats, and the CPU's backward reads them.
# With more it draws them again, which keeps memory linear in the length.
MOST_KEYS_TO_KEEP_EDGES = 2048
MOST_CUDA_TOKENS, MOST_TRITON_DEPTH = 64, 256

_INTERPRETED = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Backend(NamedTuple):
    problem: Callable[[], str | None]  # Why it is unavailable, if it is.
    refusal: Callable[[Operands], str | None]  # Why it cannot serve a call, if it cannot.
    attend: Callable[[Operands, Options], AttentionResult]


def constant_when_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _attend_cpu(x: Operands, options: Options) -> AttentionResult:
    dtype = x.q.dtype
    if dtype != accumulation_dtype(dtype) or x.attn_mask is not None:
        x = x.to(accumulation_dtype(dtype))
    result = ops.attend("cpu", x, options, keeps_edges=x.k.shape[2] <= MOST_KEYS_TO_KEEP_EDGES)
    return result if result.out.dtype == dtype else result._replace(out=result.out.to(dtype))


def _gpu_refusal(x: Operands, emulated: bool) -> str | None:
    if not (x.q.is_cpu if emulated and not x.q.is_cuda else x.q.is_cuda):
        return f"q is on {x.q.device}"
    if x.q.dtype == torch.float64:
        return "q is float64"
    if x.q.is_cuda and not _is_recent(x.q.device.index):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    return None


@constant_when_compiled
def _is_recent(device: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@constant_when_compiled
def _cuda_problem() -> str | None:
    return library.problem()


def _cuda_refusal(x: Operands) -> str | None:
    if max(x.q.shape[2], x.k.shape[2]) > MOST_CUDA_TOKENS:
        return f"it has more than {MOST_CUDA_TOKENS} tokens"
    return _gpu_refusal(x, library.emulated)


@constant_when_compiled
def _triton_problem() -> str | None:
    if not _INTERPRETED and not torch.cuda.is_available():
        return "torch sees no GPU. Set TRITON_INTERPRET=1 before Python starts, to emulate one"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    return None


def _triton_refusal(x: Operands) -> str | None:
    if max(x.q.shape[3], x.v.shape[3]) > MOST_TRITON_DEPTH:
        return f"its depth is more than {MOST_TRITON_DEPTH}"
    return _gpu_refusal(x, _INTERPRETED)


@constant_when_compiled
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _attend_triton(x: Operands, options: Options) -> AttentionResult:
    """The precision is fixed here, since backward must recompute forward's products bit for bit."""
    kernel = "triton-tf32" if x.q.dtype == torch.float32 and _allows_tf32() else "triton"
    return ops.attend(kernel, x, options, keeps_edges=False)


FUSED = {
    "cpu": Backend(
        lambda: extension.PROBLEM, lambda x: None if x.q.is_cpu else f"q is on {x.q.device}", _attend_cpu
    ),
    "triton": Backend(_triton_problem, _triton_refusal, _attend_triton),
    "cuda": Backend(_cuda_problem, _cuda_refusal, lambda x, options: ops.attend("cuda", x, options, True)),
}

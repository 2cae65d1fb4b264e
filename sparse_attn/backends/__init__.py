"""Chooses a back end for each call. Internal: only `available_backends` is public, through `sparse_attn`."""

import warnings

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._modes import constant_when_compiled, transform
from sparse_attn.backends import reference
from sparse_attn.backends.fused import FUSED
from sparse_attn.backends.self_check import passes_self_check

BACKENDS = ("auto", "reference", *FUSED)
# Up to here a tile of Triton would be mostly padding, and the CUDA kernel is the cheaper to launch.
_FEW_TOKENS = 16

_warned: set[str] = set()


def available_backends() -> list[str]:
    """The names that `backend=` can take in this installation, besides "auto"."""
    return ["reference", *(name for name, backend in FUSED.items() if not backend.problem())]


def attend(backend: str, x: Operands, options: Options) -> AttentionResult:
    if backend == "auto":
        backend = _choose(x, options)
    elif backend != "reference":
        if problem := FUSED[backend].problem():
            raise RuntimeError(f'backend="{backend}" is unavailable: {problem}')
        if refusal := FUSED[backend].refusal(x, options) or transform():
            raise ValueError(
                f'backend="{backend}" cannot serve this call: {refusal}. Use backend="auto" or "reference"'
            )
    return (reference if backend == "reference" else FUSED[backend]).attend(x, options)


def _choose(x: Operands, options: Options) -> str:
    """The fastest back end that can serve the call."""
    reasons = []
    for name in _candidates(x):
        backend = FUSED[name]
        if reason := transform() or backend.refusal(x, options) or backend.problem():
            reasons.append(f'"{name}": {reason}')
        elif name == "cpu" or passes_self_check(name, x, options):
            return name
    if reasons and not x.q.is_meta:
        _warn_once("; ".join(reasons))
    return "reference"


def _candidates(x: Operands) -> tuple[str, ...]:
    return _gpu_candidates(x) if x.q.is_cuda else ("cpu",)


def _gpu_candidates(x: Operands) -> tuple[str, ...]:
    few = x.q.shape[2] <= _FEW_TOKENS and x.k.shape[2] <= _FEW_TOKENS
    return ("cuda", "triton") if few else ("triton", "cuda")


@constant_when_compiled
def _warn_once(reasons: str) -> None:
    if reasons not in _warned:
        _warned.add(reasons)
        message = (
            "sparse_attn is using its reference, which is slow and takes memory quadratic in the length. "
            f'Pass backend="reference" to accept that. No kernel can serve the call ({reasons}).'
        )
        warnings.warn(message, RuntimeWarning, stacklevel=5)

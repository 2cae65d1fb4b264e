"""Chooses a back end for each call. Internal: only `available_backends` is public, through `sparse_attn`."""

import warnings

import torch

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import ops, reference
from sparse_attn.backends.fused import FUSED
from sparse_attn.backends.self_check import passes_self_check

BACKENDS = ("auto", "reference", *FUSED)

_warned = False


def available_backends() -> list[str]:
    """The names that `backend=` can take in this installation, besides "auto"."""
    return ["reference", *(name for name, backend in FUSED.items() if not backend.problem())]


def attend(backend: str, operands: Operands, options: Options) -> AttentionResult:
    if backend == "auto":
        backend = _choose(operands)
    elif backend != "reference":
        if problem := FUSED[backend].problem():
            raise RuntimeError(f'backend="{backend}" is unavailable: {problem}')
        if refusal := FUSED[backend].refusal(operands) or ops.refusal(operands):
            raise ValueError(
                f'backend="{backend}" cannot serve this call: {refusal}. Use backend="auto" or "reference"'
            )
    return (reference if backend == "reference" else FUSED[backend]).attend(operands, options)


def _choose(x: Operands) -> str:
    """The fastest back end that can serve the call."""
    if ops.refusal(x):
        return "reference"
    missing = None
    for name in _candidates(x.q.device):
        if FUSED[name].refusal(x):
            continue
        if problem := FUSED[name].problem():
            missing = problem
        elif name == "cpu" or passes_self_check(name, x.q.device, x.q.dtype):
            return name
    if missing and not torch.compiler.is_compiling():
        _warn_once(f"sparse_attn is using its slow reference: {missing}")
    return "reference"


def _candidates(device: torch.device) -> tuple[str, ...]:
    return ("cuda", "triton") if device.type == "cuda" else ("cpu",)


def _warn_once(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(message, RuntimeWarning, stacklevel=5)

"""Chooses a back end for each call. Internal: only `available_backends` is public, through `sparse_attn`."""

import warnings

import torch

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import cpu, reference

BACKENDS = ("auto", "reference", "cpu", "triton", "cuda")

_warned = False


def available_backends() -> list[str]:
    """The names that `backend=` can take in this installation, besides "auto"."""
    return ["reference"] if cpu.extension.PROBLEM else ["reference", "cpu"]


def attend(backend: str, operands: Operands, options: Options) -> AttentionResult:
    if backend in ("triton", "cuda"):
        raise RuntimeError(f'backend="{backend}" is not part of this release. On a GPU, use backend="auto"')
    if backend == "reference":
        return reference.attend(operands, options)
    refusal = cpu.refusal(operands)
    if not refusal and not cpu.extension.PROBLEM:
        return cpu.attend(operands, options)
    if backend == "cpu" and refusal:
        raise ValueError(
            f'backend="cpu" cannot serve this call: {refusal}. Use backend="auto" or "reference"'
        )
    if backend == "cpu":
        raise RuntimeError(f'backend="cpu" is unavailable: {cpu.extension.PROBLEM}')
    if not refusal and not torch.compiler.is_compiling():
        _warn_once(f"sparse_attn is using its slow reference: {cpu.extension.PROBLEM}")
    return reference.attend(operands, options)


def _warn_once(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(message, RuntimeWarning, stacklevel=4)

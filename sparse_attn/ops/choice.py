"""Hands each call to a back end."""

import warnings

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import FUSED, reference
from sparse_attn.backends.modes import constant_when_compiled, is_exported_to_onnx, transform
from sparse_attn.backends.record import Backend
from sparse_attn.ops import autograd, relative

_warned: set[str] = set()


def attend(name: str, x: Operands, options: Options) -> AttentionResult:
    if name == "reference" or is_exported_to_onnx():  # ONNX has no operator for a kernel.
        return reference.attend(x, options)
    if options.relative and relative.can_fold(options) and not _takes_relative(name, x, options):
        x, options = relative.fold(x, options)
    backend = _choose(x, options) if name == "auto" else _named(name, x, options)
    return reference.attend(x, options) if backend is None else backend.attend(x, options, autograd.run)


def _takes_relative(name: str, x: Operands, options: Options) -> bool:
    return any(b.takes_relative(x, options) for b in FUSED.values() if name in ("auto", b.name))


def _refusal(backend: Backend, x: Operands, options: Options) -> str | None:
    if options.relative and not backend.takes_relative(x, options):
        return "it has relative gates beside a soft cap or add_zero_attn"
    return backend.refusal(x, options)


def _named(name: str, x: Operands, options: Options) -> Backend:
    backend = FUSED[name]
    if problem := backend.problem():
        raise RuntimeError(f'backend="{name}" is unavailable: {problem}')
    if refusal := _refusal(backend, x, options) or transform():
        raise ValueError(
            f'backend="{name}" cannot serve this call: {refusal}. Use backend="auto" or "reference"'
        )
    return backend


def _choose(x: Operands, options: Options) -> Backend | None:
    """The fastest fused back end that can serve the call."""
    device_type = _device_type(x)
    candidates: list[Backend] = []
    for backend in FUSED.values():
        if backend.device_type == device_type:
            candidates.insert(0 if backend.leads(x) else len(candidates), backend)
    reasons = [] if candidates else [f"there is none for {device_type}"]
    for backend in candidates:
        if reason := transform() or _refusal(backend, x, options) or backend.problem():
            reasons.append(f'"{backend.name}": {reason}')
        elif backend.trusted(x, options):
            return backend
    if reasons and device_type != "meta":
        _warn_once("; ".join(reasons))
    return None


def _device_type(x: Operands) -> str:
    return "cpu" if x.q.is_cpu else x.q.device.type


@constant_when_compiled
def _warn_once(reasons: str) -> None:
    if reasons not in _warned:
        _warned.add(reasons)
        message = (
            "sparse_attn is using its reference, which is slow and takes memory quadratic in the length. "
            f'Pass backend="reference" to accept that. No kernel can serve the call ({reasons}).'
        )
        warnings.warn(message, RuntimeWarning, stacklevel=5)

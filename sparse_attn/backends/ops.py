"""Registers the two passes as pure PyTorch operators, with autograd and shapes for torch.compile."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import passes
from sparse_attn.backends.cpu.passes import ForwardResult, Upstream

# The fields of Operands, then those of Options. `return_edges` asks for the packed edges.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? paths, Tensor gate_bias, Tensor? attn_mask, Tensor? query_mask, "
    "Tensor? seed, bool is_causal, SymInt query_offset, float dropout_p, float scale, float gate_scale, "
    "str gates, bool straight_through, str normalize, bool add_zero_attn, bool penalty, bool return_edges"
)
_SAVED = "Tensor out, Tensor softmax, Tensor pair_count, Tensor edges, Tensor overflowed"
_UPSTREAM = "Tensor out_grad, Tensor? paths_out_grad, Tensor? penalty_grad"
_OPERANDS = len(Operands._fields)
_ARGUMENTS = _OPERANDS + len(Options._fields)

_library = torch.library.Library("sparse_attn", "DEF")
_library.define(f"forward({_CALL}) -> ({', '.join(['Tensor'] * len(ForwardResult._fields))})")
_library.define(f"backward({_CALL}, {_SAVED}, {_UPSTREAM}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
forward = torch.ops.sparse_attn.forward.default
backward = torch.ops.sparse_attn.backward.default


def _read_call(arguments: tuple) -> tuple[Operands, Options]:
    return Operands(*arguments[:_OPERANDS]), Options(*arguments[_OPERANDS:_ARGUMENTS])


def _unobserved(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps this call, so that it can skip the slow trip through the dispatcher."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    return all(x is None or (type(x) in (Tensor, nn.Parameter) and not x.is_neg()) for x in tensors)


def run(operands: Operands, options: Options) -> ForwardResult:
    """The forward pass, recorded for autograd."""
    if not _unobserved(*operands):
        return ForwardResult(*forward(*operands, *options))
    if torch.is_grad_enabled():
        return ForwardResult(*_Forward.apply(*operands, options, True))
    return passes.forward(operands, options)


def _forward_with_autograd(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options = _read_call(arguments)
    return _Forward.apply(*operands, options, False)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    saved = passes.Saved(*arguments[_ARGUMENTS:-3])
    return tuple(passes.backward(*_read_call(arguments), saved, Upstream(*arguments[-3:])))


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        operands, (ctx.options, direct) = Operands(*arguments[:_OPERANDS]), arguments[_OPERANDS:]
        if direct:
            result = passes.forward(operands, ctx.options)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                result = ForwardResult(*forward(*operands, *ctx.options))
        saved = result.saved()
        ctx.save_for_backward(*operands, *saved)
        ctx.mark_non_differentiable(*saved[1:])
        ctx.set_materialize_grads(False)
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        operands, saved = Operands(*tensors[:_OPERANDS]), passes.Saved(*tensors[_OPERANDS:])
        out_grad, paths_grad, penalty_grad = upstream[:3]
        if out_grad is None:
            out_grad = saved.out.new_zeros(()).expand(saved.out.shape)
        if operands.paths is None:
            paths_grad = None
        grads = Upstream(out_grad, paths_grad, penalty_grad if ctx.options.penalty else None)
        if not torch.is_grad_enabled() and _unobserved(operands.q, *grads) and not _is_batched(grads):
            q, k, v, paths, gate_bias = passes.backward(operands, ctx.options, saved, grads)
        else:
            q, k, v, paths, gate_bias = backward(*operands, *ctx.options, *saved, *grads)
        return (q, k, v, None if paths_grad is None else paths, gate_bias) + (None,) * (_OPERANDS - 3)


def _is_batched(grads: Upstream) -> bool:
    """Vectorised Jacobians pass tensors without storage, which the dispatcher loops over."""
    return not all(grad is None or torch._C._has_storage(grad) for grad in grads)


class _Backward(torch.autograd.Function):
    """Exists so that a second derivative raises, where it would otherwise be a silent zero."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> NoReturn:
        raise RuntimeError('The fused sparse_attention has no second derivative. Use backend="reference"')


_library.impl("forward", lambda *arguments: tuple(passes.forward(*_read_call(arguments))), "CPU")
_library.impl("backward", _run_backward, "CPU")
_library.impl("forward", _forward_with_autograd, "Autograd")
_library.impl("backward", _Backward.apply, "Autograd")


@torch.library.register_fake(forward, lib=_library)
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(passes.allocate_forward(*_read_call(arguments)))


@torch.library.register_fake(backward, lib=_library)
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(passes.allocate_backward(Operands(*arguments[:_OPERANDS]), Upstream(*arguments[-3:])))

"""Registers the two passes as pure PyTorch operators, with autograd and shapes for torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import gpu, results
from sparse_attn.backends.cpu import extension, passes
from sparse_attn.backends.results import ForwardResult, Saved, Upstream

# The fields of Operands, then those of Options, then the kernel. `return_edges` asks for the packed edges.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? paths, Tensor gate_bias, Tensor? attn_mask, Tensor? query_mask, "
    "Tensor? seed, bool is_causal, SymInt query_offset, float dropout_p, float scale, float gate_scale, "
    "str gates, bool straight_through, str normalize, bool add_zero_attn, bool penalty, bool return_edges, "
    "str kernel"
)
_SAVED = "Tensor out, Tensor softmax, Tensor pair_count, Tensor edges, Tensor overflowed"
_UPSTREAM = "Tensor out_grad, Tensor? paths_out_grad, Tensor? penalty_grad"
_OPERANDS = len(Operands._fields)
_KERNEL = _OPERANDS + len(Options._fields)

_library = torch.library.Library("sparse_attn", "DEF")
_library.define(f"forward({_CALL}) -> ({', '.join(['Tensor'] * len(ForwardResult._fields))})")
_library.define(f"backward({_CALL}, {_SAVED}, {_UPSTREAM}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
forward = torch.ops.sparse_attn.forward.default
backward = torch.ops.sparse_attn.backward.default


def _read_call(arguments: tuple) -> tuple[Operands, Options]:
    return Operands(*arguments[:_OPERANDS]), Options(*arguments[_OPERANDS:_KERNEL])


def _passes(kernel: str) -> Any:
    return passes if kernel == "cpu" else gpu.Passes(kernel)


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps this call, so that it can skip the slow trip through the dispatcher."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    return all(x is None or (type(x) in (Tensor, nn.Parameter) and not x.is_neg()) for x in tensors)


def refusal(x: Operands) -> str | None:
    """Why no fused kernel can serve a call, if none can."""
    if x.attn_mask is not None and x.attn_mask.requires_grad and torch.is_grad_enabled():
        return "attn_mask needs a gradient"
    return transformed()


def transformed() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "it runs under torch.func"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    return None


def can_fuse(x: Tensor) -> bool:
    """Whether the CPU's float32 kernels may take the place of plain layers on `x` now."""
    if extension.PROBLEM or not unobserved(x) or torch._C._is_any_autocast_enabled() or transformed():
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def is_plain_backward(*grads: Tensor | None) -> bool:
    """Not if it is recorded, traced, or part of a vectorised Jacobian, whose tensors have no storage."""
    if torch.is_grad_enabled() or not unobserved(*grads):
        return False
    return all(grad is None or torch._C._has_storage(grad) for grad in grads)


def differentiate(
    function: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    """The backward pass of a kernel, through its reference `function`, which returns a tuple."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that a tensor that is passed twice gets each share once.
        inputs = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        pairs = [pair for pair in zip(function(*inputs), upstream, strict=True) if pair[0].requires_grad]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    results, given = zip(*pairs, strict=True)
    grads = iter(torch.autograd.grad(results, wanted, given, create_graph=again))
    return [next(grads) if need else None for need in needed]


def attend(kernel: str, x: Operands, options: Options, keeps_edges: bool) -> AttentionResult:
    """With `keeps_edges`, backward reads forward's packed edges. Otherwise it draws them again."""
    packed = options.return_edges or (keeps_edges and torch.is_grad_enabled() and options.gates != "open")
    result = _run(kernel, x, options._replace(return_edges=packed))
    return AttentionResult(
        result.out,
        None if x.paths is None else result.paths_out,
        result.penalty if options.penalty else None,
        results.unpack_edges(result.edges, x.k.shape[2]) if options.return_edges else None,
    )


def _run(kernel: str, operands: Operands, options: Options) -> ForwardResult:
    """The forward pass, recorded for autograd."""
    if not unobserved(*operands):
        return ForwardResult(*forward(*operands, *options, kernel))
    if torch.is_grad_enabled():
        return ForwardResult(*_Forward.apply(*operands, options, kernel, True))
    return _passes(kernel).forward(operands, options)


def _forward_with_autograd(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options = _read_call(arguments)
    return _Forward.apply(*operands, options, arguments[_KERNEL], False)


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_passes(arguments[_KERNEL]).forward(*_read_call(arguments)))


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    saved, upstream = Saved(*arguments[_KERNEL + 1 : -3]), Upstream(*arguments[-3:])
    return tuple(_passes(arguments[_KERNEL]).backward(*_read_call(arguments), saved, upstream))


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        operands, (ctx.options, ctx.kernel, direct) = Operands(*arguments[:_OPERANDS]), arguments[_OPERANDS:]
        if direct:
            result = _passes(ctx.kernel).forward(operands, ctx.options)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                result = ForwardResult(*forward(*operands, *ctx.options, ctx.kernel))
        saved = result.saved()
        ctx.save_for_backward(*operands, *saved)
        ctx.mark_non_differentiable(*saved[1:])
        ctx.set_materialize_grads(False)
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        operands, saved = Operands(*tensors[:_OPERANDS]), Saved(*tensors[_OPERANDS:])
        out_grad, paths_grad, penalty_grad = upstream[:3]
        if out_grad is None:
            out_grad = saved.out.new_zeros(()).expand(saved.out.shape)
        if operands.paths is None:
            paths_grad = None
        grads = Upstream(out_grad, paths_grad, penalty_grad if ctx.options.penalty else None)
        if is_plain_backward(operands.q, *grads):
            q, k, v, paths, gate_bias = _passes(ctx.kernel).backward(operands, ctx.options, saved, grads)
        else:
            q, k, v, paths, gate_bias = backward(*operands, *ctx.options, ctx.kernel, *saved, *grads)
        return (q, k, v, None if paths_grad is None else paths, gate_bias) + (None,) * (_OPERANDS - 2)


class _Backward(torch.autograd.Function):
    """Exists so that a second derivative raises, where it would otherwise be a silent zero."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> NoReturn:
        raise RuntimeError('The fused sparse_attention has no second derivative. Use backend="reference"')


for _device in ("CPU", "CUDA"):
    _library.impl("forward", _run_forward, _device)
    _library.impl("backward", _run_backward, _device)
_library.impl("forward", _forward_with_autograd, "Autograd")
_library.impl("backward", _Backward.apply, "Autograd")


@torch.library.register_fake(forward, lib=_library)
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(results.allocate_forward(*_read_call(arguments)))


@torch.library.register_fake(backward, lib=_library)
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(results.allocate_backward(Operands(*arguments[:_OPERANDS]), Upstream(*arguments[-3:])))

"""Gives every kernel its autograd, and its place in torch.compile as a pair of pure operators."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import FUSED, results
from sparse_attn.backends.modes import is_plain_backward, unobserved, untransformed_apply
from sparse_attn.backends.results import ForwardResult, Gradients, Saved, Upstream

# The fields of Operands and Options, and the kernel. `return_edges` asks for the packed edges. Exported
# programs hold these arguments by their places, so a new option goes last, with a default.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? paths, Tensor gate_bias, Tensor? attn_mask, Tensor? query_mask, "
    "Tensor? seed, bool is_causal, SymInt query_offset, float dropout_p, float scale, float gate_scale, "
    "str gates, bool straight_through, str normalize, bool add_zero_attn, bool penalty, bool return_edges, "
    "str kernel, SymInt[2] window_size=[-1, -1], bool enable_gqa=False, float softcap=0.0, "
    "bool relative=False"
)
_SAVED = "Tensor out, Tensor softmax, Tensor? pair_count, Tensor? edges, Tensor? overflowed"
_UPSTREAM = "Tensor out_grad, Tensor? paths_out_grad, Tensor? penalty_grad, bool wants_bias, bool wants_mask"
_OPERANDS, _KERNEL = len(Operands._fields), len(Operands._fields) + Options._fields.index("window_size")
_DIFFERENTIABLE, _RETURN_EDGES = len(Gradients._fields), Options._fields.index("return_edges")
_BEFORE_CALL = len(Saved._fields) + len(Upstream._fields)

_library = torch.library.Library("sparse_attn", "DEF")
_library.define(f"forward({_CALL}) -> ({', '.join(['Tensor'] * len(ForwardResult._fields))})")
_library.define(f"backward({_SAVED}, {_UPSTREAM}, {_CALL}) -> ({', '.join(['Tensor'] * _DIFFERENTIABLE)})")
forward = torch.ops.sparse_attn.forward.default
backward = torch.ops.sparse_attn.backward.default

PASSES = {kernel: passes for backend in FUSED.values() for kernel, passes in backend.passes.items()}


def run(kernel: str, x: Operands, options: Options, keeps_edges: bool) -> AttentionResult:
    """With `keeps_edges`, backward reads forward's packed edges. Otherwise it finds them again."""
    returns_edges, recorded = options.return_edges, torch.is_grad_enabled()
    if keeps_edges and recorded and options.gates != "open":  # `_replace` would be slower.
        options = Options._make((*options[:_RETURN_EDGES], True, *options[_RETURN_EDGES + 1 :]))
    if not unobserved(*x):
        out, paths, penalty, _, _, edges, _ = _present(forward(*to_arguments(kernel, x, options)), x, options)
    elif recorded:
        out, paths, penalty, edges = _apply_direct(*x[:_DIFFERENTIABLE], (kernel, x, options, returns_edges))
    else:
        out, paths, penalty, _, _, edges, _ = PASSES[kernel].forward(x, options)
    edges = results.unpack_edges(edges, x.k.shape[2]) if returns_edges and edges is not None else None
    return AttentionResult(out, paths, penalty, edges)


def to_arguments(kernel: str, x: Operands, options: Options) -> tuple[Any, ...]:
    values = (*x._replace(gate_bias=x.bias_per_head()), *options)
    return (*values[:_KERNEL], kernel, *values[_KERNEL:])


def _from_arguments(arguments: tuple[Any, ...]) -> tuple[str, Operands, Options]:
    options = Options(*arguments[_OPERANDS:_KERNEL], *arguments[_KERNEL + 1 :])
    left, right = options.window_size
    return arguments[_KERNEL], Operands(*arguments[:_OPERANDS]), options._replace(window_size=(left, right))


def _as_tensors(result: ForwardResult) -> tuple[Tensor, ...]:
    """An operator cannot return None, so a part that was not asked for is an empty tensor."""
    *parts, overflowed = result
    if overflowed is None:
        overflowed = result.out.new_zeros(() if result.out.is_cpu else 0, dtype=torch.bool)
    return *(result.softmax.new_empty(0) if part is None else part for part in parts), overflowed


def _present(tensors: tuple[Tensor, ...], x: Operands, options: Options) -> ForwardResult:
    present = True, x.paths is not None, options.penalty, True, options.penalty, options.return_edges, True
    return ForwardResult._make(
        part if wanted else None for part, wanted in zip(tensors, present, strict=True)
    )


def _save(ctx: Any, kernel: str, x: Operands, options: Options, result: ForwardResult) -> None:
    q, k, v, paths, bias, attn_mask, query_mask, seed = x
    fixed = type(bias) is float
    ctx.call = kernel, options, bias if fixed else None
    ctx.save_for_backward(
        q, k, v, paths, None if fixed else bias, attn_mask, query_mask, seed, result.out, *result[3:]
    )
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, direct: bool, out_grad: Any, paths_grad: Any, penalty_grad: Any
) -> tuple[Tensor | None, ...]:
    (kernel, options, fixed_bias), tensors = ctx.call, ctx.saved_tensors
    q, k, v, paths, bias, attn_mask, query_mask, seed, *rest = tensors
    x = Operands(q, k, v, paths, fixed_bias if bias is None else bias, attn_mask, query_mask, seed)
    saved, needed = Saved(*rest), ctx.needs_input_grad
    if out_grad is None:
        out_grad = saved.out.new_zeros(()).expand(saved.out.shape)
    paths_grad, penalty_grad = (
        None if paths is None else paths_grad,
        penalty_grad if options.penalty else None,
    )
    upstream = Upstream(out_grad, paths_grad, penalty_grad, needed[4], attn_mask is not None and needed[5])
    if is_plain_backward(out_grad, paths_grad, penalty_grad) and (direct or unobserved(*x)):
        return PASSES[kernel].backward(x, options, saved, upstream)
    gradients = backward(*saved, *upstream, *to_arguments(kernel, x, options))
    present = True, True, True, paths_grad is not None, upstream.wants_bias, upstream.wants_mask
    return tuple(part if wanted else None for part, wanted in zip(gradients, present, strict=True))


class _Direct(torch.autograd.Function):
    """An eager call, which skips the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        kernel, x, options, returns_edges = arguments[-1]
        result = PASSES[kernel].forward(x, options)
        _save(ctx, kernel, x, options, result)
        return result.out, result.paths_out, result.penalty, result.edges if returns_edges else None

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, True, *upstream[:3]), None


_apply_direct = untransformed_apply(_Direct)


class _Forward(torch.autograd.Function):
    """The registered operator's autograd."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            tensors = forward(*arguments)
        kernel, x, options = _from_arguments(arguments)
        _save(ctx, kernel, x, options, _present(tensors, x, options))
        ctx.mark_non_differentiable(*tensors[3:])
        ctx.others = len(arguments) - _DIFFERENTIABLE
        return tensors

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, False, *upstream[:3]), *[None] * ctx.others


class _Backward(torch.autograd.Function):
    """Exists so that a second derivative raises, where it would otherwise be a silent zero."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> NoReturn:
        raise RuntimeError('The fused sparse_attention has no second derivative. Use backend="reference"')


def _run_forward(*arguments: Any, shapes_only: bool = False) -> tuple[Tensor, ...]:
    kernel, x, options = _from_arguments(arguments)
    return _as_tensors((results.allocate_forward if shapes_only else PASSES[kernel].forward)(x, options))


def _run_backward(*arguments: Any, shapes_only: bool = False) -> tuple[Tensor, ...]:
    saved = Saved(*arguments[: len(Saved._fields)])
    upstream = Upstream(*arguments[len(saved) : _BEFORE_CALL])
    kernel, x, options = _from_arguments(arguments[_BEFORE_CALL:])
    if shapes_only:
        gradients = results.allocate_backward(x, saved, upstream)
    else:
        gradients = PASSES[kernel].backward(x, options, saved, upstream)
    return tuple(saved.softmax.new_empty(0) if part is None else part for part in gradients)


for _device in ("CPU", "CUDA"):
    _library.impl("forward", _run_forward, _device)
    _library.impl("backward", _run_backward, _device)
_library.impl("forward", _Forward.apply, "Autograd")
_library.impl("backward", _Backward.apply, "Autograd")
torch.library.register_fake(forward, lambda *given: _run_forward(*given, shapes_only=True), lib=_library)
torch.library.register_fake(backward, lambda *given: _run_backward(*given, shapes_only=True), lib=_library)

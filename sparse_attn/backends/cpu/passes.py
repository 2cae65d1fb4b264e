"""Allocates the kernel's results and runs it, again in float64 where float32 overflowed."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import extension

KEYS_PER_WORD = 32


class Saved(NamedTuple):
    """What backward needs from forward."""

    out: Tensor
    softmax: Tensor  # [B, H, Nq, 2]: each row's shift and 1 / denominator
    pair_count: Tensor  # [B]: allowed pairs, at least 1
    edges: Tensor  # int32 [B, H, Nq, words]
    overflowed: Tensor  # bool []: whether forward ran in float64, so that `softmax` is of no use


class ForwardResult(NamedTuple):
    """An operator cannot return None, so a part that was not asked for is an empty tensor."""

    out: Tensor
    paths_out: Tensor
    penalty: Tensor
    softmax: Tensor
    pair_count: Tensor
    edges: Tensor
    overflowed: Tensor

    def saved(self) -> Saved:
        return Saved(self.out, self.softmax, self.pair_count, self.edges, self.overflowed)


class Upstream(NamedTuple):
    out_grad: Tensor
    paths_out_grad: Tensor | None
    penalty_grad: Tensor | None


class Gradients(NamedTuple):
    q_grad: Tensor
    k_grad: Tensor
    v_grad: Tensor
    paths_grad: Tensor
    gate_bias_grad: Tensor


def allocate_forward(x: Operands, options: Options) -> ForwardResult:
    batch, heads, queries, _ = x.q.shape
    words = (x.k.shape[2] + KEYS_PER_WORD - 1) // KEYS_PER_WORD
    return ForwardResult(
        out=_laid_out_like(x.q, x.v.shape[3]),
        paths_out=x.q.new_empty(0 if x.paths is None else (batch, queries, x.paths.shape[2])),
        penalty=x.q.new_empty(batch if options.penalty else 0),
        softmax=x.q.new_empty(batch, heads, queries, 2),
        pair_count=x.q.new_empty(batch if options.penalty else 0),
        edges=x.q.new_zeros((batch, heads, queries, words) if options.return_edges else 0, dtype=torch.int32),
        overflowed=x.q.new_zeros((), dtype=torch.bool),
    )


def allocate_backward(x: Operands, upstream: Upstream) -> Gradients:
    q, k, v = (_laid_out_like(tensor, tensor.shape[3]) for tensor in (x.q, x.k, x.v))
    paths = x.q.new_empty(0 if x.paths is None or upstream.paths_out_grad is None else x.paths.shape)
    return Gradients(q, k, v, paths, x.q.new_empty(x.q.shape[1]))


def forward(x: Operands, options: Options, given_edges: Tensor | None = None) -> ForwardResult:
    result = allocate_forward(x, options)
    if not _run("forward", x, options, given_edges, result):
        _copy(result, forward(x.to(torch.float64), options))
        result.overflowed.fill_(True)
    return result


def backward(x: Operands, options: Options, saved: Saved, upstream: Upstream) -> Gradients:
    gradients = allocate_backward(x, upstream)
    edges = saved.edges if options.return_edges else None
    read = {**saved._asdict(), **upstream._asdict()}
    if saved.overflowed or not _run("backward", x, options, edges, gradients, **read):
        if edges is None:
            edges = forward(x, options._replace(return_edges=True)).edges
        x, options = x.to(torch.float64), options._replace(return_edges=True)
        optional = (upstream.paths_out_grad, upstream.penalty_grad)
        upstream = Upstream(upstream.out_grad.double(), *(g if g is None else g.double() for g in optional))
        _copy(gradients, backward(x, options, forward(x, options, edges).saved(), upstream))
    return gradients


def unpack_edges(words: Tensor, keys: int) -> Tensor:
    bits = 1 << torch.arange(KEYS_PER_WORD, dtype=torch.int32)
    return (words[..., None] & bits).bool().flatten(-2)[..., :keys].contiguous()


def _run(
    direction: str,
    x: Operands,
    options: Options,
    edges: Tensor | None,
    results: ForwardResult | Gradients,
    /,
    **read: Tensor | None,
) -> bool:
    """Fills `results`. Returns False if float64 might do better."""
    if 0 in x.q.shape[:3] or x.k.shape[2] == 0:
        for tensor in results:
            tensor.zero_()
        return True
    tensors = {**x._asdict(), **results._asdict(), **read, "given_edges": edges}
    if not options.penalty:
        tensors["penalty"] = None
    if not options.return_edges:
        tensors["edges"] = None
    return extension.run(direction, tensors, options) or x.q.dtype == torch.float64


def _copy(targets: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _laid_out_like(tensor: Tensor, width: int) -> Tensor:
    """Keeps the heads inside the tokens if `tensor` does, so that a layer can merge them without a copy."""
    batch, heads, tokens, _ = tensor.shape
    row = max(width, 1)
    if tensor.stride(1) < tensor.stride(2):
        return tensor.new_empty_strided(
            (batch, heads, tokens, width), (tokens * heads * row, row, heads * row, 1)
        )
    return tensor.new_empty(batch, heads, tokens, width)

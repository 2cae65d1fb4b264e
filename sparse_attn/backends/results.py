"""What the passes of every fused kernel take and return, and how it is laid out."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options, accumulation_dtype

KEYS_PER_WORD = 32


class Saved(NamedTuple):
    """What backward needs from forward."""

    out: Tensor
    softmax: Tensor  # [B, H, Nq, 2]: each row's shift and 1 / denominator
    pair_count: Tensor | None  # [B]: allowed pairs, at least 1
    edges: Tensor | None  # int32 [B, H, Nq, words]. The bits past the last key mean nothing.
    # bool []: whether the CPU ran forward in float64, so that `softmax` is of no use
    overflowed: Tensor | None


class ForwardResult(NamedTuple):
    out: Tensor
    paths_out: Tensor | None
    penalty: Tensor | None
    softmax: Tensor
    pair_count: Tensor | None
    edges: Tensor | None
    overflowed: Tensor | None

    def saved(self) -> Saved:
        return Saved(self.out, self.softmax, self.pair_count, self.edges, self.overflowed)


class Upstream(NamedTuple):
    """What autograd hands to backward, and which of the rarer gradients it wants back."""

    out_grad: Tensor
    paths_out_grad: Tensor | None
    penalty_grad: Tensor | None
    wants_bias: bool = False
    wants_mask: bool = False


class Gradients(NamedTuple):
    q_grad: Tensor
    k_grad: Tensor
    v_grad: Tensor
    paths_grad: Tensor | None
    gate_bias_grad: Tensor | None  # [H]
    mask_grad: Tensor | None


_Parts = TypeVar("_Parts", ForwardResult, Gradients)


def allocate_forward(x: Operands, options: Options) -> ForwardResult:
    q, _, v, paths = x[:4]
    (batch, heads, queries, depth), (_, _, keys, value_depth) = q.shape, v.shape
    softmax = q.new_empty((batch, heads, queries, 2), dtype=accumulation_dtype(q.dtype))
    penalty = pair_count = edges = None
    if options.penalty:
        penalty = softmax.new_empty((batch,))
        pair_count = torch.empty_like(penalty)
    if options.return_edges:
        words = (keys + KEYS_PER_WORD - 1) // KEYS_PER_WORD
        edges = q.new_empty((batch, heads, queries, words), dtype=torch.int32)
    if paths is not None:
        paths = softmax.new_empty((batch, queries, paths.shape[2]))
    out = (
        torch.empty_like(q) if depth == value_depth and q.is_contiguous() else _laid_out_like(q, value_depth)
    )
    return ForwardResult(out, paths, penalty, softmax, pair_count, edges, None)


def allocate_backward(x: Operands, saved: Saved, upstream: Upstream) -> Gradients:
    q, k, v, paths, _, mask = x[:6]
    sums = saved.softmax.new_empty
    # `empty_like` is the quickest way, which counts in a small call.
    q_grad, k_grad, v_grad = [
        torch.empty_like(t) if t.is_contiguous() else _laid_out_like(t, t.shape[3]) for t in (q, k, v)
    ]
    return Gradients(
        q_grad,
        k_grad,
        v_grad,
        None if paths is None or upstream.paths_out_grad is None else sums((*paths.shape,)),
        sums(q.shape[1]) if upstream.wants_bias else None,
        sums(mask.shape) if upstream.wants_mask and mask is not None else None,
    )


def has_pairs(x: Operands) -> bool:
    batch, heads, queries, _ = x.q.shape
    return batch * heads * queries * x.k.shape[2] > 0


def zeroed(parts: _Parts) -> _Parts:
    for part in parts:
        if part is not None:
            part.zero_()
    return parts


def unpack_edges(words: Tensor, keys: int) -> Tensor:
    bits = 1 << torch.arange(KEYS_PER_WORD, dtype=torch.int32, device=words.device)
    return (words[..., None] & bits).bool().flatten(-2)[..., :keys].contiguous()


def _laid_out_like(tensor: Tensor, width: int) -> Tensor:
    """Keeps the heads inside the tokens if `tensor` does, so that a layer can merge them without a copy."""
    batch, heads, tokens, _ = tensor.shape
    _, head_stride, token_stride, _ = tensor.stride()
    if head_stride < token_stride:
        row = max(width, 1)
        return tensor.new_empty_strided(
            (batch, heads, tokens, width), (tokens * heads * row, row, heads * row, 1)
        )
    return tensor.new_empty((batch, heads, tokens, width))

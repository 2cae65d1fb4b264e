"""What the passes of every fused kernel return, and how it is laid out."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options

KEYS_PER_WORD = 32


class Saved(NamedTuple):
    """What backward needs from forward."""

    out: Tensor
    softmax: Tensor  # [B, H, Nq, 2]: each row's shift and 1 / denominator
    pair_count: Tensor  # [B]: allowed pairs, at least 1
    edges: Tensor  # int32 [B, H, Nq, words]
    overflowed: Tensor  # bool []: whether the CPU ran forward in float64, so that `softmax` is of no use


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
    sums = x.gate_bias.new_empty
    return ForwardResult(
        out=_laid_out_like(x.q, x.v.shape[3]),
        paths_out=sums(0 if x.paths is None else (batch, queries, x.paths.shape[2])),
        penalty=sums(batch if options.penalty else 0),
        softmax=sums(batch, heads, queries, 2),
        pair_count=sums(batch if options.penalty else 0),
        edges=x.q.new_zeros((batch, heads, queries, words) if options.return_edges else 0, dtype=torch.int32),
        overflowed=x.q.new_zeros(() if x.q.is_cpu else 0, dtype=torch.bool),
    )


def allocate_backward(x: Operands, upstream: Upstream) -> Gradients:
    q, k, v = (_laid_out_like(tensor, tensor.shape[3]) for tensor in (x.q, x.k, x.v))
    paths = x.gate_bias.new_empty(0 if x.paths is None or upstream.paths_out_grad is None else x.paths.shape)
    return Gradients(q, k, v, paths, x.gate_bias.new_empty(x.q.shape[1]))


def has_pairs(x: Operands) -> bool:
    return 0 not in x.q.shape[:3] and x.k.shape[2] > 0


def unpack_edges(words: Tensor, keys: int) -> Tensor:
    bits = 1 << torch.arange(KEYS_PER_WORD, dtype=torch.int32, device=words.device)
    return (words[..., None] & bits).bool().flatten(-2)[..., :keys].contiguous()


def _laid_out_like(tensor: Tensor, width: int) -> Tensor:
    """Keeps the heads inside the tokens if `tensor` does, so that a layer can merge them without a copy."""
    batch, heads, tokens, _ = tensor.shape
    row = max(width, 1)
    if tensor.stride(1) < tensor.stride(2):
        return tensor.new_empty_strided(
            (batch, heads, tokens, width), (tokens * heads * row, row, heads * row, 1)
        )
    return tensor.new_empty(batch, heads, tokens, width)

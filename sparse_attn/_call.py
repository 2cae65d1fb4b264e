"""One call of the operator, as every back end receives and answers it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    paths: Tensor | None
    gate_bias: Tensor  # [H]
    attn_mask: Tensor | None  # four dimensions, each of them full or 1
    query_mask: Tensor | None
    seed: Tensor | None  # present if anything is drawn

    def to(self, dtype: torch.dtype) -> "Operands":
        """Casts the floating-point tensors."""
        q, k, v, paths, gate_bias, mask, query_mask, seed = self
        paths = None if paths is None else paths.to(dtype)
        mask = mask if mask is None or mask.dtype == torch.bool else mask.to(dtype)
        return Operands(
            q.to(dtype), k.to(dtype), v.to(dtype), paths, gate_bias.to(dtype), mask, query_mask, seed
        )


class Options(NamedTuple):
    is_causal: bool = False
    query_offset: int = 0
    dropout_p: float = 0.0
    scale: float = 1.0
    gate_scale: float = 1.0
    gates: str = "sample"
    straight_through: bool = True
    normalize: str = "kept"
    add_zero_attn: bool = False
    penalty: bool = True
    return_edges: bool = False


class AttentionResult(NamedTuple):
    """What `sparse_attention` returns. The parts that were not asked for are None."""

    out: Tensor
    """[B, H, Nq, Dv], in the dtype of the inputs."""
    paths: Tensor | None
    """[B, Nq, R]: the given paths, summed over each query's edges in all heads."""
    logit_penalty: Tensor | None
    """[B]: the mean of e^l + e^-l over heads and allowed pairs."""
    edges: Tensor | None
    """Bool [B, H, Nq, Nk]."""


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, paths and the penalty, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32

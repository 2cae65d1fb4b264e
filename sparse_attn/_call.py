"""One call of the operator, as every back end receives and answers it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    paths: Tensor | None
    gate_bias: Tensor | float  # a tensor is [] or [H]
    attn_mask: Tensor | None  # four dimensions, each of them full or 1
    query_mask: Tensor | None
    seed: Tensor | None  # present if anything is drawn

    def to(self, dtype: torch.dtype) -> "Operands":
        """Casts the floating-point tensors."""
        return Operands._make(
            x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.is_floating_point() else x
            for x in self
        )

    def trains_mask(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.requires_grad and torch.is_grad_enabled()

    def bias_per_head(self) -> Tensor:
        heads = self.q.shape[1]
        if isinstance(self.gate_bias, Tensor):
            return self.gate_bias.expand(heads)
        # A product stays symbolic, so that annealing does not recompile, and overflows to infinity.
        return self.q.new_ones(heads, dtype=accumulation_dtype(self.q.dtype)) * self.gate_bias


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
    window_size: tuple[int, int] = (-1, -1)
    enable_gqa: bool = False
    softcap: float = 0.0
    relative: bool = False

    def band(self) -> tuple[int | None, int | None]:
        """The least and the greatest j - i that the window and `is_causal` allow. None is no limit."""
        left, right = self.window_size[0], 0 if self.is_causal else self.window_size[1]
        return (
            None if left < 0 else self.query_offset - left,
            None if right < 0 else self.query_offset + right,
        )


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

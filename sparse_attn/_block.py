"""One pre-norm block of the stack. In narrow stacks on the CPU, its token-wise parts are fused."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn._call import AttentionResult
from sparse_attn._layer import SparseCausalAttention
from sparse_attn.backends import rowwise
from sparse_attn.backends.rowwise import Step

_WIDEST_FUSED = 96
_STOCK = (nn.LayerNorm, SparseCausalAttention, nn.Sequential, nn.LayerNorm, nn.Linear, nn.GELU, nn.Linear)


class Block(nn.Module):
    def __init__(self, attention: SparseCausalAttention, dim_feedforward: int, **placement: Any) -> None:
        super().__init__()
        width = attention.embed_dim
        self.attention_norm = nn.LayerNorm(width, **placement)
        self.attention = attention
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width, **placement),
            nn.Linear(width, dim_feedforward, **placement),
            nn.GELU(),
            nn.Linear(dim_feedforward, width, **placement),
        )

    def forward(self, tokens: Tensor, context: Tensor | None, **arguments: Any) -> AttentionResult:
        attention = self.attention
        if self._can_fuse(tokens):
            return self._fused(tokens, context, arguments)
        queries = self.attention_norm(tokens)
        keys = queries if context is None else torch.cat([queries, self.attention_norm(context)], 1)
        result = attention.attend(queries, keys, keys, **arguments)
        tokens = tokens + F.dropout(result.out, attention.dropout, self.training)
        tokens = tokens + F.dropout(self.feedforward(tokens), attention.dropout, self.training)
        return result._replace(out=tokens)

    def _can_fuse(self, tokens: Tensor) -> bool:
        """Not if a part was replaced or has a hook, since the fused path does not call the parts."""
        if not rowwise.can_fuse(tokens) or tokens.shape[2] > _WIDEST_FUSED:
            return False
        attention, feedforward = self.attention, self.feedforward
        if attention.backend == "reference" or (self.training and attention.dropout > 0):
            return False
        parts: Any = (self.attention_norm, attention, feedforward, *feedforward._modules.values())
        return (
            tuple(map(type, parts)) == _STOCK
            and parts[5].approximate == "none"
            and all(
                weight is not None for weight in (parts[0].weight, attention.in_proj_weight, parts[3].weight)
            )
            and not any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in parts)
            and not any("forward" in vars(m) or "attend" in vars(m) for m in parts)
        )

    def _fused(self, tokens: Tensor, context: Tensor | None, arguments: dict[str, Any]) -> AttentionResult:
        attention, (batch, count, width) = self.attention, tokens.shape
        norm, expand, _, reduce = self.feedforward
        sources = tokens if context is None else torch.cat([tokens, context], 1)
        steps = [_normalise(self.attention_norm), _project(attention.in_proj_weight, attention.in_proj_bias)]
        q, k, v = rowwise.apply(sources.reshape(1, -1, width), steps).view(batch, -1, 3, width).unbind(2)
        projected = [q if context is None else q[:, :count], k, v]
        result = attention._attend_projected(projected, tokens, sources, **arguments)
        hidden = _project(expand.weight, expand.bias)
        steps = [
            _normalise(norm),
            hidden,
            Step("gelu", hidden.width),
            _project(reduce.weight, reduce.bias, 4),
        ]
        tokens = rowwise.apply((result.out + tokens).reshape(1, -1, width), steps)
        return result._replace(out=tokens.view(batch, count, width))


def _normalise(norm: Any) -> Step:
    return Step("norm", len(norm.weight), 0, norm.eps, norm.weight, norm.bias)


def _project(weight: Any, bias: Any, skip: int = 0) -> Step:
    return Step("transposed", len(weight), skip, 0.0, weight, bias)

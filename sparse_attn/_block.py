"""One pre-norm block of the stack."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn._call import AttentionResult
from sparse_attn._layer import SparseCausalAttention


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
        attention, queries = self.attention, self.attention_norm(tokens)
        keys = queries if context is None else torch.cat([queries, self.attention_norm(context)], 1)
        result = attention.attend(queries, keys, keys, **arguments)
        tokens = tokens + F.dropout(result.out, attention.dropout, self.training)
        tokens = tokens + F.dropout(self.feedforward(tokens), attention.dropout, self.training)
        return result._replace(out=tokens)

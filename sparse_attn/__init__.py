"""Bernoulli-masked attention that learns which token depends on which."""

import sparse_attn._checkout  # noqa: F401
from sparse_attn._attention import sparse_attention
from sparse_attn._call import AttentionResult
from sparse_attn._constraint import LossConstraint
from sparse_attn._layer import SparseCausalAttention
from sparse_attn._transformer import SparseTransformer, TransformerResult
from sparse_attn.backends import available_backends

__all__ = [
    "AttentionResult",
    "LossConstraint",
    "SparseCausalAttention",
    "SparseTransformer",
    "TransformerResult",
    "available_backends",
    "sparse_attention",
]

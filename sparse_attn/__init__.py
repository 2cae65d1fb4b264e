"""Bernoulli-masked attention that learns which token depends on which."""

import sparse_attn._checkout  # noqa: F401
from sparse_attn._call import AttentionResult
from sparse_attn._constraint import LossConstraint
from sparse_attn._gates import set_gate_bias
from sparse_attn._layer import SparseCausalAttention
from sparse_attn._transformer import SparseTransformer, TransformerResult
from sparse_attn.backends import available_backends
from sparse_attn.conversion.convert import convert
from sparse_attn.graphs.check import GraphCheck, check_graph
from sparse_attn.graphs.record import PathRecord, record_paths
from sparse_attn.ops.attention import sparse_attention

__all__ = [
    "AttentionResult",
    "GraphCheck",
    "LossConstraint",
    "PathRecord",
    "SparseCausalAttention",
    "SparseTransformer",
    "TransformerResult",
    "available_backends",
    "check_graph",
    "convert",
    "record_paths",
    "set_gate_bias",
    "sparse_attention",
]

"""Bernoulli-masked attention that learns which token depends on which."""

import sparse_attn._checkout  # noqa: F401
from sparse_attn._call import AttentionResult
from sparse_attn._constraint import LossConstraint
from sparse_attn._gates import set_gate_bias
from sparse_attn._layer import SparseCausalAttention
from sparse_attn._transformer import SparseTransformer, TransformerResult
from sparse_attn.backends import available_backends
from sparse_attn.conversion import pretrained as _pretrained
from sparse_attn.conversion.convert import convert
from sparse_attn.conversion.report import ConversionReport, conversion_report
from sparse_attn.graphs.check import GraphCheck, check_graph
from sparse_attn.graphs.circuits import Circuit, attribute_edges, find_circuit
from sparse_attn.graphs.edges import Edge, Edges
from sparse_attn.graphs.interventions import ablate_edges, patch_edges
from sparse_attn.graphs.record import PathRecord, record_paths
from sparse_attn.ops.attention import sparse_attention
from sparse_attn.sparsifying.loop import sparsify
from sparse_attn.sparsifying.progress import SparsifyProgress

__all__ = [
    "AttentionResult",
    "Circuit",
    "ConversionReport",
    "Edge",
    "Edges",
    "GraphCheck",
    "LossConstraint",
    "PathRecord",
    "SparseCausalAttention",
    "SparseTransformer",
    "SparsifyProgress",
    "TransformerResult",
    "ablate_edges",
    "attribute_edges",
    "available_backends",
    "check_graph",
    "conversion_report",
    "convert",
    "find_circuit",
    "patch_edges",
    "record_paths",
    "set_gate_bias",
    "sparse_attention",
    "sparsify",
]

_pretrained.install()

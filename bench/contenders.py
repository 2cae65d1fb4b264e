"""The implementations that are compared. Each maps (q, k, v, paths) to the tensors that get a gradient."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sparse_attn import sparse_attention

Contender = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]


def plain(q: Tensor, k: Tensor, v: Tensor, paths: Tensor, edges: Tensor | None = None) -> tuple[Tensor, ...]:
    """What a careful researcher would write in PyTorch. The check before timing passes it `edges`."""
    product = q @ k.mT
    probability = torch.sigmoid(product)
    if edges is None:
        edges = torch.rand(product.shape, device=q.device) < probability
    adjacency = probability + (edges.to(q.dtype) - probability).detach()
    weights = torch.softmax(product * q.shape[-1] ** -0.5, -1) * adjacency
    out = weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-12)
    growth = product.exp()
    return out, adjacency.sum(1) @ paths, (growth + growth.reciprocal()).mean((1, 2, 3))


def operator(q: Tensor, k: Tensor, v: Tensor, paths: Tensor, backend: str) -> tuple[Tensor, ...]:
    result = sparse_attention(q, k, v, paths=paths, backend=backend)
    return tuple(part for part in result if part is not None)


def dense(q: Tensor, k: Tensor, v: Tensor, paths: Tensor) -> tuple[Tensor, ...]:
    """It draws no edges, and computes neither paths nor penalty."""
    return (torch.nn.functional.scaled_dot_product_attention(q, k, v),)


def compiled() -> Contender:
    torch.compiler.reset()  # Each shape gets its own code, outside the limit on recompiles.
    return torch.compile(plain, dynamic=False, fullgraph=True)


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "fused": lambda: functools.partial(operator, backend="cpu"),
    "eager": lambda: plain,
    "compiled": compiled,
    "SDPA": lambda: dense,
    "reference": lambda: functools.partial(operator, backend="reference"),
}

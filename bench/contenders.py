"""The implementations that are compared, and their inputs. Each maps (q, k, v, paths) to its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_attn import sparse_attention

Shape = tuple[int, int, int, int]  # B, H, N, D
Contender = Callable[..., tuple[Tensor, ...]]


def plain(
    q: Tensor, k: Tensor, v: Tensor, paths: Tensor, edges: Tensor | None = None, is_causal: bool = False
) -> tuple[Tensor, ...]:
    """What a careful researcher would write in PyTorch. The check before timing passes it `edges`."""
    product = q @ k.mT
    probability = torch.sigmoid(product).tril() if is_causal else torch.sigmoid(product)
    if edges is None:
        edges = torch.rand(product.shape, device=q.device) < probability
    adjacency = probability + (edges.to(q.dtype) - probability).detach()
    weights = torch.softmax(product * q.shape[-1] ** -0.5, -1) * adjacency
    out = weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-12)
    growth = product.exp()
    terms, tokens = growth + growth.reciprocal(), q.shape[2]
    penalty = (
        terms.tril().mean((1, 2, 3)) * (2 * tokens / (tokens + 1)) if is_causal else terms.mean((1, 2, 3))
    )
    return out, adjacency.sum(1).to(paths.dtype) @ paths, penalty


def operator(q: Tensor, k: Tensor, v: Tensor, paths: Tensor, backend: str, is_causal: bool = False) -> Any:
    return sparse_attention(q, k, v, paths=paths, is_causal=is_causal, backend=backend)[:3]


def dense(q: Tensor, k: Tensor, v: Tensor, paths: Tensor, is_causal: bool = False) -> tuple[Tensor, ...]:
    """It draws no edges, and computes neither paths nor penalty."""
    return (torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal),)


def compiled() -> Contender:
    torch.compiler.reset()  # Each shape gets its own code, outside the limit on recompiles.
    return torch.compile(plain, dynamic=False, fullgraph=True)


def make_inputs(shape: Shape, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """The logits have unit variance, so half of the edges are drawn and nothing is subnormal."""
    torch.manual_seed(0)
    batch, _, tokens, depth = shape
    q, k = (torch.randn(shape) * depth**-0.25 for _ in range(2))
    tensors = [x.to(dtype) for x in (q, k, torch.randn(shape))]
    return [x.to(device).requires_grad_() for x in (*tensors, torch.ones(batch, tokens, 1))]


def make_step(contender: Contender, inputs: list[Tensor], passes: str) -> Callable[[], object]:
    if passes == "forward":
        return torch.no_grad()(lambda: contender(*inputs))
    upstream = [torch.randn(result.shape).to(result) for result in contender(*inputs)]
    return lambda: torch.autograd.grad(contender(*inputs), inputs, upstream, allow_unused=True)


@torch.no_grad()
def check_against_plain(inputs: list[Tensor], backend: str) -> None:
    q, k, v, paths = inputs
    *results, edges = sparse_attention(q, k, v, paths=paths, return_edges=True, backend=backend)
    torch.testing.assert_close(tuple(results), plain(q, k, v, paths, edges), rtol=1e-4, atol=1e-5)


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "fused": lambda: functools.partial(operator, backend="cpu"),
    "eager": lambda: plain,
    "compiled": compiled,
    "SDPA": lambda: dense,
    "reference": lambda: functools.partial(operator, backend="reference"),
}

"""The Triton kernels at sizes that the interpreter cannot afford."""

import pytest
import torch

from sparse_attn import sparse_attention
from sparse_attn.backends import gpu

from ..problems import check, make_problem

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU"),
    pytest.mark.parametrize("kernel", ["triton"], indirect=True),
]
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@dtypes
@pytest.mark.usefixtures("_each_backward")
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "is_causal"),
    [(256, 256, 64, False), (256, 256, 64, True), (200, 333, 40, True), (256, 384, 128, False)],
)
def test_many_tiles(kernel, dtype, queries, keys, depth, is_causal):
    call = make_problem(1, 2, queries, keys, depth, columns=1, dtype=dtype)
    check({**call, "is_causal": is_causal, "backend": kernel})


@dtypes
@pytest.mark.parametrize(("tokens", "depth"), [(7, 32), (16, 16), (30, 32), (64, 32)])
def test_one_tile(kernel, dtype, tokens, depth):
    check({**make_problem(9, 4, tokens, depth=depth, columns=1, dtype=dtype), "backend": kernel})


@dtypes
def test_edges_drawn_again_are_those_of_forward(kernel, dtype, monkeypatch):
    monkeypatch.setattr(gpu, "KEYS_PER_SLAB", 128)
    call = make_problem(1, 2, 256, depth=64, columns=1, dtype=dtype)
    paths = call["paths"].fill_(1).requires_grad_()
    counts = torch.autograd.grad(sparse_attention(**call, seed=0, backend=kernel).paths.sum(), paths)[0]
    edges = sparse_attention(**call, seed=0, return_edges=True, backend=kernel).edges
    assert torch.equal(counts[..., 0], edges.sum((1, 2)).float())

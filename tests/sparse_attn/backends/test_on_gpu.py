"""What only real hardware can show."""

import pytest
import torch

from sparse_attn import sparse_attention
from sparse_attn.backends import gpu, philox

from ..problems import make_problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
both = pytest.mark.parametrize(("name", "tokens"), [("cuda", 37), ("triton", 700)])


def problem(*sizes, device="cuda", **options):
    return {name: x.to(device).requires_grad_() for name, x in make_problem(*sizes, **options).items()}


def step(call, **options):
    result = sparse_attention(**call, **options)[:3]
    return [*result, *torch.autograd.grad([part.sum() for part in result], list(call.values()))]


@both
def test_repeatable(name, tokens, request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    call = problem(3, 4, tokens)
    torch.testing.assert_close(*(step(call, seed=0, backend=name) for _ in range(2)), rtol=0, atol=0)


@both
def test_the_current_stream_is_used(name, tokens):
    call, stream = problem(2, 2, tokens), torch.cuda.Stream()
    expected = sparse_attention(**call, seed=0, backend=name).out
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late = torch.zeros_like(call["v"])
        torch.cuda._sleep(10**8)
        found = sparse_attention(**{**call, "v": late + call["v"]}, seed=0, backend=name).out
    stream.synchronize()
    assert torch.equal(found, expected)


@both
def test_each_replay_of_a_graph_draws_anew(name, tokens):
    call, graph, stream = problem(2, 2, tokens), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(call, backend=name)
    with torch.cuda.graph(graph, stream=stream):
        results = step(call, backend=name)
    graph.replay()
    first = [part.clone() for part in results]
    graph.replay()
    assert all(part.isfinite().all() for part in results)
    assert not torch.equal(first[0], results[0])
    assert not torch.equal(first[3], results[3])


@both
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(name, tokens):
    call = problem(2, 2, tokens)
    other = {key: x.detach().to("cuda:1").requires_grad_() for key, x in call.items()}
    torch.testing.assert_close(*(step(c, seed=0, backend=name) for c in (call, other)), check_device=False)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("depth", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_backward_finds_every_one_of_forwards_edges(dtype, depth):
    call = problem(1, 8, 4096, depth=depth, columns=1, dtype=dtype)
    result = sparse_attention(**call, return_edges=True, backend="triton")
    counts = torch.autograd.grad(result.paths.sum(), call["paths"])[0]
    assert torch.equal(counts[..., 0], result.edges.sum((1, 2)).float())


def test_backward_past_the_kept_edges_takes_linear_memory():
    tokens = 4 * gpu.KEYS_PER_SLAB + 100
    call = problem(1, 1, tokens, depth=16, columns=1, dtype=torch.bfloat16)
    call["paths"].detach().fill_(1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    arriving = sparse_attention(**call, is_causal=True, backend="triton").paths
    leaving = torch.autograd.grad(arriving.sum(), call["paths"])[0]
    assert torch.cuda.max_memory_allocated() - before < 2500 * tokens  # All edges would take 4,100 a row.
    assert arriving.double().sum() == leaving.double().sum()


def test_more_than_two_billion_pairs_in_linear_memory():
    tokens = 33_000
    zeros, ones = torch.zeros(1, 2, tokens, 16, device="cuda"), torch.ones(1, tokens, 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    counts = sparse_attention(zeros, zeros, zeros, paths=ones, seed=5, backend="triton").paths.cpu()
    assert torch.cuda.max_memory_allocated() - before < 2**23
    last_rows = philox.uniforms(torch.tensor(5), 0, (1, 2, 10, tokens), tokens - 10)
    assert torch.equal(counts[0, -10:, 0], (last_rows < 0.5).sum((0, 1, 3)).float())

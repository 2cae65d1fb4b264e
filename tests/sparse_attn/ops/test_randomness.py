import pytest
import torch
from scipy import stats
from torch.utils.checkpoint import checkpoint

from sparse_attn import sparse_attention

from ..devices import TRITON_NEEDS_A_GPU
from ..problems import make_problem


def coin_flips(backend, shape=(16, 8, 32, 32), **options):
    batch, heads, queries, keys = shape
    q, k = torch.zeros(batch, heads, queries, 1), torch.zeros(batch, heads, keys, 1)
    v = torch.eye(keys).expand(batch, heads, -1, -1)
    return sparse_attention(q, k, v, return_edges=True, backend=backend, **options)


def assert_unrelated(first, second):
    """Two sets of fair coins agree half of the time."""
    assert stats.binomtest(int((first == second).sum()), first.numel()).pvalue > 1e-5


@pytest.mark.not_emulated("cuda", "triton")
def test_edges_have_the_gates_frequencies(backend):
    logits = torch.linspace(-7, 7, 29)
    q, k = torch.ones(1000, 2, 16, 1), logits[:, None].expand(1000, 2, -1, -1)
    edges = sparse_attention(q, k, k, gate_scale=0.8, gate_bias=0.5, return_edges=True, backend=backend).edges
    for count, probability in zip(edges.sum((0, 1, 2)), torch.sigmoid(0.8 * logits + 0.5), strict=True):
        assert stats.binomtest(int(count), 32_000, float(probability)).pvalue > 1e-5


@TRITON_NEEDS_A_GPU
def test_edges_are_independent_along_every_axis_and_between_seeds(backend):
    edges = coin_flips(backend, seed=0).edges
    for axis, size in enumerate(edges.shape):
        for step in (1, 2, 4):
            assert_unrelated(edges.narrow(axis, 0, size - step), edges.narrow(axis, step, size - step))
    assert_unrelated(edges.flatten(2)[..., 1:32], edges.mT.flatten(2)[..., 1:32])
    for seed in (1, 2**32):
        assert_unrelated(edges, coin_flips(backend, seed=seed).edges)


@TRITON_NEEDS_A_GPU
def test_dropout_has_its_own_stream_and_rate(backend):
    edges = coin_flips(backend, seed=0).edges
    assert torch.equal(edges, coin_flips(backend, seed=0, dropout_p=0.5).edges)
    assert_unrelated(edges, coin_flips(backend, seed=0, dropout_p=0.5, gates="open").out > 0)
    survivors = coin_flips(backend, dropout_p=0.1, gates="open").out > 0
    assert stats.binomtest(int(survivors.sum()), survivors.numel(), 0.9).pvalue > 1e-5


def test_a_draw_depends_on_its_coordinates_alone(backend):
    whole = coin_flips("reference", (3, 4, 100, 90), seed=2**64 - 3).edges
    part = coin_flips(backend, (2, 3, 9, 30), seed=torch.tensor(-3), query_offset=70).edges
    assert torch.equal(part, whole[:2, :3, 70:79, :30])


@TRITON_NEEDS_A_GPU
def test_calls_differ_and_manual_seed_repeats_them(backend):
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(torch.stack([coin_flips(backend).edges for _ in range(2)]))
    assert torch.equal(*runs)
    assert_unrelated(*runs[0])


@pytest.mark.parametrize(
    "options", [{"gates": "open"}, {"gates": "threshold"}, {"seed": 1, "dropout_p": 0.5}]
)
def test_a_call_that_draws_no_seed_leaves_the_generator_alone(backend, options):
    before = torch.get_rng_state()
    coin_flips(backend, (1, 2, 8, 2), **options)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_redraws_the_same_edges(backend, use_reentrant):
    def attend(x):
        return sparse_attention(x, x, x, backend=backend).out

    gradients, start = [], make_problem()["q"]
    for function in (attend, lambda x: checkpoint(attend, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        x = start.clone().requires_grad_()
        function(x).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)

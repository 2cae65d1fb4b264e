"""Empty rows, huge values and huge offsets."""

import math

import pytest
import torch

from sparse_attn import sparse_attention
from sparse_attn.backends import philox

from ..problems import check, differentiate, make_problem


def row(*values):
    """[1, 1, N, 1]"""
    return torch.tensor(values, dtype=torch.float32).reshape(1, 1, -1, 1)


@pytest.mark.parametrize("fill", [-9984, -1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_causal_mask_leaks_nothing(backend, fill):
    call = {
        **make_problem(queries=20),
        "seed": 0,
        "gate_bias": -2.0,
        "return_edges": True,
        "backend": backend,
    }
    masked, upstream = differentiate({**call, "attn_mask": torch.full((20, 20), float(fill)).triu(1)})
    torch.testing.assert_close(
        masked, differentiate({**call, "is_causal": True}, upstream)[0], rtol=0, atol=0
    )
    assert not masked["edges"].triu(1).any()


@pytest.mark.parametrize("normalize", ["kept", "all"])
@pytest.mark.parametrize(
    "mask", [{"attn_mask": torch.tensor(False)}, {"query_mask": torch.zeros(2, 7).bool()}]
)
def test_forbidden_rows_are_zero_with_zero_gradients(backend, normalize, mask):
    found, _ = differentiate(
        {**make_problem(), **mask, "normalize": normalize, "backend": backend, "return_edges": True}
    )
    assert not any(value.any() for value in found.values())


def test_a_row_without_edges_is_zero_and_can_reopen(backend):
    found = check(
        {**make_problem(), "gate_bias": torch.full((3,), -8.0), "gates": "threshold", "backend": backend}
    )
    assert not found["edges"].any()
    assert not found["out"].any()
    assert found["dgate_bias"].all()


def test_a_dropped_key_with_a_huge_score_leaves_the_others_alone(backend):
    call = {"q": row(1), "k": row(-1, 1000, -2), "v": row(1, 50, 2), "gate_scale": -1.0, "gates": "threshold"}
    found = check({**call, "backend": backend})
    assert found["out"].item() == pytest.approx((math.e + 2) / (math.e + 1))


@pytest.mark.parametrize("normalize", ["kept", "all"])
def test_logits_of_a_thousand(backend, normalize):
    call = {"q": row(1, -1), "k": row(1000, -1000, 999), "v": row(1, 2, 3), "normalize": normalize}
    found = check({**call, "backend": backend})
    assert found["edges"][0, 0].tolist() == [[True, False, True], [False, True, False]]
    tangent = 2 * math.cosh(20) + 2 * math.sinh(20) * (2999 / 3 - 20)
    assert found["logit_penalty"].item() == pytest.approx(tangent)


@pytest.mark.parametrize("bias", [-1e30, -500.0, -25.0, 25.0, 500.0, 1e30])
def test_a_large_bias_against_large_logits(backend, bias):
    keys = row(*(-min(max(bias, -500), 500) + torch.linspace(-3, 3, 30)))
    call = {"q": row(1, 1), "k": keys, "v": torch.randn(1, 1, 30, 1), "gate_bias": torch.tensor([bias])}
    check({**call, "backend": backend})


@pytest.mark.parametrize("bias", [-math.inf, math.inf])
def test_an_infinite_bias_closes_or_opens_every_gate(backend, bias):
    found = check({**make_problem(), "gate_bias": bias, "backend": backend})
    assert (found["edges"] == (bias > 0)).all()


@pytest.mark.parametrize(
    ("call", "out"),
    [
        ({"q": row(0), "k": row(0, 0, 0), "v": row(3e38, 3e38, 3e38)}, 3e38),
        ({"q": row(1e30), "k": row(1e30, -1e30), "v": row(5, 7), "penalty": False}, 5),
        ({"q": row(1e20), "k": row(1e20, 1e20), "v": row(5, 7), "scale": 1e-40, "gate_scale": 1e-40}, 6),
        ({"q": row(1), "k": row(1, 2), "v": row(5, 7), "scale": 1e39}, 7),
    ],
    ids=["sum of values", "product", "product before its scale", "scale"],
)
@pytest.mark.cpu_only
def test_intermediates_do_not_overflow(backend, call, out):
    found, _ = differentiate({**call, "gates": "open", "backend": backend}, {"out": row(1)})
    assert found["out"].item() == pytest.approx(out)
    assert all(value.isfinite().all() for value in found.values() if value is not None)


@pytest.mark.cpu_only
def test_a_mean_penalty_is_finite_although_its_sum_is_not(backend):
    penalty = sparse_attention(
        row(*[1e15] * 9), row(*[5e14] * 9), row(*[1] * 9), backend=backend
    ).logit_penalty
    assert penalty.item() == pytest.approx(5e29 * 2 * math.sinh(20))


def test_half_precision_accumulates_in_float32(backend):
    q = torch.full((1, 1, 3, 64), 200.0, dtype=torch.float16)
    v = torch.full((1, 1, 3, 2), 60000.0, dtype=torch.float16)
    result = sparse_attention(q, q, v, backend=backend)
    assert torch.equal(result.out, v)
    assert result.logit_penalty.isfinite().all()


@pytest.mark.parametrize("gates", ["sample", "threshold", "open"])
def test_a_nan_reaches_its_own_row_only(backend, gates):
    call = make_problem()
    call["q"][1, 2, 3, 0] = torch.nan
    out = sparse_attention(**call, gates=gates, backend=backend).out
    assert out.isnan().any(-1).nonzero().tolist() == [[1, 2, 3]]


def test_offsets_past_32_bits(kernel):
    """Only the touched pages of the 4 GiB mask are ever resident."""
    mask = torch.empty(2**32 + 64, dtype=torch.bool).as_strided((3, 1, 5, 5), (2**31, 0, 5, 1))
    mask.copy_(torch.rand(mask.shape) < 0.6)
    check({**make_problem(3, 1, 5), "attn_mask": mask, "backend": kernel})


@pytest.mark.slow
def test_more_than_two_billion_pairs():
    tokens = 33_000
    zeros = torch.zeros(1, 2, tokens, 1)
    counts = sparse_attention(
        zeros, zeros, zeros, paths=torch.ones(1, tokens, 1), seed=5, backend="cpu"
    ).paths
    last_rows = philox.uniforms(torch.tensor(5), 0, (1, 2, 10, tokens), tokens - 10)
    assert torch.equal(counts[0, -10:, 0], (last_rows < 0.5).sum((0, 1, 3)).float())


@pytest.mark.cpu_only
@pytest.mark.parametrize("depth", [3, 37, 112])
@pytest.mark.parametrize("dense_keys", [slice(0), slice(64, 128)], ids=["sparse", "sparse, dense, sparse"])
def test_skipping_keys_without_edges_changes_no_bit(kernel, depth, dense_keys):
    """With dropout nothing is skipped, and this much of it drops nothing."""
    q, k, v = torch.randn(3, 1, 2, 200, depth)
    k[:, :, dense_keys] *= 10
    options = {"gates": "threshold", "gate_bias": -2.4 * depth**0.5, "return_edges": True, "backend": kernel}
    sparse = sparse_attention(q, k, v, **options)
    dense = sparse_attention(q, k, v, **options, dropout_p=1e-30, seed=0)
    assert 0.002 < sparse.edges[..., 128:].float().mean() < 0.03
    assert torch.equal(sparse.out, dense.out)

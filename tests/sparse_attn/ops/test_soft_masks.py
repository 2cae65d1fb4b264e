"""An additive value that hides a key from dense attention forbids it, and any other is a bias."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from sparse_attn import SparseTransformer, sparse_attention
from sparse_attn._call import Operands, Options
from sparse_attn.backends import masking


@pytest.mark.not_on("cuda")
@pytest.mark.parametrize(("fill", "offset"), [(-100.0, 0.0), (-100.0, 500.0), (-1000.0, -500.0)])
def test_a_soft_mask_equals_a_hard_one(fill, offset, backend):
    (q, k, v), hidden = torch.randn(3, 2, 2, 6, 4), torch.ones(6, 6).triu(1).bool()
    bias = (8 * torch.rand(2, 6, 6) + offset).requires_grad_()

    def results(mask):
        call = {"paths": torch.ones(2, 6, 1), "seed": 1, "return_edges": True, "backend": backend}
        result = sparse_attention(q, k, v, attn_mask=mask, gate_bias=-1.0, **call)
        return result, torch.autograd.grad(result.out.square().sum(), bias)

    torch.testing.assert_close(results(bias + fill * hidden), results(bias.masked_fill(hidden, -torch.inf)))


@given(st.booleans(), st.sampled_from([-1, 0, 2]), st.sampled_from([1, 7]), st.integers(0, 99))
def test_open_gates_equal_dense_attention_under_any_finite_mask(causal, left, rows, seed):
    torch.manual_seed(seed)
    q, k, v = torch.randn(3, 2, 2, 7, 4, dtype=torch.float64)
    mask = 100.0 * torch.randint(-3, 3, (2, 1, rows, 7)) + torch.randn(7, dtype=torch.float64)
    behind = torch.arange(7)[:, None] - torch.arange(7)
    outside = (causal & (behind < 0)) | ((left >= 0) & (behind > left))
    found = sparse_attention(q, k, v, attn_mask=mask, is_causal=causal, window_size=(left, -1), gates="open")
    expected = F.scaled_dot_product_attention(q, k, v, torch.where(outside, -torch.inf, mask))
    torch.testing.assert_close(found.out, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("most", [2**24, 0], ids=["spelt out", "too long for that"])
def test_one_row_beside_is_causal(most, monkeypatch):
    monkeypatch.setattr(masking, "_MOST_SPELT_OUT", most)
    q, k, v = torch.randn(3, 1, 1, 300, 4)
    alibi, left_padding = 0.5 * torch.arange(300.0), -100.0 * (torch.arange(300) < 5)
    expected = F.scaled_dot_product_attention(q, k, v, alibi + torch.full((300, 300), -torch.inf).triu(1))
    found = sparse_attention(q, k, v, attn_mask=alibi, is_causal=True, gates="open").out
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    edges = sparse_attention(q, k, v, attn_mask=left_padding, is_causal=True, return_edges=True).edges[0, 0]
    assert not edges[5:, :5].any()
    assert edges[5:, 5].any()


def test_a_broadcast_mask_stays_small():
    q, row = torch.zeros(()).expand(4, 8, 2**15, 1), -100.0 * (torch.arange(2**15) < 5)
    x = Operands(q, q, q, None, 0.0, row.expand(4, 8, 2**15, -1), None, None)
    for options in (Options(), Options(is_causal=True)):
        assert masking.forbid_negligible(x, options).attn_mask.shape == (1, 1, 1, 2**15)


def test_the_fused_stack_forbids_the_same_pairs():
    stack, tokens = SparseTransformer(8, 2, 2).eval(), torch.randn(16, 6, 8)
    hidden = torch.ones(6, 6).triu(1).bool()
    soft, hard = (stack(tokens, attn_mask=mask, matrix=True) for mask in (-100.0 * hidden, hidden))
    torch.testing.assert_close(soft, hard)

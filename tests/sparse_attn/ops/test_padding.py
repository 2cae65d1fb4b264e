"""A token that is in no allowed pair may hold anything."""

import pytest
import torch
from torch import nn

from sparse_attn import convert, sparse_attention
from sparse_attn.backends import masking

from ..devices import NOT_ON_CUDA
from ..problems import differentiate, make_problem


def hiding(kind, n):
    """Options for n queries and keys, and the queries and keys that they hide."""
    late, none = torch.arange(n) >= n - 3, torch.zeros(n, dtype=torch.bool)
    return {
        "bool": ({"attn_mask": ~late}, none, late),
        "additive": ({"attn_mask": torch.randn(n, n).masked_fill(late | late[:, None], -1e9)}, late, late),
        "query_mask": ({"query_mask": ~late[None], "is_causal": True}, late, late),
        "left padding": ({"attn_mask": ~late.flip(0), "is_causal": True}, late.flip(0), late.flip(0)),
        "window": ({"window_size": (1, 2), "query_offset": 4}, late, late.flip(0)),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["bool", "additive", "query_mask", "left padding", pytest.param("window", marks=NOT_ON_CUDA)]
)
@pytest.mark.parametrize(
    ("tokens", "fill"), [(9, torch.nan), (9, -torch.inf), pytest.param(70, torch.nan, marks=NOT_ON_CUDA)]
)
def test_hidden_tokens_change_nothing(backend, kind, tokens, fill):
    options, queries, keys = hiding(kind, tokens)
    call = {**make_problem(1, 1, tokens), **options, "seed": 0, "return_edges": True, "backend": backend}
    expected, upstream = differentiate(call)
    for name in ("q", "k", "v", "paths"):
        call[name][..., queries if name == "q" else keys, :] = fill
    torch.testing.assert_close(differentiate(call, upstream)[0], expected)


@pytest.mark.usefixtures("_each_backward")
def test_the_unwritten_end_of_a_cache(kernel):
    call = {**make_problem(1, 1, 5, 60 if kernel == "cuda" else 90), "is_causal": True, "query_offset": 33}
    call |= {"seed": 0, "backend": kernel}
    expected, upstream = differentiate(call)
    call["k"][:, :, 38:] = call["v"][:, :, 38:] = torch.nan
    torch.testing.assert_close(differentiate(call, upstream)[0], expected)


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_that_is_read_still_shows(backend, name):
    call = {**make_problem(), "attn_mask": torch.arange(7) < 5, "gates": "open", "backend": backend}
    call[name][0, 1, 2] = torch.nan
    found = differentiate(call)[0]
    for part in ("out", "dq"):
        assert found[part].isnan().flatten(2).all(2).nonzero().tolist() == [[0, 1]]


def test_a_key_that_one_head_of_its_group_reads_is_kept(monkeypatch):
    monkeypatch.setattr(masking, "_ROWS_AT_ONCE", 2)
    q, (k, v) = torch.randn(1, 4, 5, 8), torch.randn(2, 1, 2, 5, 8)
    mask = (torch.arange(5) < torch.tensor([2, 4, 3, 3])[:, None, None]).expand(4, 5, 5)
    expected = sparse_attention(q, k, v, attn_mask=mask, enable_gqa=True, seed=0).out
    v[:, 0, 4:] = v[:, 1, 3:] = torch.nan
    assert torch.equal(sparse_attention(q, k, v, attn_mask=mask, enable_gqa=True, seed=0).out, expected)


def test_a_converted_encoder():
    model = convert(nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval())
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[4], [6]])
    expected = model(x, src_key_padding_mask=padding)[~padding]
    found = model(x.masked_fill(padding[..., None], torch.nan), src_key_padding_mask=padding)[~padding]
    torch.testing.assert_close(found, expected)

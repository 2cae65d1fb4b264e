"""Relative gates, and the CPU's kernel for calls without gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_attn import SparseTransformer, sparse_attention
from sparse_attn.backends.cpu import extension
from sparse_attn.ops import relative

from ..devices import NOT_ON_CUDA
from ..problems import differentiate, in_float64, make_problem

INFERENCE = {"gates": "threshold", "penalty": False, "return_edges": True}


@pytest.fixture(params=extension.INSTRUCTION_SETS or ["missing"])
def passes(request, monkeypatch):
    """The names of the passes that have run, on each instruction set in turn."""
    names, run = [], extension.run
    monkeypatch.setattr(extension, "instruction_set", request.param)
    monkeypatch.setattr(extension, "run", lambda name, *call: names.append(name) or run(name, *call))
    return names


def eighths(*shape):
    """Products of these are exact, so every back end finds the same edges."""
    return torch.randint(-8, 9, shape) / 8


def test_a_relative_gate_keeps_the_keys_within_its_margin_of_the_best_allowed_one(backend):
    q, k = torch.tensor([1.0, 1.0, 1.0, -1.0]), torch.tensor([100.0, 101.5, 103.0, 102.5])
    q, k = q.view(1, 1, 4, 1), k.view(1, 1, 4, 1)
    options = {"is_causal": True, "gate_scale": 2.0, "gate_bias": 3.5, "relative": True, **INFERENCE}
    edges = sparse_attention(q, k, k, **options, backend=backend).edges
    assert edges[0, 0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [1, 1, 0, 0]]


@pytest.mark.parametrize("gates", ["sample", "threshold"])
@pytest.mark.parametrize("key_heads", [4, pytest.param(2, marks=NOT_ON_CUDA)])
def test_relative_gates_have_the_gradients_of_the_reference(kernel, gates, key_heads, monkeypatch):
    monkeypatch.setattr(relative, "_MOST_PAIRS", 200)
    call = {**make_problem(1, 4, 11, 13), "relative": True, "gates": gates, "seed": 3, "return_edges": True}
    call |= {
        "k": call["k"][:, :key_heads],
        "v": call["v"][:, :key_heads],
        "enable_gqa": True,
        "is_causal": True,
    }
    call["attn_mask"] = torch.arange(13) > 1
    call["q"][:, :, :2] = call["k"][:, :, :2] = torch.nan  # Hidden.
    found, upstream = differentiate({**call, "backend": kernel})
    expected = differentiate({**in_float64(call), "backend": "reference"}, upstream)[0]
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_offset_costs_half_precision_no_edge(dtype):
    q, k, v = eighths(3, 1, 2, 20, 8).to(dtype)
    q[..., 0] = k[..., 0] = 30
    options = {"gate_bias": 0.6, "relative": True, "gates": "threshold", "return_edges": True}
    found, expected = (sparse_attention(q, k, v, **options, backend=name) for name in ("cpu", "reference"))
    assert torch.equal(found.edges, expected.edges)


def test_training_relative_gates_beside_a_cap_takes_the_reference():
    q = torch.randn(1, 1, 4, 8, requires_grad=True)
    with pytest.raises(ValueError, match="relative gates beside a soft cap"):
        sparse_attention(q, q, q, relative=True, softcap=2.0, backend="cpu")


def test_the_fused_stack_does_not_ignore_relative_gates():
    stack, tokens = SparseTransformer(8, 1, 1, gate_bias=1e-3).eval(), torch.randn(64, 5, 8)
    stack.blocks[0].attention.relative = True
    assert stack(tokens).path_loss.item() == pytest.approx(10, abs=0.1)  # Each token and its best key.


@given(st.data())
@settings(max_examples=60)
def test_inference_equals_the_reference(passes, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    queries, keys, depth, width = (
        pick(1, 2, 7, 70, 100),
        pick(256, 300, 577),
        pick(3, 16, 37),
        pick(3, 20, 100),
    )
    q, k = eighths(2, 4, queries, depth), eighths(2, key_heads := pick(4, 2), keys, depth)
    v = torch.randn(2, keys, key_heads, width).transpose(1, 2)
    k, v = (x.mT.contiguous().mT if pick(False, False, False, True) else x for x in (k, v))
    noise = torch.randn(pick((2, 1, 1, keys), (4, queries, keys)))
    is_relative = pick(True, False)
    call = {
        "attn_mask": pick(
            None, noise > -1, noise.masked_fill(noise < -1, -torch.inf), torch.arange(keys) < 90
        ),
        "query_mask": pick(None, torch.randn(2, queries) > -1),
        "is_causal": pick(True, False),
        "query_offset": pick(keys - queries, 0, 400),
        "window_size": pick((-1, -1), (130, 40)),
        "softcap": pick(0.0, 0.7),
        "add_zero_attn": pick(False, True),
        "relative": is_relative,
        "gate_bias": depth**0.5 * (pick(0.2, 1.0, torch.inf) + torch.rand(4) / 8 - int(not is_relative)),
        "enable_gqa": True,
        **INFERENCE,
    }
    passes.clear()
    found = sparse_attention(q, k, v, **call, backend="cpu")
    expected = sparse_attention(q.double(), k.double(), v.double(), **in_float64(call), backend="reference")
    assert passes == ["infer"]
    assert torch.equal(found.edges, expected.edges)
    torch.testing.assert_close(found.out, expected.out.float(), rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("queries", [1, 64])
def test_a_value_without_an_edge_is_not_read(passes, queries):
    q, k, v = torch.randn(1, 2, queries, 16), *torch.randn(2, 1, 2, 600, 16)
    call = {"relative": True, "gate_bias": 2.0, **INFERENCE}
    expected = sparse_attention(q, k, v, **call)
    unread = ~expected.edges.any(2)
    assert unread.float().mean() > 0.5
    assert torch.equal(
        sparse_attention(q, k, v.masked_fill(unread[..., None], torch.nan), **call).out, expected.out
    )
    assert passes == ["infer"] * 2


@pytest.mark.parametrize("width", [16, 37])
def test_a_row_keeps_its_bits_when_its_neighbours_open_every_edge(passes, width):
    q, k, v = torch.randn(1, 2, 64, 16), torch.randn(1, 2, 700, 16), torch.randn(1, 2, 700, width)
    call = {"relative": True, "gate_bias": 6.0, **INFERENCE}
    few, many = (sparse_attention(x, k, v, **call) for x in (q, q * (torch.arange(64) < 9)[:, None]))
    assert few.edges.float().mean() < 0.15 < 0.8 < many.edges.float().mean()
    assert torch.equal(few.out[:, :, :9], many.out[:, :, :9])


@pytest.mark.parametrize("queries", [1, 40])
def test_padding_may_hold_nan_and_products_may_overflow(passes, queries):
    q, k, v = (
        eighths(1, 2, queries, 16) * 2.0**70,
        eighths(1, 2, 300, 16) * 2.0**70,
        torch.randn(1, 2, 300, 16),
    )
    k[:, :, 290:] = v[:, :, 290:] = torch.nan
    call = {"attn_mask": torch.arange(300) < 290, "relative": True, "gate_bias": 1.0, **INFERENCE}
    torch.testing.assert_close(*(sparse_attention(q, k, v, **call, backend=b) for b in ("cpu", "reference")))


def test_a_call_that_needs_gradients_gets_them(passes):
    q, k, v = torch.randn(3, 1, 1, 300, 16)
    sparse_attention(q, k, v.requires_grad_(), relative=True, gate_bias=1.0, **INFERENCE).out.sum().backward()
    assert passes == ["forward", "backward"]
    assert v.grad.sum().item() == pytest.approx(300 * 16)


@pytest.mark.parametrize("trains", [False, True])
def test_relative_gates_compile_with_symbolic_sizes(trains):
    def attend(q):
        return sparse_attention(
            q, q.flip(3), q, relative=True, gate_bias=1.0, is_causal=True, **INFERENCE
        ).out

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (9, 40):
        q = torch.randn(2, 3, tokens, 8, requires_grad=trains)
        torch.testing.assert_close(compiled(q), attend(q))

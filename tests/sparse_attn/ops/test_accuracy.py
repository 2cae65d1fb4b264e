"""The fused kernels against float64, and against PyTorch's own attention."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from sparse_attn import sparse_attention
from sparse_attn.backends import cpu, gpu
from sparse_attn.ops import autograd

from ..devices import LONG, NOT_ON_CUDA, TRITON_NEEDS_A_GPU
from ..problems import check, differentiate, make_problem

OPTIONS = [
    {},
    {"gates": "threshold"},
    {"gates": "open"},
    {"normalize": "all"},
    {"normalize": "all", "dropout_p": 0.3, "add_zero_attn": True},
    {"straight_through": False},
    {"straight_through": False, "penalty": False, "paths": None},
    {"add_zero_attn": True},
    {"dropout_p": 0.3},
    {"dropout_p": 1.0},
    {"is_causal": True},
    {"is_causal": True, "query_offset": 5},
    {"scale": -0.4, "gate_scale": 2.5, "gate_bias": -1.0},
    {"gate_scale": 0.0, "seed": -(2**63)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "size",
    [
        pytest.param((19, 1, 11, 9), marks=TRITON_NEEDS_A_GPU),
        pytest.param((1, 2, 131, 70), marks=LONG),
        (1, 1, 37, 45, 8, 8, 1),
    ],
    ids=["partial vector", "tiles", "one path"],
)
def test_options(kernel, size, options):
    check({**make_problem(*size), **options, "backend": kernel})


@pytest.mark.parametrize("depth", [0, 1, 3, 8, 17, 96, 256])
def test_depths(kernel, depth):
    columns = min(depth, 3) if kernel == "triton" else depth  # It takes them one by one.
    check({**make_problem(depth=depth, value_depth=(depth + 2) % 257, columns=columns), "backend": kernel})


# Around a vector, a word of keys, a tile, and a tile with its spare rows.
@pytest.mark.parametrize(
    "tokens", [1, 15, 16, 17, 31, 32, 33, 63, 64, *(pytest.param(n, marks=LONG) for n in (65, 96, 97, 161))]
)
def test_lengths(kernel, tokens):
    check({**make_problem(1, 2, tokens), "backend": kernel})


@pytest.mark.parametrize("size", [(0, 2, 3, 3), (2, 0, 3, 3), (2, 2, 0, 3), (2, 2, 3, 0)], ids=str)
def test_no_pairs(backend, size):
    found, _ = differentiate({**make_problem(*size), "backend": backend, "return_edges": True})
    assert found["out"].shape == (*size[:3], 8)
    assert found["edges"].shape == size
    assert not any(value.any() for value in found.values())


@pytest.mark.not_emulated("cuda", "triton")
def test_batch_past_16_bits(kernel):
    check({**make_problem(70_000, 1, 2, depth=1, columns=1), "backend": kernel})


@pytest.mark.parametrize("is_causal", [False, True])
@NOT_ON_CUDA
@TRITON_NEEDS_A_GPU
def test_one_long_problem_split_between_threads(kernel, is_causal):
    check({**make_problem(1, 1, 420, 530), "is_causal": is_causal, "backend": kernel})


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, pytest.param(torch.float64, marks=pytest.mark.cpu_only)], ids=str
)
@pytest.mark.parametrize("tokens", [9, pytest.param(70, marks=LONG)])
def test_dtypes(kernel, dtype, tokens):
    check({**make_problem(queries=tokens, dtype=dtype), "dropout_p": 0.1, "backend": kernel})


@pytest.mark.parametrize(
    "options",
    [
        {"gates": "threshold"},
        {"dropout_p": 0.2, "is_causal": True},
        {"window_size": (5, 3), "query_offset": 30},
    ],
    ids=str,
)
@pytest.mark.usefixtures("_each_backward")
@pytest.mark.many_tiles
@NOT_ON_CUDA  # It always keeps them.
def test_backward_finds_again_the_edges_that_it_did_not_keep(kernel, options, monkeypatch):
    call = {**make_problem(1, 2, 40, 140, columns=1), **options, "seed": 1, "backend": kernel}
    call["attn_mask"] = torch.randn(140, requires_grad=True) if "gates" in options else None
    upstream = {
        "out": torch.randn(1, 2, 40, 8),
        "paths": torch.ones(1, 40, 1),
        "logit_penalty": torch.ones(1),
    }
    kept = differentiate({**call, "return_edges": True}, upstream)[0]
    monkeypatch.setattr(cpu, "MOST_KEYS_TO_KEEP_EDGES", 0)
    monkeypatch.setattr(gpu, "KEYS_PER_SLAB", 64)
    backward = mock.Mock(wraps=autograd.PASSES[kernel].backward)
    monkeypatch.setattr(autograd.PASSES[kernel], "backward", backward)
    found = differentiate(call, upstream)[0]
    assert backward.call_args.args[2].edges is None
    assert torch.equal(found["dpaths"][..., 0], kept["edges"].sum((1, 2)).float())
    exactly = {"rtol": 0, "atol": 0} if kernel == "cpu" else {}  # Triton adds q's gradient up in other parts.
    torch.testing.assert_close(found, {**kept, "edges": None}, **exactly)


@pytest.mark.cpu_only
def test_the_shorter_code_for_mild_logits_gives_the_same_bits(kernel):
    """One forbidden key sends every row through the general code."""
    call = {**make_problem(3, 3, 20, 21), "seed": 0, "backend": kernel}
    general, upstream = differentiate({**call, "attn_mask": torch.arange(21) < 20})
    shorter = {name: call[name][..., :20, :] for name in ("k", "v", "paths")}
    general |= {f"d{name}": general[f"d{name}"][..., :20, :] for name in shorter}
    torch.testing.assert_close(differentiate(call | shorter, upstream)[0], general, rtol=0, atol=0)


@pytest.mark.parametrize("used", ["out", "paths", "logit_penalty"])
def test_one_upstream_gradient_with_stride_zero(kernel, used):
    shape = {"out": (2, 3, 7, 8), "paths": (2, 7, 2), "logit_penalty": (2,)}[used]
    check({**make_problem(), "backend": kernel}, {used: torch.ones(()).expand(shape)})


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "additive"])
@pytest.mark.parametrize("tokens", [12, pytest.param(100, marks=LONG)])
def test_open_gates_equal_pytorch(backend, mask, tokens):
    inputs = [x.requires_grad_() for x in list(make_problem(queries=tokens).values())[:3]]
    options = {
        "none": {},
        "causal": {"is_causal": True},
        "bool": {"attn_mask": (torch.rand(2, 1, tokens, tokens) < 0.5) | torch.eye(tokens).bool()},
        "additive": {"attn_mask": torch.randn(3, tokens, tokens), "scale": 0.9},
    }[mask]
    found = sparse_attention(*inputs, gates="open", backend=backend, **options).out
    expected = scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (found, expected)))


@TRITON_NEEDS_A_GPU
def test_paths_from_the_identity_are_the_edges(backend):
    call = {**make_problem(queries=40), "paths": torch.eye(40).expand(2, -1, -1)}
    result = sparse_attention(**call, return_edges=True, backend=backend)
    assert torch.equal(result.paths, result.edges.sum(1).float())


@st.composite
def restrided(draw, tensor):
    """A tensor of the same shape that is permuted in memory, sliced or expanded."""
    kind = draw(st.sampled_from(["contiguous", "permuted", "sliced", "expanded"]))
    axis = draw(st.integers(0, tensor.ndim - 1))
    if kind == "permuted":
        order = draw(st.permutations(range(tensor.ndim)))
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
    if kind == "sliced":
        return tensor.repeat_interleave(2, axis)[(slice(None),) * axis + (slice(1, None, 2),)]
    return tensor.narrow(axis, 0, 1).expand_as(tensor) if kind == "expanded" else tensor


def test_any_shape_stride_and_option(kernel):
    """Triton takes seconds an example, to interpret it or to compile for it."""
    settings(max_examples=12 if kernel == "triton" else 60)(given(st.data())(check_any))(kernel)


def check_any(kernel, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, heads, longest = (
        (6, 4, 140) if kernel == "cpu" else (2, 2, 40) if kernel == "triton" else (3, 3, 64)
    )
    tokens, widths = st.integers(1, draw(st.sampled_from([32, longest]))), st.integers(1, 20)
    pairs = [draw(st.integers(1, batch)), draw(st.integers(1, heads)), draw(tokens), draw(tokens)]
    columns = st.integers(1, 3) if kernel == "triton" else widths
    call = make_problem(*pairs, draw(widths), draw(widths), draw(columns))
    mask_shape = [draw(st.sampled_from([1, size])) for size in pairs][draw(st.integers(0, 3)) :]
    allowed = torch.rand(mask_shape) < draw(st.sampled_from([0.1, 0.8]))
    additive = torch.randn(mask_shape).masked_fill(~allowed, draw(st.sampled_from([-1e4, -torch.inf])))
    call["attn_mask"] = [None, allowed, additive][draw(st.integers(0, 2))]
    if kernel != "cuda" and draw(st.booleans()):
        call["k"], call["v"] = call["k"][:, :1], call["v"][:, :1]
    call["query_mask"] = torch.rand(pairs[0], pairs[2]) < 0.7 if draw(st.booleans()) else None
    call = {name: None if x is None else draw(restrided(x)) for name, x in call.items()}
    # Expanded columns add up coherently. This restores logits of unit size; test_extremes has large ones.
    call["gate_scale"] = 1 / max(1.0, (call["q"] @ call["k"].mT).square().mean().sqrt().item())
    flags = {
        name: draw(st.booleans()) for name in ("is_causal", "straight_through", "add_zero_attn", "penalty")
    }
    if kernel != "cuda":
        sides = st.sampled_from([-1, -1, 0, 5, 40, 2**31])
        flags |= {"window_size": (draw(sides), draw(sides)), "softcap": draw(st.sampled_from([0.0, 0.7]))}
        if call["attn_mask"] is not None and call["attn_mask"].is_floating_point():
            call["attn_mask"].requires_grad_(draw(st.booleans()))
    check(
        {
            "enable_gqa": True,
            **call,
            **flags,
            "backend": kernel,
            "gates": draw(st.sampled_from(["sample", "threshold", "open"])),
            "normalize": draw(st.sampled_from(["kept", "all"])),
            "dropout_p": draw(st.sampled_from([0.0, 0.4])),
            "query_offset": draw(st.sampled_from([0, 3, 40, 2**31 - 200])),
            "seed": draw(st.integers(-(2**63), 2**63 - 1)),
        }
    )

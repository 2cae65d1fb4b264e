"""Grouped queries, windows, soft caps and learnt masks."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sparse_attn import sparse_attention

from ..devices import NOT_ON_CUDA, TRITON_NEEDS_A_GPU
from ..problems import check, differentiate, make_problem, repeated

sizes = pytest.mark.parametrize("tokens", [(11, 9), (70, 100)], ids=["one tile", "tiles"])


def grouped(call, key_heads):
    return {**call, "k": call["k"][:, :key_heads], "v": call["v"][:, :key_heads], "enable_gqa": True}


def band(queries, keys, left, right, offset):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - offset
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


@pytest.mark.parametrize(
    ("size", "key_heads"),
    [((2, 6, 11, 9), 2), ((1, 2, 40, 70), 1), pytest.param((1, 4, 200, 300), 2, marks=TRITON_NEEDS_A_GPU)],
)
@NOT_ON_CUDA
def test_grouped_queries_equal_repeated_keys(backend, size, key_heads):
    call = {**grouped(make_problem(*size), key_heads), "is_causal": True, "seed": 7, "backend": backend}
    found = check(call)
    spelt_out = {**call, **{name: repeated(call[name], size[1]) for name in "kv"}, "enable_gqa": False}
    expected = sparse_attention(**spelt_out, return_edges=True)
    torch.testing.assert_close([found[name] for name in expected._fields], list(expected))


@pytest.mark.parametrize("key_heads", [0, 4, 12])
def test_groups_must_be_whole(key_heads):
    k = torch.zeros(1, key_heads, 2, 8)
    with pytest.raises(ValueError, match=f"k has {key_heads} heads, but q has 6"):
        sparse_attention(torch.zeros(1, 6, 2, 8), k, k, enable_gqa=True)


@sizes
@pytest.mark.parametrize(
    ("left", "right", "offset"),
    [(0, 0, 0), (3, -1, 0), (-1, 2, 0), (20, 7, 30), (4, 0, 95), (2**31, 2**31, 0)],
)
@NOT_ON_CUDA
def test_a_window_equals_its_mask(backend, tokens, left, right, offset):
    call = {**make_problem(1, 1, *tokens), "query_offset": offset, "seed": 0, "return_edges": True}
    call["backend"] = backend
    found, upstream = differentiate({**call, "window_size": (left, right)})
    expected = differentiate({**call, "attn_mask": band(*tokens, left, right, offset)}, upstream)[0]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "options", [{"window_size": (150, 70)}, {"window_size": (140, 9), "is_causal": True}]
)
@pytest.mark.usefixtures("_each_backward")
@pytest.mark.many_tiles
@NOT_ON_CUDA
def test_a_window_with_inner_tiles(kernel, options):
    check({**make_problem(1, 1, 300, 270, columns=1), **options, "backend": kernel})


@sizes
@pytest.mark.parametrize("softcap", [0.3, 50.0])
@NOT_ON_CUDA
def test_a_soft_cap(kernel, tokens, softcap):
    call = {**make_problem(1, 1, *tokens), "scale": 3.0, "attn_mask": torch.randn(tokens), "backend": kernel}
    assert torch.equal(check({**call, "softcap": softcap})["edges"], check(call)["edges"])


@NOT_ON_CUDA
def test_all_of_them_equal_the_dense_formula(backend):
    q, k, v = (x.requires_grad_() for x in list(grouped(make_problem(2, 4, 20), 2).values())[:3])
    mask = torch.randn(4, 20, 20, requires_grad=True)
    options = {"window_size": (6, 2), "enable_gqa": True, "softcap": 0.5, "scale": 1.5, "gates": "open"}
    found = sparse_attention(q, k, v, attn_mask=mask, **options, backend=backend).out
    scores = 0.5 * torch.tanh(1.5 * q @ repeated(k, 4).mT / 0.5) + mask
    scores = scores.masked_fill(~band(20, 20, 6, 2, 0), -torch.inf)
    expected = scaled_dot_product_attention(0 * q, k, v, scores, enable_gqa=True)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (q, k, v, mask), upstream) for y in (found, expected))
    )


@pytest.mark.parametrize("axes", ["BHQK", ".HQK", "B.QK", "..QK", "B..K", ".HQ.", "...."])
@pytest.mark.parametrize(
    "size",
    [
        (3, 2, 9, 11),
        pytest.param((11, 4, 5, 7), marks=TRITON_NEEDS_A_GPU),
        (2, 2, 20, 70),
        pytest.param((2, 2, 170, 260), marks=TRITON_NEEDS_A_GPU),
    ],
    ids=str,
)
@pytest.mark.usefixtures("_each_backward")
@NOT_ON_CUDA
def test_a_learnt_mask(kernel, axes, size):
    mask = torch.randn([1 if axis == "." else n for axis, n in zip(axes, size, strict=True)])
    mask = mask.masked_fill(mask < -1.5, -torch.inf).requires_grad_()
    call = {**make_problem(*size), "attn_mask": mask, "add_zero_attn": True, "dropout_p": 0.1}
    found = check({**(grouped(call, 2) if size[1] == 4 else call), "backend": kernel})
    assert not found["dattn_mask"][mask.isinf()].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@NOT_ON_CUDA
def test_a_learnt_mask_beside_half_precision(kernel, dtype):
    mask = torch.randn(3, 7, 7, dtype=dtype, requires_grad=True)
    call = {**make_problem(dtype=torch.bfloat16), "attn_mask": mask, "normalize": "all", "backend": kernel}
    assert check(call)["dattn_mask"].dtype == dtype


@pytest.mark.cpu_only
def test_the_same_bits_at_any_thread_count(kernel, set_threads):
    call = {**grouped(make_problem(9, 4, 130, 260), 2), "seed": 1, "window_size": (90, 90), "backend": kernel}
    call["attn_mask"] = torch.randn(130, 260, requires_grad=True)
    set_threads(1)
    expected, upstream = differentiate(call)
    set_threads(3)
    torch.testing.assert_close(differentiate(call, upstream)[0], expected, rtol=0, atol=0)


def test_they_compile_with_symbolic_sizes():
    def loss(q, k, mask):
        window = (q.shape[2] // 2, 1)
        result = sparse_attention(
            q, k, k, attn_mask=mask, window_size=window, enable_gqa=True, softcap=2.0, seed=0
        )
        return result.out.square().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (9, 40):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, n, 8), (2, 2, n, 8), (4, n, n))]
        torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss)))

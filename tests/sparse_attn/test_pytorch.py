"""The operator among PyTorch's other features."""

import pytest
import torch
from torch.autograd import forward_ad

from sparse_attn import sparse_attention
from sparse_attn._call import Operands, Options
from sparse_attn.backends import ops
from sparse_attn.backends.cpu import passes

from .problems import differentiate, make_problem


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(everything):
    q, k, v, paths, bias = make_problem(keys=5).values()
    operands = Operands(q, k, v, None, bias, None, None, None)
    options = Options(gates="threshold", penalty=False)
    if everything:
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        operands = Operands(
            q, k, v, paths, bias, torch.randn(1, 1, 7, 5), torch.rand(2, 7) < 0.8, torch.tensor(1)
        )
        options = Options(dropout_p=0.2, is_causal=True, query_offset=2, return_edges=True)
    result = passes.forward(operands, options)
    upstream = [torch.randn_like(x) if x.numel() else None for x in result[:3]]
    reports = [torch.library.opcheck(ops.backward, (*operands, *options, "cpu", *result.saved(), *upstream))]
    leaves = [None if x is None else x.requires_grad_() for x in operands[:5]]
    reports.append(torch.library.opcheck(ops.forward, (*leaves, *operands[5:], *options, "cpu")))
    assert all(set(report.values()) == {"SUCCESS"} for report in reports)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_calls_match_eager_and_draw_apart(compiler):
    def attend(x):
        fixed = sparse_attention(x, x, x, paths=torch.ones_like(x[:, 0]), seed=3, is_causal=True)
        return (
            sum(part.sum() for part in fixed[:3]),
            sparse_attention(x, x, x).out,
            sparse_attention(x, x, x).out,
        )

    compiled = torch.compile(attend, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in (7, 40):
        x = make_problem(queries=tokens)["q"].requires_grad_()
        (loss, first, second), expected = compiled(x), attend(x)[0]
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
        assert not torch.equal(first, second)
        assert not torch.equal(first, compiled(x)[1])


def test_export_records_the_operator():
    class Model(torch.nn.Module):
        def forward(self, x):
            return sparse_attention(x, x, x, gates="threshold").out

    x = make_problem()["q"]
    assert torch.equal(torch.export.export(Model(), (x,)).module()(-2 * x), Model()(-2 * x))


def test_autocast_in_both_passes(backend):
    call = {**make_problem(), "seed": 1, "backend": backend}
    expected, upstream = differentiate({**call, **{name: call[name].bfloat16() for name in "qkv"}})
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = differentiate(call, upstream)
    assert (found["out"].dtype, found["paths"].dtype, found["dq"].dtype) == (
        torch.bfloat16,
        *[torch.float32] * 2,
    )
    # Autocast lowers the matrix products of the reference's backward pass, as it does for any PyTorch code.
    tolerance = {"rtol": 0.02, "atol": 0.05} if backend == "reference" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(found, expected, check_dtype=False, **tolerance)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    call = {**make_problem(), "seed": 1}
    expected = sparse_attention(**call)
    with mode():
        torch.testing.assert_close(sparse_attention(**call), expected, rtol=0, atol=0)


def test_lazily_negated_input():
    call = {**make_problem(), "seed": 1}
    negated = torch.complex(call["v"], -call["v"]).conj().imag
    assert torch.equal(sparse_attention(**{**call, "v": negated}).out, sparse_attention(**call).out)


def test_meta_tensors_give_shapes():
    result = sparse_attention(**{name: x.to("meta") for name, x in make_problem(keys=4).items()})
    assert [part.shape for part in result[:3]] == [(2, 3, 7, 8), (2, 7, 2), (2,)]


def test_vectorised_jacobian():
    x = make_problem(1, 1, 3, depth=2)["q"]
    jacobians = [
        torch.autograd.functional.jacobian(
            lambda x: sparse_attention(x, x, x, seed=1).out, x, vectorize=vectorize
        )
        for vectorize in (False, True)
    ]
    torch.testing.assert_close(*jacobians)


def test_second_derivatives_work_or_raise():
    def curvature(backend):
        x = make_problem()["q"].requires_grad_()
        out = sparse_attention(x, x, x, backend=backend).out
        return torch.autograd.grad(torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum(), x)[
            0
        ]

    assert curvature("reference").any()
    with pytest.raises(RuntimeError, match="no second derivative"):
        curvature("cpu")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_works_or_raises(mode):
    x = make_problem()["q"]
    with forward_ad.dual_level(), mode():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert forward_ad.unpack_dual(sparse_attention(x, x, dual).out).tangent.any()
        with pytest.raises(ValueError, match="forward-mode"):
            sparse_attention(x, x, dual, backend="cpu")


def test_a_mask_that_needs_a_gradient_gets_one_or_raises():
    call = {**make_problem(), "attn_mask": torch.randn(7, 7, requires_grad=True)}
    assert torch.autograd.grad(sparse_attention(**call).out.sum(), call["attn_mask"])[0].any()
    with pytest.raises(ValueError, match="attn_mask needs a gradient"):
        sparse_attention(**call, backend="cpu")

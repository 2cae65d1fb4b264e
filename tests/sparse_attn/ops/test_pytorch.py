"""The operator among PyTorch's other features."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparse_attn import SparseCausalAttention, record_paths, sparse_attention
from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import passes
from sparse_attn.ops import autograd

from ..devices import NOT_ON_CUDA
from ..problems import differentiate, make_problem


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
        operands = operands._replace(k=k[:, :1], v=v[:, :1])
        options = options._replace(window_size=(3, -1), enable_gqa=True, softcap=2.0)
    result = passes.forward(operands, options)
    upstream = [x if x is None else torch.randn_like(x) for x in result[:3]] + [everything] * 2
    call = autograd.to_arguments("cpu", operands, options)
    reports = [torch.library.opcheck(autograd.backward, (*result.saved(), *upstream, *call))]
    leaves = [None if x is None else x.clone().requires_grad_() for x in call[:6]]
    reports.append(torch.library.opcheck(autograd.forward, (*leaves, *call[6:])))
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


@pytest.mark.parametrize(
    "name", ["q", "k", "v", "paths", "gate_bias", pytest.param("attn_mask", marks=NOT_ON_CUDA), "upstream"]
)
def test_a_lazily_negated_tensor(backend, name):
    def negated(x):
        return torch.complex(x, -x).conj().imag

    call = {**make_problem(), "seed": 1, "backend": backend}
    call["attn_mask"] = torch.randn(7, 7, requires_grad=name == "attn_mask")
    expected, upstream = differentiate(call)
    if name == "upstream":
        upstream = {part: negated(gradient) for part, gradient in upstream.items()}
    else:
        call[name] = negated(call[name])
    torch.testing.assert_close(differentiate(call, upstream)[0], expected)


@pytest.mark.parametrize(
    ("compiler", "budget"),
    [
        ("aot_eager", 0.0),
        ("aot_eager", 0.5),
        ("region", 0.0),
        pytest.param("inductor", 0.0, marks=pytest.mark.slow),
    ],
)
def test_backward_has_forwards_edges_under_a_memory_budget(compiler, budget):
    """With v = I, the output is the matrix of weights, whose transpose gives the gradient of v."""
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if compiler == "region" and region is None:
        pytest.skip("this torch has no budgets for regions")

    def attend(q, k, v):
        with region(budget) if compiler == "region" else contextlib.nullcontext():
            return sparse_attention(q, k, v).out, sparse_attention(q, k, v, dropout_p=0.3).out

    q, k = (x.requires_grad_() for x in 0.4 * torch.randn(2, 2, 2, 12, 8))
    v, upstream = torch.eye(12).repeat(2, 2, 1, 1).requires_grad_(), torch.randn(2, 2, 12, 12)
    compiled = torch.compile(attend, backend=compiler.replace("region", "aot_eager"), fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=1.0 if compiler == "region" else budget):
        first, second = compiled(q, k, v)
        found = torch.autograd.grad([first, second], v, [upstream] * 2)[0]
        assert not torch.equal(first, compiled(q, k, v)[0])
    torch.testing.assert_close(found, (first + second).mT @ upstream)
    assert ((first == 0) & (second != 0)).any()


def test_a_tensor_that_outlived_a_transform():
    x, leaked = make_problem()["q"], []
    torch.func.grad(lambda x: leaked.append(2 * x) or x.sum())(x)
    assert torch.equal(*(sparse_attention(x, x, v, seed=0).out for v in (leaked[0], 2 * x)))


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


def test_nothing_asks_an_apple_gpu_for_float64(monkeypatch):
    """Meta tensors stand in for those of that device."""

    class WithoutFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results = function(*args, **kwargs or {})
            assert all(x.dtype != torch.float64 for x in tree_leaves(results) if torch.is_tensor(x)), function
            return results

    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda x: x.is_meta))
    with WithoutFloat64():
        x = torch.empty(2, 5, 8, device="meta")
        options = {"dropout_p": 0.1, "softcap": 2.0, "window_size": (2, 0), "seed": 3, "gate_bias": 1e300}
        out = sparse_attention(*[x.unsqueeze(1)] * 3, paths=x, attn_mask=x.new_empty(5, 5), **options).out
        layer = SparseCausalAttention(8, 2, batch_first=True, device="meta")
        with record_paths(layer, matrix=True) as record:
            layer(x, x, x)
        assert out.is_mps
        assert record.log_path_loss.is_mps

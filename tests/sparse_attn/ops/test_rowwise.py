from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_attn.backends.cpu import extension
from sparse_attn.ops import rowwise
from sparse_attn.ops.rowwise import Step


def network(groups, n_in, width, hidden, bias=True, dtype=torch.float32):
    """Every kind of step, with nested skips."""

    def step(kind, n_in, n_out, skip=0):
        shape = (groups, n_in, n_out) if kind == "linear" else (groups, n_out, n_in)
        weight = torch.randn(shape) * n_in**-0.5
        parameters = [weight, torch.randn(groups * n_out)][: 1 + bias]
        return Step(kind, n_out, skip, 0.0, *(p.to(dtype).requires_grad_() for p in parameters))

    return [
        step("linear", n_in, width),
        step("transposed", width, hidden),
        step("linear", hidden, hidden, 1),
        step("linear", hidden, 32),
        Step("gate", 16, 0, 4.0),
        step("transposed", 16, width, 5),
    ]


def fused(x, steps):
    """`apply`, which must not fall back on the reference that it is compared with."""
    with mock.patch.object(extension.module, "rowwise", wraps=extension.module.rowwise) as kernel:
        y = rowwise.apply(x, steps)
    kernel.assert_called_once()
    return y


def results(function, x, steps, upstream):
    y = function(x, steps)
    return [
        y,
        *torch.autograd.grad(y, [x, *(p for step in steps for p in step[4:] if p is not None)], upstream),
    ]


@pytest.mark.parametrize("instruction_set", extension.INSTRUCTION_SETS or ["missing"])
@settings(max_examples=25)
@given(st.integers(1, 3), st.sampled_from([1, 5, 96, 97, 900]), *[st.integers(1, 70)] * 3, st.booleans())
def test_it_is_as_accurate_as_pytorch(instruction_set, monkeypatch, groups, rows, n_in, width, hidden, bias):
    monkeypatch.setattr(extension, "instruction_set", instruction_set)
    x, upstream = torch.randn(n_in, rows, groups).permute(2, 1, 0), torch.randn(groups, rows, width)
    found = {}
    for function, dtype in (
        (rowwise.apply, x.dtype),
        (rowwise.reference, x.dtype),
        (rowwise.reference, torch.float64),
    ):
        torch.manual_seed(1)
        steps = network(groups, n_in, width, hidden, bias, dtype)
        found[function, dtype] = results(function, x.to(dtype).requires_grad_(), steps, upstream.to(dtype))
    assert "Fused" in type(found[rowwise.apply, x.dtype][0].grad_fn).__name__
    for value, plain, exact in zip(*found.values(), strict=True):
        floor = 64 * torch.finfo(torch.float32).eps * max(1, exact.abs().max())
        assert (value - exact).abs().max() <= 3 * (plain - exact).abs().max() + floor


def test_the_same_bits_on_any_number_of_threads_and_without_gradients(set_threads):
    x, steps, found = torch.randn(1, 3000, 7, requires_grad=True), network(1, 7, 24, 40), []
    for threads in (1, 2, 5):
        set_threads(threads)
        found.append(results(fused, x, steps, torch.ones(()).expand(1, 3000, 24)))
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(fused(x[:, 100:], steps), found[0][0][:, 100:])


def test_extremes_and_nan():
    values = torch.tensor([-1e30, -30, -5, 0, 5, 30, 1e30, torch.nan])
    x = torch.cartesian_prod(values, values).repeat_interleave(16, 1)[None]  # Each value under each gate.
    steps = [Step("gate", 16, 0, 1.0)]
    torch.testing.assert_close(fused(x, steps), rowwise.reference(x, steps), equal_nan=True)


def test_second_derivatives_and_vectorised_jacobians():
    x, steps, found = torch.randn(1, 2, 3), network(1, 3, 4, 5), []
    for function in (fused, rowwise.reference):
        hessian = torch.autograd.functional.hessian(lambda x, f=function: f(x, steps).square().sum(), x)
        found.append(
            [
                hessian,
                torch.autograd.functional.jacobian(lambda x, f=function: f(x, steps), x, vectorize=True),
            ]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "step",
    [
        Step("linear", 4, 0, 0.0, torch.zeros(1, 2, 4)),
        Step("gate", 16),
        Step("linear", 3, 2, 0.0, torch.zeros(1, 3, 3)),
        Step("swish", 3),
    ],
    ids=["weight", "width", "skip", "kind"],
)
def test_steps_that_do_not_fit_are_refused(step):
    with pytest.raises(ValueError, match=r"must be|do not fit|no step"):
        rowwise.apply(torch.zeros(1, 2, 3), [step])


def test_autocast_gets_the_plain_layers():
    x, steps = torch.randn(1, 2, 3), network(1, 3, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rowwise.apply(x, steps), rowwise.reference(x, steps))


def test_a_shared_weight_gets_each_share_once_when_the_graph_is_kept():
    x, weight = torch.randn(1, 2, 3), torch.randn(1, 3, 3, requires_grad=True)
    steps = [Step("linear", 3, 0, 0.0, weight)] * 2
    torch.testing.assert_close(
        *(
            torch.autograd.grad(f(x, steps).sum(), weight, create_graph=True)
            for f in (fused, rowwise.reference)
        )
    )

import math
import pickle

import pytest
import torch
from torch import nn

from sparse_attn import LossConstraint


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e3])
def test_it_finds_the_constrained_minimum_in_any_unit(unit):
    """The least x with (x - 3)² <= 1 is 2, where λ = 1/2."""
    x, constraint = torch.zeros((), requires_grad=True), LossConstraint(unit, multiplier=10 / unit)
    optimizer = torch.optim.SGD([x], 0.02)
    for _ in range(1000):
        optimizer.zero_grad()
        constraint(x, unit * (x - 3) ** 2).backward()
        optimizer.step()
    assert x.item() == pytest.approx(2, abs=0.01)
    assert constraint.multiplier.item() * unit == pytest.approx(0.5, abs=0.01)


def test_eval_gives_the_lagrangian_and_leaves_the_multiplier():
    constraint = LossConstraint(1.0, multiplier=4).eval()
    assert constraint(torch.tensor(2.0), torch.tensor(1.5)).item() == pytest.approx(4)
    assert constraint.multiplier.item() == pytest.approx(4)


@pytest.mark.parametrize("spike", [1e30, torch.inf, torch.nan])
def test_a_spike_does_not_hijack_the_multiplier(spike):
    constraint = LossConstraint(1.0, multiplier=1)
    for loss in [spike] + [1.0] * 100:
        constraint(torch.tensor(0.0), torch.tensor(loss))
    assert 1 <= constraint.multiplier < 1.05
    for _ in range(20):
        constraint(torch.tensor(0.0), torch.tensor(0.1))
    assert constraint.multiplier < 0.9


@pytest.mark.parametrize("mean", [0.9, 1.1])
def test_micro_batches_move_the_multiplier_as_their_mean_does(mean):
    """Most of these squared errors are far below their mean."""
    errors = torch.randn(400).square()
    noisy, steady = LossConstraint(1.0, multiplier=1), LossConstraint(1.0, multiplier=1)
    for error in [*(errors * mean / errors.mean()), *torch.ones(100)]:
        noisy(torch.tensor(0.0), error)
    for error in [*torch.full([400], mean), *torch.ones(100)]:
        steady(torch.tensor(0.0), error)
    assert steady.log_multiplier.item() == pytest.approx(0.02 * 400 * (mean - 1), rel=1e-3)
    assert noisy.log_multiplier.item() == pytest.approx(steady.log_multiplier.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("target", "loss", "robust", "violation"),
    [(1, 2, False, 1), (1, 2, True, 2 / 3), (1, 50, False, 2), (-2, -3, False, -0.5), (0, 1e-3, False, 2)],
)
def test_the_step_of_the_multiplier(target, loss, robust, violation):
    constraint = LossConstraint(target, smoothing=0, multiplier=1, robust=robust)
    constraint(torch.tensor(0.0), torch.tensor(float(loss)))
    assert constraint.log_multiplier.item() == pytest.approx(0.02 * violation)


def test_the_multiplier_stays_within_its_limits_and_is_saved():
    constraint, restored = LossConstraint(1.0, rate=1, multiplier=1, limits=(0.5, 2)), LossConstraint(0.0)
    for _ in range(50):
        constraint(torch.tensor(0.0), torch.tensor(9.0))
    constraint.target = 3
    restored.load_state_dict(constraint.state_dict())
    assert (restored.multiplier.item(), restored.target.item()) == pytest.approx((2, 3))


def cast(dtype):
    return nn.Sequential(LossConstraint(0.125, multiplier=2**20)).to(dtype)[0]


def built_in(dtype):
    torch.set_default_dtype(dtype)
    try:
        return LossConstraint(0.125, multiplier=2**20)
    finally:
        torch.set_default_dtype(torch.float32)


def narrow_state(dtype):
    return {name: x.to(dtype) for name, x in LossConstraint(0.125, multiplier=2**20).state_dict().items()}


def assigned(dtype):
    constraint = LossConstraint(1.0)
    constraint.load_state_dict(narrow_state(dtype), assign=True)
    return constraint


def unpickled(dtype):
    constraint = LossConstraint(1.0)
    constraint._buffers.update(narrow_state(dtype))
    return pickle.loads(pickle.dumps(constraint))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [cast, built_in, assigned, unpickled])
def test_the_multiplier_adapts_in_a_half_precision_model(make, dtype):
    """The violation is (3 - 4) / 4 throughout, and its moving average starts at 0."""
    constraint, start = make(dtype), torch.tensor(math.log(2**20))
    start = (start if make in (cast, built_in) else start.to(dtype)).item()
    losses = torch.tensor([30, 3 / 32], dtype=dtype)
    assert constraint(*losses).item() == pytest.approx(30 - math.exp(start) / 32)
    for _ in range(99):
        constraint(*losses)
    moved = -0.02 / 4 * sum(1 - 0.9**step for step in range(1, 101))
    assert constraint.multiplier.item() == pytest.approx(math.exp(start + moved), rel=1e-4)


def test_the_state_follows_a_model_to_float64_and_to_its_device():
    assert {x.dtype for x in cast(torch.float64).buffers()} == {torch.float64}
    moved = LossConstraint(1.0).to("meta", torch.bfloat16)
    assert {(x.device.type, x.dtype) for x in moved.buffers()} == {("meta", torch.float32)}


def test_bad_input():
    with pytest.raises(ValueError, match=r"^target "):
        LossConstraint(float("nan"))
    with pytest.raises(ValueError, match=r"^other_losses .* mean"):
        LossConstraint(1.0)(torch.zeros(()), torch.zeros(3))

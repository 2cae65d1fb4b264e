import pytest
import torch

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


def test_the_multiplier_stays_within_its_limits_and_is_saved():
    constraint, restored = LossConstraint(1.0, rate=1, multiplier=1, limits=(0.5, 2)), LossConstraint(0.0)
    for _ in range(50):
        constraint(torch.tensor(0.0), torch.tensor(9.0))
    constraint.target = 3
    restored.load_state_dict(constraint.state_dict())
    assert (restored.multiplier.item(), restored.target.item()) == pytest.approx((2, 3))


def test_bad_input():
    with pytest.raises(ValueError, match=r"^target "):
        LossConstraint(float("nan"))
    with pytest.raises(ValueError, match=r"^other_losses .* mean"):
        LossConstraint(1.0)(torch.zeros(()), torch.zeros(3))

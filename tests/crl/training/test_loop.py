import math

import pytest
import torch
from torch import nn

from crl.training import Trainer, constant
from crl.training.soap import Soap


def test_soap_solves_a_badly_conditioned_regression_where_adam_cannot():
    x = torch.randn(256, 8) * torch.logspace(0, -3, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q
    y, errors = x @ torch.randn(2, 8, 3), []
    for kind in (Soap, torch.optim.Adam):
        weight = torch.zeros(2, 8, 3, requires_grad=True)
        optimizer = kind([weight])
        for step in range(300):
            weight.grad, rate = None, 0.1 * (1 - step / 300)
            (error := (x @ weight - y).square().mean()).backward()
            if kind is Soap:
                optimizer.collect()
                optimizer.step(rate)
            else:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
        errors.append(error.item())
    assert errors[0] < errors[1] / 100


def test_soap_treats_each_parameter_as_if_it_were_alone():
    shapes = [(3, 3), (5,), (2, 3, 3), (4, 4), (0, 3), (513, 2), (3, 3)]
    together, alone = ([torch.zeros(shape, dtype=torch.float64) for shape in shapes] for _ in range(2))
    optimizers = [Soap(together), *(Soap([parameter]) for parameter in alone if parameter.numel())]
    for _ in range(25):
        for first, second in zip(together[:-1], alone, strict=False):
            first.grad = second.grad = torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.collect()
            optimizer.step(0.1)
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-3)
    assert [bool(parameter.any()) for parameter in together] == [True] * 4 + [False, True, False]


@pytest.fixture
def model():
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    return model


def climb(model, trainer, loss=None, **options):
    """The loss always wants a larger bias, and the held-out score is best at 1."""
    loss = loss or (lambda _: -model.bias.sum())
    return trainer.run(
        "climb", model, loss, lambda: {"score": abs(model.bias.item() - 1)}, steps=200, rate=0.02, **options
    )


@pytest.mark.parametrize(("keep_best", "low", "high"), [(True, 0.85, 1.15), (False, 2, 4)])
def test_the_best_or_the_last_weights_are_kept(model, keep_best, low, high):
    climb(model, Trainer(), keep_best=keep_best)
    assert low < model.bias.item() < high


def test_a_phase_can_end_early(model):
    assert climb(model, Trainer(), finished=lambda scores: len(scores) == 3) == 30


def test_a_huge_gradient_weighs_no_more_than_one_of_unit_length(model):
    def loss(spike):
        return -model.bias.sum() * (1e6 if spike else 1)

    climb(model, Trainer(), loss, anneal=lambda f: f == 0.2, schedule=constant, keep_best=False)
    assert model.bias.item() == pytest.approx(0.02 * (10.5 + 180), rel=1e-4)


def test_one_bad_batch_is_survived(model):
    trainer = Trainer()
    climb(
        model, trainer, lambda bad: -model.bias.sum() * (torch.nan if bad else 1), anneal=lambda f: f == 0.1
    )
    assert trainer.stop_reason is None
    assert model.bias.item() == pytest.approx(1, abs=0.1)


def test_a_setback_halves_the_rate_even_if_the_gradient_was_finite(model):
    """Under a constant gradient a step is as long as the rate. Steps 41 to 50 are taken back."""
    climb(
        model,
        Trainer(),
        lambda bad: -model.bias.sum() + (math.inf if bad else 0),
        anneal=lambda fraction: fraction == 0.21,
        schedule=constant,
        keep_best=False,
    )
    assert model.bias.item() == pytest.approx(0.02 * (10.5 + 20) + 0.01 * 150, rel=1e-4)


def test_divergence_keeps_the_last_good_weights_and_skips_later_phases(model):
    trainer = Trainer()
    climb(
        model,
        trainer,
        lambda bad: -model.bias.sum() * (torch.inf if bad else 1),
        anneal=lambda fraction: fraction > 0.2,
        keep_best=False,
    )
    assert "not finite" in trainer.stop_reason
    assert 1 - model.bias.item() == pytest.approx(trainer.history[-1]["score"])
    assert climb(model, trainer) == 0

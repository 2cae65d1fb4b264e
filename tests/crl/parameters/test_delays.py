"""Inputs that act late: the lag reaches them, and the older states stay unread."""

import numpy as np
import pytest
import torch

import crl
from crl.parameters.delays import choose_lags

from .driven import springs


def lags(X, U):
    return choose_lags(list(X.reshape(*X.shape[:2], -1, 1)), list(U.reshape(*U.shape[:2], -1)[:, :-1]))


@pytest.mark.parametrize("delay", [0, 1, 2, 4])
@pytest.mark.parametrize(("count", "steps"), [(60, 31), (4, 16)])
def test_the_lag_reaches_a_delayed_input(count, steps, delay):
    X, U, *_ = springs(count, 0, steps, delay)
    assert lags(X, U) == (delay + 1, 1)


@pytest.mark.parametrize("delay", [0, 1, 3])
@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("system", ["motor", "tanks"])
def test_older_inputs_that_only_betray_a_parameter_do_not_count(system, noise, delay):
    run = crl.systems.simulate(system, 60, seed=0)
    X = run.states + noise * run.states.std((0, 1)) * np.random.default_rng(0).normal(size=run.states.shape)
    assert lags(X[:, : X.shape[1] - delay], run.inputs[:, delay:]) == (delay + 1, 1)


def test_a_late_input_is_found_among_idle_ones_and_behind_positions():
    X, U, *_ = springs(60, 0, delay=2)
    assert lags(X, np.stack([np.roll(U, 1, 0), U, 0 * U], 2)) == (3, 1)
    assert lags(X[..., :1], U) == (4, 2)


@pytest.mark.parametrize("law", [lambda x, v: -x - v, lambda x, v: np.sign(-x - v)])
def test_a_feedback_law_has_no_delay(law):
    assert lags(*springs(60, 0, law=law)[:2]) == (1, 1)


def test_a_fit_reads_the_late_input_and_only_the_newest_state(tmp_path):
    X, U, dones, truth = springs(20, 0, 40, delay=4)
    dones[0, 5] = True  # It leaves an episode that is too short for this lag.
    crl.ParameterVAE(2, n_restarts=1, max_steps=300).fit(X, inputs=U, dones=dones).save(tmp_path / "model")
    model = crl.load(tmp_path / "model")
    assert model.lag_ == 5
    history, pushes = (torch.tensor(part[:, :5], requires_grad=True) for part in (X, U[..., None]))
    model.dynamics()(history, torch.tensor(model.transform(X, U)), pushes).sum().backward()
    assert history.grad.any((0, 2)).tolist() == [False] * 4 + [True]
    assert pushes.grad[:, 0].mean().item() == pytest.approx(0.11 * truth[:, 1].mean(), rel=0.2)
    terms = model.equations(X, U)[1].terms
    assert any(term.endswith("[t-4]") for term in terms)
    assert not any("'" in term for term in terms)

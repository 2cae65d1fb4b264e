"""The parts of the rollout model, against dense linear algebra."""

import numpy as np
import pytest
import torch

from crl.parameters.curves import noise as noise_module
from crl.parameters.curves.network import Rollouts
from crl.parameters.curves.noise import Noise
from crl.parameters.curves.units import Units
from crl.parameters.decoders import FORBIDDEN
from crl.parameters.measurements import Measurements
from crl.parameters.pca import fill_by_pca
from crl.parameters.transitions import Sizes


def measurements(seed, variables=2, inputs=0):
    """Of unequal lengths, with a repeated time and a fifth of the values missing."""
    rng = np.random.default_rng(seed)
    times = [np.sort(np.append([0, 1, 1], rng.uniform(0, 5, n))) for n in (4, 9, 6)]
    values = [
        np.where(rng.random((len(t), variables)) < 0.2, np.nan, rng.normal(size=(len(t), variables)))
        for t in times
    ]
    return Measurements(values, times, [rng.normal(size=(len(t), inputs)) for t in times], np.arange(3))


def batch_of(data, like=None):
    return Units.fit(like or data, np.zeros(data.values[0].shape[1], bool)).batch(data).take(None)


@pytest.mark.parametrize("seed", range(3))
def test_the_noise_equals_its_dense_covariance(seed):
    data = measurements(seed, 1)
    batch = batch_of(data)
    columns = torch.randn(3, *batch.values.shape, dtype=torch.float64)
    found = Noise(1, 1).eval()(columns, torch.zeros_like(batch.values), batch)
    (white, rough, smooth), (_, memory, width) = np.exp(
        [noise_module._FIRST_SIZES, noise_module._FIRST_LENGTHS]
    )
    for n, t in enumerate(data.times):
        clock, seen = batch.clock[0, n, : len(t)].numpy(), np.isfinite(data.values[n][:, 0])
        bumps = np.exp(-(((clock[:, None] - np.linspace(-0.1, 1.1, 10)) / (width + 0.1)) ** 2))
        bumps = np.sqrt(bumps / bumps.sum(1, keepdims=True))
        wander = rough**2 * np.exp(-abs(clock[:, None] - clock) / memory) + smooth**2 * bumps @ bumps.T
        whole = wander + (white**2 + 1e-6) * np.eye(len(t))
        inverse, own = (
            np.linalg.inv(whole[np.ix_(seen, seen)]),
            columns[:, 0, n, 0, : len(t)].numpy()[:, seen],
        )
        variance = (whole - wander[:, seen] @ inverse @ wander[seen]).diagonal()
        for got, wanted in (
            (found.products[0, n], own @ inverse @ own.T),
            (found.log_determinant[0, n], -np.linalg.slogdet(inverse)[1]),
            (found.wander[:, 0, n, 0, : len(t)], own @ inverse @ wander[seen]),
            (found.variance[0, n, 0, : len(t)], variance),
        ):
            np.testing.assert_allclose(got.detach(), wanted, rtol=1e-4, atol=1e-5)


def test_the_tridiagonal_solve_has_the_right_gradients():
    def solve(diagonal, below, columns):
        solved, logs, _ = noise_module._Tridiagonal.apply(diagonal, below * (torch.arange(5) > 0), columns)
        return solved, logs.sum(-1)

    parts = (3 + torch.rand(2, 5), torch.rand(2, 5), torch.randn(3, 2, 5))
    assert torch.autograd.gradcheck(solve, [part.double().requires_grad_() for part in parts])


def test_a_curve_does_not_depend_on_when_it_is_sampled():
    data = measurements(0)
    denser, added = data.with_rows([np.linspace(0.1, 7, 13)] * 3)
    rollouts, latents = Rollouts(Sizes(2, 1, 1, 0, 2), 1), torch.randn(1, 3, 1, 6)
    few, many = (rollouts(latents, batch_of(part, data), rollouts.edges())[0, 0] for part in (data, denser))
    for n, t in enumerate(data.times):
        kept = np.delete(np.arange(len(t) + 13), added[n])
        torch.testing.assert_close(many[n][:, kept], few[n, :, : len(t)])


@pytest.mark.parametrize("source", [1, 2, 3], ids=["token", "parameter", "input"])
def test_nothing_passes_without_an_edge(source):
    rules = torch.zeros(2, 4, dtype=torch.int8)
    rules[0, [1, source]] = FORBIDDEN
    rollouts, batch = Rollouts(Sizes(2, 1, 1, 1, 1), 1, rules), batch_of(measurements(0, inputs=1))
    batch, latents = batch._replace(kicks=torch.rand_like(batch.kicks)), torch.randn(1, 3, 1, 5)
    moved = latents + torch.tensor([source == 2, 0, 0, source == 1, source == 1])
    driven = batch._replace(drives=batch.drives + torch.tensor([1.0, 0]), kicks=2 * batch.kicks)
    change = rollouts(moved, driven if source == 3 else batch, rollouts.edges()) - rollouts(
        latents, batch, rollouts.edges()
    )
    assert not change[..., 0, :].any()
    assert change[..., 1, :].any()


def test_doses_are_events_and_a_rate_is_held():
    inputs = np.array([[5, 1], [0, 1], [np.nan, np.nan], [7, 3], [0, 3], [0, 3]])
    data = Measurements([np.arange(6.0)[:, None]], [np.array([0, 1, 2, 2.5, 4, 8])], [inputs], np.arange(1))
    units = Units.fit(data, np.zeros(1, bool))
    batch = units.batch(data)
    knots = units.span * (batch.steps[0].cumsum(0) - batch.steps[0]).numpy()
    assert units.events.tolist() == [True, False]
    np.testing.assert_allclose(knots[batch.kicks[0, :, 0] > 0], [0, 2.5], atol=1e-5)
    np.testing.assert_allclose(units.input_spread[0] * batch.kicks[0, :, 0].sum().item(), 12, rtol=1e-6)
    rate = units.input_center[1] + units.input_spread[1] * batch.drives[0, :, 1].numpy()
    np.testing.assert_allclose(rate, np.where(knots < 2.499, 1, 3), atol=1e-5)


def test_pca_fills_in_curves_of_its_own_size_exactly():
    t, rng = np.linspace(0, 3, 12), np.random.default_rng(0)
    curves = 5 + rng.normal(size=(20, 2)) @ [np.sin(t), t**2]
    data = Measurements(list(curves[..., None]), [t] * 20, [np.zeros((12, 0))] * 20, np.arange(20))
    shown = data.select(range(15, 20))
    filled = fill_by_pca(data.select(range(15)), shown.hide(shown.every(3, 0)), 2)
    np.testing.assert_allclose(np.array(filled)[..., 0], curves[15:], atol=1e-6)

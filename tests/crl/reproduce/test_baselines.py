"""The baselines must succeed where their assumptions hold, or beating them would show nothing."""

import numpy as np
import pytest

from crl import metrics
from crl.reproduce import nctrl, tasks
from crl.reproduce.least_squares import LeastSquares, LinearLatents
from crl.reproduce.poster import farthest_apart
from crl.systems import CartPole

MAPS = np.array([[[0.8, 0], [0, -0.5]], [[-0.8, 0], [0, 0.5]]])


def record(shares, seed):
    """A linear system with flat noise, in which `shares` is the weight of the second regime."""
    frames = [np.zeros(2)]
    for share, noise in zip(
        shares, np.random.default_rng(seed).uniform(-1, 1, (len(shares), 2)), strict=True
    ):
        frames.append(frames[-1] @ ((1 - share) * MAPS[0] + share * MAPS[1]) + noise)
    return np.array(frames[1:]) @ [[1, 0.5], [-0.3, 1]]


@pytest.fixture(scope="module")
def latents():
    return LinearLatents([record([n % 2] * 202, n) for n in range(10)], ["b", "a"] * 5, None, 2, 0)


def test_least_squares_follows_a_linear_drift(latents):
    shares = np.linspace(0, 1, 1000)
    weights = LeastSquares(latents).mixing(record(shares, 99), active=["b", "a"])[61]
    assert np.abs(weights[:, 1] - shares).mean() < 0.07


def test_the_components_of_pictures_with_a_still_background_follow_the_cart():
    train = CartPole().pure(3)
    latents = LinearLatents(train.observations, train.regimes, train.inputs, 2, 0)
    found = latents.transform(train.observations)
    assert np.abs(metrics.correlation_matrix(train.latents.reshape(-1, 2), found)[0]).max() > 0.5


def test_nctrl_finds_regimes_without_labels_and_only_switches(latents, monkeypatch):
    monkeypatch.setattr(nctrl, "_STEPS", 60)
    model, shares = nctrl.NCTRL(latents, 0), np.repeat([0, 1, 0], 60)
    weights = model.mixing(record(shares, 99), active=["b", "a"])["nctrl"]
    assert model.accuracy > 0.95
    assert set(weights.flat) == {0, 1}
    assert metrics.mixing_correlation(np.eye(2)[shares], weights) > 0.8

    monkeypatch.setattr(latents, "regimes", np.random.default_rng(0).permutation(latents.regimes))
    for one, other in zip(*(m._model.parameters() for m in (model, nctrl.NCTRL(latents, 0))), strict=True):
        assert one.equal(other)


def test_measurement_noise_is_a_share_of_each_columns_spread():
    clean, noisy = (tasks.sparse(0, noise).test() for noise in ("none", "measurement 5%"))
    np.testing.assert_array_equal(noisy.latents, clean.latents)
    spread = (noisy.observations - clean.observations).std((0, 1))
    np.testing.assert_allclose(spread / clean.observations.std((0, 1)), 0.05, rtol=0.06)


def test_the_regimes_farthest_apart():
    assert farthest_apart(np.array([[1.0], [9], [0], [4], [8]])) == [1, 2, 3]

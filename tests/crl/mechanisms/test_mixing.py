from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.linalg import block_diag, helmert
from scipy.optimize import minimize

from crl.mechanisms import chain, mixing, switching
from crl.mechanisms.evidence import Evidence, Recording
from crl.mechanisms.filtering import Filter
from crl.mechanisms.following import follow
from crl.mechanisms.smoother import Likelihood, Smoother, matern_precision, project_to_simplex
from crl.systems import mixing_path


@given(arrays(float, st.integers(1, 8), elements=st.floats(-1e3, 1e3)))
def test_the_projection_is_the_nearest_point_of_the_simplex(point):
    nearest = project_to_simplex(point)
    assert nearest.min() >= 0
    assert nearest.sum() == pytest.approx(1)
    assert ((np.eye(len(point)) - nearest) @ (point - nearest)).max() < 1e-9


def dense(band):
    lower = sum(np.diag(row[: band.shape[1] - n], -n) for n, row in enumerate(band[: band.shape[1]]))
    return lower + np.tril(lower, -1).T


def test_the_prior_has_unit_variance():
    band, log_volumes = matern_precision(np.isin(np.arange(60), [0, 30, 31, 33]), 5)
    covariance = np.linalg.inv(dense(band))
    np.testing.assert_allclose(covariance.diagonal(), 1)
    np.testing.assert_allclose(covariance[:30, 30:], 0, atol=1e-12)
    assert 2 * log_volumes.sum() == pytest.approx(np.linalg.slogdet(dense(band))[1])


@pytest.mark.parametrize(("steps", "regimes"), [(1, 2), (2, 3), (7, 2), (8, 4)])
def test_the_smoother_agrees_with_dense_algebra(steps, regimes):
    rng = np.random.default_rng(steps)
    features = 3 * rng.normal(size=(steps, 5, regimes))
    precision = features.transpose(0, 2, 1) @ features
    information = (precision @ rng.normal(0.3, 0.7, (steps, regimes, 1)))[..., 0]
    smoother = Smoother(Likelihood(information, precision))
    basis = np.kron(np.eye(steps), helmert(regimes).T)
    prior = np.kron(
        dense(matern_precision(np.arange(steps) == 0, smoother.timescale)[0]), np.eye(regimes - 1)
    )
    rounding = 1e-6 * np.repeat(precision.trace(0, 1, 2), regimes - 1) / regimes
    hessian = np.diag(rounding) + prior + basis.T @ block_diag(*precision) @ basis
    slope = basis.T @ (information - precision.mean(2)).ravel()
    best = minimize(
        lambda b: (b @ hessian @ b / 2 - slope @ b, hessian @ b - slope),
        np.zeros(len(slope)),
        jac=True,
        constraints={"type": "ineq", "fun": lambda b: 1 / regimes + basis @ b, "jac": lambda _: basis},
        tol=1e-10,
    )
    np.testing.assert_allclose(smoother.path().ravel(), 1 / regimes + basis @ best.x, atol=1e-3)
    np.testing.assert_allclose(
        smoother.variance().ravel(), np.diag(basis @ np.linalg.solve(hessian, basis.T))
    )


def test_without_evidence_the_weights_are_even_and_the_bars_wide():
    smoother = Smoother(Likelihood(np.zeros((30, 3)), np.zeros((30, 3, 3))))
    np.testing.assert_allclose(smoother.path(), 1 / 3)
    assert smoother.variance().min() > 0.5


def exact_problem(path, seed, latents=3, shifts=1.0, scales=0.0):
    rng = np.random.default_rng(seed)
    shift = shifts * rng.normal(size=(1, len(path), latents, path.shape[1]))
    log_scale = scales * np.broadcast_to(np.arange(path.shape[1]), shift.shape)
    mean, spread = (np.einsum("rtik,tk->rti", part, path) for part in (shift, log_scale))
    target = mean + np.exp(spread) * rng.standard_t(8, mean.shape)
    forecasts = mixing.Forecasts(
        target, target, target[..., 0] * 0, target, shift, log_scale, np.ones((1, len(path)))
    )
    places, step_sizes = (mixing.Centroids(np.zeros((path.shape[1], n)), np.eye(n)) for n in (latents, 1))
    return Evidence(places, step_sizes), Recording(forecasts, None, 0)


def exact_experts(*arguments, jump_rate=None, **settings):
    return follow(*exact_problem(*arguments, **settings), jump_rate)


def test_error_bars_cover_the_truth():
    path, covered = mixing_path("oscillating", 200, [0, 1, 2], 3), []
    for seed in range(20):
        weights, std, *_ = exact_experts(path, seed)
        covered.append(np.abs(weights - path) < 1.96 * std)
    assert 0.9 < np.mean(covered) < 0.99


def test_the_smoothing_follows_the_path():
    slow = mixing_path("linear", 400, [0, 1], 2)
    fast = np.tile(mixing_path("oscillating", 40, [0, 1], 2), (10, 1))
    timescales = []
    for path in (slow, fast):
        forecasts = exact_problem(path, 0, shifts=3)[1].forecasts
        timescales.append(Smoother(mixing.step_likelihood(forecasts, path, np.ones(400))).timescale)
    assert timescales[0] > 10 * timescales[1]


JUMPY = np.concatenate(
    [
        mixing_path("linear", 200, [0, 1], 3)[:150],
        np.tile([0.6, 0, 0.4], (80, 1)),
        np.tile([0, 0, 1], (70, 1)),
    ]
)


@pytest.mark.parametrize("seed", range(3))
def test_jumps_are_placed_and_drifts_stay_smooth(seed):
    weights = exact_experts(JUMPY, seed, shifts=2).weights
    moves = np.abs(np.diff(weights, axis=0)).sum(1) / 2
    np.testing.assert_allclose(
        [140 + moves[140:160].argmax(), 220 + moves[220:240].argmax()], [149, 229], atol=3
    )
    assert moves[:140].max() < 0.05
    rounded = exact_experts(JUMPY, seed, shifts=2, jump_rate=0).weights
    assert np.abs(np.diff(rounded, axis=0)).sum(1).max() / 2 < 0.2
    assert np.abs(weights - JUMPY).mean() < 0.7 * np.abs(rounded - JUMPY).mean()


def test_a_long_recording_in_cells_and_blocks_is_as_exact():
    path = np.concatenate([mixing_path("linear", 9000, [0, 5, 9], 10), np.tile(np.eye(10)[3], (5001, 1))])
    weights = exact_experts(path, 0, shifts=2).weights
    assert np.abs(weights - path).max(1).mean() < 0.03
    assert abs(np.argmax(weights[:, 3] > 0.5) - 9000) <= 2


@pytest.mark.parametrize("jump_rate", [None, 0.0, 0.01])
def test_the_filter_follows_a_jump_within_frames(jump_rate):
    evidence, recording = exact_problem(JUMPY, 0, shifts=3)
    weights = Filter(evidence, 1, jump_rate).update(recording).weights
    assert np.abs(weights - JUMPY)[20:].mean() < 0.06
    assert weights[240:, 2].min() > 0.7


@pytest.mark.parametrize("steps", [1, 2, 7, 9])
def test_the_chain_agrees_with_enumeration(steps):
    evidence, moves = 3 * np.random.default_rng(steps).normal(size=(steps, 3)), 0.8 * np.eye(3) + 0.2 / 3
    states = np.array(list(product(range(3), repeat=steps)))
    odds = np.exp(evidence[range(steps), states].sum(1)) * moves[states[:, :-1], states[:, 1:]].prod(1)
    np.testing.assert_allclose(
        chain.posterior(evidence, 0.2), np.einsum("s,stk->tk", odds / odds.sum(), np.eye(3)[states])
    )


def test_the_chain_survives_overwhelming_evidence():
    states = np.random.default_rng(0).integers(4, size=5000)
    assert (chain.posterior(1e6 * np.eye(4)[states], 1e-9).argmax(1) == states).all()


def test_regimes_that_differ_only_in_their_noise():
    path = mixing_path("linear", 300, [0, 1], 2)
    assert np.abs(exact_experts(path, 0, shifts=0, scales=1.5)[0] - path).mean() < 0.06


def test_more_regimes_than_latents_plus_one():
    path = mixing_path("bumps", 300, [1, 6], 8)
    assert np.abs(exact_experts(path, 0, latents=2, shifts=3)[0] - path)[:, [1, 6]].mean() < 0.08


def test_centroids_recover_a_path_without_noise():
    path, means = mixing_path("bumps", 40, [0, 1, 2], 3), np.random.default_rng(0).normal(size=(3, 4))
    centroids, latents = mixing.Centroids(means, 1e-6 * np.eye(4)), (path @ means)[None]
    np.testing.assert_allclose(mixing.by_centroid_window(latents, centroids, 1)[0], path, atol=1e-9)
    np.testing.assert_allclose(mixing.by_centroids(latents, centroids)[0], path, atol=3e-3)


def test_the_autocorrelation_time_counts_repeated_steps():
    white = np.random.default_rng(0).normal(size=(4, 3000, 2))
    assert mixing.autocorrelation_time(white) == pytest.approx(1, abs=0.05)
    assert mixing.autocorrelation_time(np.repeat(white, 5, 1)) == pytest.approx(5, rel=0.1)


def test_switching_agrees_with_enumeration():
    log_likelihood = np.random.default_rng(0).normal(size=(1, 5, 3))
    moves = switching._baum_welch(log_likelihood)[1]
    states = np.array(list(product(range(3), repeat=5)))
    scores = log_likelihood[0, range(5), states].sum(1) + np.log(moves[states[:, :-1], states[:, 1:]]).sum(1)
    posterior = np.einsum("s,stk->tk", np.exp(scores) / np.exp(scores).sum(), np.eye(3)[states])
    np.testing.assert_allclose(switching.soft_switching(log_likelihood), posterior, atol=1e-3)
    assert switching.hard_switching(log_likelihood).argmax(1).tolist() == states[scores.argmax()].tolist()

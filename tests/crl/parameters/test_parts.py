"""The pieces of a fit, each against an answer known another way."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crl.parameters.align import sparsest_remix
from crl.parameters.encoder import Encoder, Evidence, Posterior, pool
from crl.parameters.lag import choose_lag
from crl.parameters.likelihood import balanced_mean, floor_for
from crl.parameters.pruning import Pruner
from crl.parameters.recentring import Recentring
from crl.parameters.sampler import Sampler
from crl.parameters.scaling import Scaling
from crl.parameters.transitions import Sizes, Transitions
from crl.systems import simulate
from crl.training.job import Job
from crl.validation import check_inputs

SIZES = Sizes(tokens=3, features=2, lag=2, inputs=1, params=2)


def random_steps(*counts):
    n = sum(counts)
    targets = torch.arange(n)[:, None, None] + torch.zeros(n, 3, 2)
    return Transitions(torch.randn(n, 3, 4), torch.randn(n, 1, 2), targets, torch.tensor(counts))


def as_lists(states, inputs=None):
    states = [x.reshape(*x.shape[:2], -1).astype(float) for x in states]
    return states, check_inputs(inputs, [len(x) for x in states])


@settings(max_examples=30)
@given(st.lists(st.integers(2, 40), min_size=1, max_size=6), st.integers(1, 50))
def test_subsets_keep_distinct_steps_with_their_recordings(counts, most):
    steps = random_steps(*counts)
    thinned, halves = steps.thin(torch.arange(len(counts)), most), steps.halves()
    assert thinned.counts.tolist() == [min(count, most) for count in counts]
    assert sum(map(len, halves)) == len(steps)
    for part in (thinned, *halves):
        rows = part.targets[:, 0, 0].long()
        assert len(rows.unique()) == len(rows)
        assert torch.equal(steps.recording[rows], part.recording)


def test_batches_of_ragged_recordings_have_one_shape_and_favour_none():
    counts = torch.tensor([2, 30, 3, 9, 9, 4, 12])
    steps, draws = random_steps(*counts.tolist()), 1000
    sampler, seen, shapes = Sampler(steps, 21, most=10), torch.zeros(len(steps)), set()
    for _ in range(draws):
        batch = sampler.draw()
        shapes.add(tuple(batch.counts.tolist()))
        rows, slots = batch.targets[batch.present, 0, 0].long(), batch.recording[batch.present]
        assert len((slots * len(steps) + rows).unique()) == len(rows)
        pairs, sizes = (slots * len(counts) + steps.recording[rows]).unique(return_counts=True)
        assert sizes.tolist() == counts[pairs % len(counts)].clamp(max=10).tolist()
        assert len(pairs) == 3
        seen[rows.unique()] += rows.unique(return_counts=True)[1]
    assert shapes == {(4, 9, 10)}
    expected = (draws * 3 / 7 * counts.clamp(max=10) / counts)[steps.recording]
    assert ((seen - expected).abs() < 4 * expected.sqrt()).all()


def test_padding_counts_for_nothing():
    present = torch.tensor([1, 1, 0, 0, 1, 1, 1, 0, 0]).bool()
    padded = dataclasses.replace(random_steps(4, 5), present=present)
    evidence = Evidence(torch.randn(9, 6), torch.rand(9, 6) + 0.1, torch.randn(9, 2, 6))
    real, squares = Evidence(*(x[present] for x in evidence)), evidence.residual.square() / 4
    torch.testing.assert_close(pool(evidence, padded, 1), pool(real, random_steps(2, 3), 1))
    torch.testing.assert_close(floor_for(squares, present), floor_for(squares[present]))
    torch.testing.assert_close(
        balanced_mean(squares, evidence.variance, 1, present), balanced_mean(squares[present], real.variance)
    )
    shares = padded.random_rows(5000).bincount(minlength=9) / 5000
    assert not shares[~present].any()
    assert shares[present].tolist() == pytest.approx([0.2] * 5, abs=0.02)


def test_the_balancing_weights_carry_no_gradient():
    nll, variance = torch.tensor([3.0, 7.0]), torch.tensor([1.0, 9.0], requires_grad=True)
    mean = balanced_mean(nll, variance)
    assert (mean.item(), mean.requires_grad) == (6, False)


@pytest.mark.parametrize(
    ("variances", "error"), [((0.8, 1.3), 3e-5), ((0.1, 10), 2e-3), ((0, 1e4), 1e-2), ((torch.nan,) * 2, 0)]
)
@pytest.mark.parametrize("may_wait", [True, False])
def test_recentring_remixes_by_a_small_power_of_the_second_moments(variances, error, may_wait, monkeypatch):
    monkeypatch.setattr("crl.parameters.recentring._may_wait", lambda _: may_wait)
    encoder, axes, values = Encoder(SIZES), torch.linalg.qr(torch.randn(2, 2)).Q, torch.tensor(variances)
    recentring, mean = Recentring(encoder), torch.tensor([1.0, -2.0])
    recentring.moments.copy_(torch.cat([mean[None], axes * values @ axes.T]))
    with mock.patch.object(encoder, "remix") as remix:
        recentring.apply()
    exact = axes * values.clamp(1e-2, 1e2) ** 0.025 @ axes.T if error else torch.eye(2)
    torch.testing.assert_close(
        remix.call_args.args, (exact, 0.05 * mean * bool(error)), rtol=0, atol=1e-6 if may_wait else error
    )


def test_the_pruning_level_follows_the_finite_losses():
    pruner = Pruner(Job(), 2.0, lambda _: {})
    pruner(None, torch.tensor(torch.inf), False)
    assert not pruner.begin()
    for loss in (4, torch.nan, 8, torch.inf):
        pruner(None, torch.tensor(float(loss)), False)
    assert pruner.begin()
    assert pruner.constraint.target.item() == pytest.approx(2 * 4 * 2**0.03)


def test_chunks_cover_every_recording_once():
    steps = random_steps(5000, 20_000, 3, 4000)
    assert torch.equal(torch.cat([chunk.targets for chunk in steps.chunks()]), steps.targets)


def test_pooling_is_bayesian_linear_regression():
    evidence = Evidence(torch.randn(9, 6), torch.rand(9, 6) + 0.1, torch.randn(9, 2, 6))
    posterior = pool(evidence, random_steps(4, 5))
    weight = evidence.variance[4:].flatten().rsqrt()
    design = evidence.slopes[4:].mT.flatten(0, 1) * weight[:, None]
    covariance = (design.T @ design + torch.eye(2)).inverse()
    torch.testing.assert_close(posterior.covariance[1], covariance)
    torch.testing.assert_close(
        posterior.mean[1], covariance @ design.T @ (evidence.residual[4:].flatten() * weight)
    )


def test_reweighting_ignores_a_glitch():
    slopes = torch.randn(50, 2, 6)
    residual = torch.tensor([1.0, -1.0]) @ slopes
    residual[7, 3] = 300
    posterior = pool(Evidence(residual, torch.full((50, 6), 0.01), slopes), random_steps(50), reweightings=4)
    assert posterior.mean[0].tolist() == pytest.approx([1, -1], abs=0.01)


def test_the_divergence_is_torchs():
    root = torch.randn(5, 3, 3)
    posterior = Posterior(torch.randn(5, 3), root @ root.mT + torch.eye(3))
    normal = torch.distributions.MultivariateNormal
    expected = torch.distributions.kl_divergence(normal(*posterior), normal(torch.zeros(3), torch.eye(3)))
    torch.testing.assert_close(posterior.divergence(), expected.mean())


def test_a_remix_changes_no_prediction():
    encoder, steps = Encoder(SIZES), random_steps(6)
    torch.nn.init.normal_(encoder.head.weight, std=0.1)
    matrix, shift, new = torch.randn(2, 2), torch.randn(2), torch.randn(2)
    before = encoder(steps)
    encoder.remix(matrix, shift)
    after = encoder(steps)
    torch.testing.assert_close(
        after.residual - new @ after.slopes, before.residual - (shift + new @ matrix) @ before.slopes
    )


@pytest.mark.parametrize("seed", range(3))
def test_aligning_undoes_a_mixture_that_only_local_graphs_reveal(seed):
    torch.manual_seed(seed)
    slopes = (
        torch.randn(2000, 4, 3, 2)
        * (torch.rand(2000, 4, 3, 1) < 0.4)
        * torch.tensor([1, 0.1, 5, 1])[:, None, None]
    )
    mixture = torch.randn(4, 4)
    product = sparsest_remix(torch.einsum("qp,spkf->sqkf", mixture, slopes)) @ mixture
    product = product.abs() * torch.tensor([1, 0.1, 5, 1])
    assert (product.amax(1) > 0.98 * product.sum(1)).all()
    assert sorted(product.argmax(1).tolist()) == [0, 1, 2, 3]


def test_units_and_offsets_make_no_difference():
    run = simulate("motor", 20, n_steps=30)
    tables = []
    for scale, offset in ((1, 0), (np.array([1e-9, 1e6, 3, 1e20]), np.array([0, 1e9, -300, 0]))):
        states, inputs = as_lists(run.states * np.float64(scale) + offset, run.inputs * np.mean(scale))
        tables.append(Scaling.fit(states, inputs, 2).transitions(states, inputs, np.arange(20)))
    for name in ("states", "inputs", "targets"):
        torch.testing.assert_close(*(getattr(table, name) for table in tables), atol=1e-3, rtol=1e-3)


def test_free_flight_leaves_nothing_to_predict():
    run = simulate("bounce", 50)
    states, inputs = as_lists(run.states)
    targets = Scaling.fit(states, inputs, 1).transitions(states, inputs, np.arange(50)).targets
    assert targets[~run.graphs[..., 5:].any(-1).reshape(-1, 5)].abs().max() < 1e-2


@pytest.mark.parametrize(
    ("system", "seen", "lag"),
    [
        ("dual_particle", slice(None), 1),
        ("local_particle", slice(None), 1),
        ("springs", slice(None), 1),
        ("bounce", slice(None), 1),
        ("wind", slice(None), 1),
        ("rotors", slice(None), 1),
        ("oscillator", slice(None), 2),
        ("springs", slice(2), 2),
        ("local_particle", slice(2), 2),
        ("local_particle", slice(3), 2),
    ],
)
def test_the_lag_is_the_least_that_holds_the_velocities(system, seen, lag):
    assert choose_lag(*as_lists(simulate(system, 200).states[..., seen])) == lag

"""Whole fits, held against the truth."""

import warnings

import numpy as np
import pytest

from crl import MechanismMoE, metrics
from crl.systems import CartPole, ContactProcess, SparseProcess, WindowProcess, mixing_path

pytestmark = pytest.mark.slow

PROCESS = SparseProcess(4, 3)
PATH = mixing_path("bumps", 300, [0, 1, 2], 3)


@pytest.fixture(scope="module")
def model():
    train = PROCESS.pure(30)
    return MechanismMoE(4, n_restarts=3, max_steps=1000).fit(train.observations, train.regimes)


def test_latents_and_graphs(model):
    test = PROCESS.pure(5, seed=1)
    true, found = test.latents.reshape(-1, 4), model.transform(test.observations).reshape(-1, 4)
    assert metrics.pearson_mcc(true, found) > 0.95
    order = metrics.match_parameters(np.abs(metrics.correlation_matrix(true, found)))
    graphs = model.graphs()[:, order][..., np.r_[order, 4 + order]] > 0.5
    assert metrics.graph_scores(PROCESS.graphs, graphs).f1 > 0.9


def test_one_recording_is_followed_better_than_by_switching(model):
    x = PROCESS.along(PATH).observations[0]
    weights, std = model.mixing(x, return_std=True)
    assert metrics.mixing_correlation(PATH, weights) > 0.95
    assert np.mean(np.abs(weights - PATH) < 1.96 * std) > 0.8
    assert np.abs(weights - PATH).mean() < np.abs(model.mixing(x, method="soft_switching") - PATH).mean() / 2


def test_only_a_foreign_recording_is_outside(model):
    x = PROCESS.along(PATH).observations[0]
    with warnings.catch_warnings(action="error"):
        assert not model.diagnose(x).outside.any()
    with pytest.warns(UserWarning, match="frames lie outside"):
        outside = model.diagnose(np.concatenate([x[:150], x[150::2]])).outside
    assert not outside[:140].any()
    assert outside[160:].all()


def test_edges_come_and_go_with_the_contacts():
    process = ContactProcess()
    train, test = process.pure(30), process.pure(3, seed=1)
    model = MechanismMoE(encoder="identity", gates="state", max_steps=800)
    model.fit(train.observations, train.regimes, train.inputs)
    between = ~np.tile(np.eye(4, dtype=bool), 2)
    true, found = process.local_graphs(test.latents), model.local_graphs(test.observations, test.inputs)
    assert metrics.graph_scores(true[..., between], found[..., between]).f1 > 0.85  # A fixed graph has 0.4.
    scores = model.history_.groupby("phase")["score"].min()
    assert scores["settle"] < scores["polish"]


def test_the_posters_model_unmixes_the_latents():
    train, test = (WindowProcess(4, 3).pure(size, seed=size) for size in (3000, 300))
    model = MechanismMoE(4, encoder="vae", experts="independent", n_restarts=1, max_steps=300)
    found = model.fit(train.observations, train.regimes).transform(test.observations)
    assert metrics.pearson_mcc(test.latents.reshape(-1, 4), found.reshape(-1, 4)) > 0.95


def test_position_and_angle_from_pictures():
    train, test = CartPole().pure(15), CartPole().pure(3, seed=1)
    model = MechanismMoE(2, n_restarts=1, max_steps=500).fit(train.observations, train.regimes, train.inputs)
    found = model.transform(test.observations)
    assert metrics.pearson_mcc(test.latents.reshape(-1, 2), found.reshape(-1, 2)) > 0.95

"""Whole fits against the truth."""

import numpy as np
import pytest
from scipy.stats import spearmanr

from crl import ParameterVAE, load
from crl.metrics import match_parameters, nonlinear_mcc, r2_matrix
from crl.reproduce.tracking import TrackedVAE
from crl.systems import simulate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def new(drifts):
    return drifts(300, seed=1)


@pytest.fixture(scope="module")
def order(fitted, new):
    return match_parameters(r2_matrix(new[2], fitted.transform(*new[:2])))


def test_each_parameter_is_found_on_its_own(fitted, new, order):
    found = fitted.transform(*new[:2])[:, order]
    assert all(abs(spearmanr(a, b).statistic) > 0.97 for a, b in zip(found.T, new[2].T, strict=True))


def test_the_spare_parameter_is_unused(fitted, new):
    params, spread = fitted.transform(*new[:2], return_std=True)
    assert fitted.used_.tolist() == [True, True, False]
    assert not params[:, 2].any()
    assert spread[:, 2] == pytest.approx(1)
    assert not fitted.local_graphs(*new[:2])[..., 4].any()


def test_the_graph(fitted, new, order):
    share = fitted.local_graphs(*new[:2]).mean((0, 1))[:, [0, 1, *(2 + order), 5]]
    assert share == pytest.approx(np.array([[1, 0, 1, 0, 0], [0, 1, 0, 1, 1]]), abs=0.2)


def test_rollouts_follow_the_system(fitted, new):
    states, inputs, _ = new
    frames = fitted.rollout(states[:, :1], fitted.transform(states, inputs), 11, inputs)
    assert (np.std(frames - states[:, 1:], (0, 1)) < 0.03 * states.std((0, 1))).all()


def test_a_parameter_changes_nothing_where_it_has_no_edge(fitted, new, order):
    states, inputs = new[0][:, :2], new[1][:, :2]
    graphs = fitted.local_graphs(states, inputs)[:, 0]
    before = fitted.rollout(states[:, :1], np.zeros(3), 1, inputs)[:, 0]
    for parameter in order:
        after = fitted.rollout(states[:, :1], 2 * np.eye(3)[parameter], 1, inputs)[:, 0]
        assert np.array_equal(after != before, graphs[..., 2 + parameter])


def test_longer_recordings_are_more_certain(fitted, drifts, order):
    short, long = (fitted.transform(*drifts(50, steps, 2)[:2], return_std=True)[1] for steps in (3, 300))
    assert np.median(long[:, order[1]]) < np.median(short[:, order[1]]) / 5


def test_the_diagnosis_trusts_the_real_parameters(fitted):
    diagnosis = fitted.diagnose()
    assert diagnosis.trusted.tolist() == [True, True, False]
    assert diagnosis.gain > 0.9
    assert "parameter 2: unused" in diagnosis.verdict
    assert "monotone" in str(diagnosis)


def test_nothing_is_trusted_where_nothing_differs():
    walks = np.random.default_rng(0).normal(size=(200, 20, 2)).cumsum(1)
    diagnosis = ParameterVAE(1, max_steps=150).fit(walks).diagnose()
    assert not diagnosis.trusted.any()
    assert diagnosis.verdict.startswith("Cannot tell")


def test_a_parameter_that_the_start_gives_away_is_flagged():
    rate = np.random.default_rng(0).uniform(0.1, 0.5, (200, 1))
    diagnosis = (
        ParameterVAE(1, lag=1, max_steps=100).fit((rate * (rate - 1) ** np.arange(12))[..., None]).diagnose()
    )
    assert diagnosis.start_dependence[0] > 0.8
    assert not diagnosis.trusted[0]


def test_few_noisy_recordings_of_positions_cut_into_windows():
    runs = simulate("oscillator", 15)
    windows, groups = runs.states.reshape(150, 50, 1), np.repeat(list("abcdefghijklmno"), 10)
    model = ParameterVAE(1, max_steps=200, n_restarts=1)
    found = model.fit_transform(windows, groups=groups).reshape(15, 10)
    assert model.lag_ == 2
    assert not np.ptp(found, axis=1).any()
    assert abs(spearmanr(found[:, 0], runs.parameters[:, 0]).statistic) > 0.95


def test_process_noise_leaves_the_graph_its_direction():
    """x drives y, and the parameter acts on y alone."""
    rng = np.random.default_rng(3)
    gain, X = rng.uniform(0.2, 1, 300), 0.1 * rng.normal(size=(300, 12, 2))
    X[:, 0] *= 10
    for t in range(11):
        x, y = X[:, t].T
        X[:, t + 1] += np.c_[0.9 * x, 0.7 * y + gain * x]
    share = (
        ParameterVAE(1, lag=1, kind="one_step", n_restarts=1, max_steps=700)
        .fit(X)
        .local_graphs(X)
        .mean((0, 1))
    )
    assert share == pytest.approx(np.array([[1, 0, 0], [1, 1, 1]]), abs=0.25)


@pytest.mark.long
def test_the_papers_recipe_separates_the_parameters_through_its_decoder(drifts, new):
    model = ParameterVAE(2, lag=1, recipe="paper", n_restarts=1, max_steps=500).fit(*drifts(3000)[:2])
    found = model.transform(*new[:2])
    order = match_parameters(r2_matrix(new[2], found))
    assert nonlinear_mcc(new[2], found) > 0.9
    share = model.local_graphs(*new[:2]).mean((0, 1))[:, 2 + order]
    assert np.array_equal(share > 0.9, np.eye(2))


@pytest.mark.long
def test_the_joint_phase_undoes_a_nonlinear_mixing(tmp_path):
    train, test = simulate("wind", 2000), simulate("wind", 500, seed=1)
    model = TrackedVAE(2, n_restarts=1, max_steps=1000).fit(train.states)
    found = model.transform(test.states)
    assert model.mcc_by_phase(test)["after align"] < 0.8
    assert nonlinear_mcc(test.parameters, found) > 0.9
    model.save(tmp_path / "model")
    assert np.array_equal(load(tmp_path / "model").transform(test.states), found)

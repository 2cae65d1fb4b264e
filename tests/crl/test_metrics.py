import doctest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import precision_recall_fscore_support
from sklearn.neural_network import MLPRegressor

from crl import metrics
from crl.metrics import (
    graph_scores,
    match_parameters,
    mixing_correlation,
    nonlinear_mcc,
    pearson_mcc,
    r2_matrix,
)

quick = settings(max_examples=25, derandomize=True, deadline=None)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize("warp", [np.negative, np.exp, np.tanh, np.cbrt, lambda x: x**3])
def test_a_clean_monotone_map_scores_one_in_both_directions(warp):
    values = normal(5000, 1)
    assert nonlinear_mcc(values, warp(values)) >= 0.999
    assert nonlinear_mcc(warp(values), values) >= 0.999


def test_a_parameter_that_is_often_exactly_zero_scores_one():
    true = np.maximum(normal(5000, 1) + 0.5, 0)
    assert nonlinear_mcc(true, np.sqrt(true)) >= 0.999


def test_the_true_value_must_follow_from_the_found_one_and_not_the_reverse():
    values = normal(5000, 1)
    assert nonlinear_mcc(np.abs(values), values) >= 0.999
    assert nonlinear_mcc(values, np.abs(values)) < 0.02


def test_r2_is_the_explained_share_of_variance():
    true = normal(5000, 2)
    found = true @ [[1, 1, 0], [1, 3, 1]]
    assert_allclose(r2_matrix(true, found), [[0.5, 0.1, 0], [0.5, 0.9, 1]], atol=0.06)


def test_the_fit_is_as_good_as_a_network_trained_by_descent():
    found = normal(1500, 1)
    true = np.sin(2 * found) + found**2 / 2 + 0.3 * normal(1500, 1, seed=1)
    held_out, train = np.split(np.random.default_rng(0).permutation(1500)[::-1], [150])
    network = MLPRegressor(hidden_layer_sizes=(32,), solver="lbfgs", tol=1e-3, max_iter=2000, random_state=0)
    expected = network.fit(found[train], true[train, 0]).score(found[held_out], true[held_out, 0])
    assert nonlinear_mcc(true, found) == pytest.approx(expected, abs=0.01)


def test_mcc_is_the_mean_over_true_of_the_best_found():
    true = normal(1000, 2)
    assert nonlinear_mcc(true, true[:, :1]) == pytest.approx(0.5, abs=0.01)
    assert nonlinear_mcc(true[:, :1], true) == pytest.approx(1)


@pytest.mark.parametrize("n_samples", [200, 5000])
def test_unrelated_columns_score_about_zero(n_samples):
    assert r2_matrix(normal(n_samples, 3), normal(n_samples, 3, seed=1)).max() < 0.05


def test_no_held_out_sample_is_fitted(monkeypatch):
    def fit_and_predict(source, targets, new_source):
        splits.append((len(source), len(np.setdiff1d(new_source, source))))
        return np.zeros((len(new_source), 1))

    splits = []
    monkeypatch.setattr(metrics, "_fit_and_predict", fit_and_predict)
    r2_matrix(normal(200, 1), normal(200, 1, seed=1))
    assert splits == [(180, 20)]


def test_constant_columns_score_zero():
    values = np.column_stack([normal(500), np.full(500, 0.1)])
    assert_allclose(r2_matrix(values, values), [[1, 0], [0, 0]], atol=1e-12)


def test_a_column_of_few_values_is_fitted():
    level = np.random.default_rng(0).integers(3, size=(500, 1))
    assert nonlinear_mcc(level == 1, level) == pytest.approx(1)


@quick
@given(exponent=st.integers(-30, 30), offset=st.floats(-1e3, 1e3), order=st.permutations(range(2)))
def test_r2_ignores_units_and_follows_the_order_of_columns(exponent, offset, order):
    true = normal(200, 2)
    found = np.tanh(true) + 0.1 * normal(200, 2, seed=1)
    rescaled = r2_matrix(true / 10.0**exponent, (found[:, order] + offset) * 10.0**exponent)
    assert_allclose(rescaled, r2_matrix(true, found)[:, order], atol=1e-6)


def test_the_seed_fixes_the_split():
    true, found = normal(500, 1), normal(500, 1) + normal(500, 1, seed=1)
    first, again, other = (nonlinear_mcc(true, found, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_tensors_are_scored_without_gradients_or_torchs_generator():
    values = torch.from_numpy(normal(100, 2)).float()
    generator_state = torch.get_rng_state()
    with torch.no_grad():
        assert nonlinear_mcc(values, -values) == pytest.approx(1)
    assert torch.equal(torch.get_rng_state(), generator_state)


@quick
@given(order=st.permutations(range(6)), n_true=st.integers(1, 6))
def test_matching_recovers_a_permutation_among_spare_columns(order, n_true):
    r2 = np.eye(6)[order[:n_true]] + 0.05 * normal(n_true, 6)
    assert_array_equal(match_parameters(r2), order[:n_true])


def test_matching_is_one_to_one_where_the_best_columns_coincide():
    assert_array_equal(match_parameters([[0.9, 0.8], [0.9, 0.1]]), [1, 0])


@quick
@given(graphs=arrays(bool, (2, 3, 4)))
def test_graph_scores_agree_with_scikit_learn(graphs):
    expected = precision_recall_fscore_support(*graphs.reshape(2, -1), average="binary", zero_division=1)
    assert graph_scores(*graphs) == pytest.approx(expected[:3])


@pytest.mark.parametrize(
    ("true", "found", "expected"),
    [(False, False, (1, 1, 1)), (True, False, (1, 0, 0)), (False, True, (0, 1, 0))],
)
def test_graph_scores_without_edges(true, found, expected):
    assert graph_scores([true], [found]) == expected


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (r2_matrix, (normal(50), normal(50, 1)), ValueError, r"pass true\[:, None\]"),
        (r2_matrix, (normal(50, 1), normal(50, 0)), ValueError, "found must be a matrix"),
        (r2_matrix, (normal(50, 1), normal(40, 1)), ValueError, "50 samples and found has 40"),
        (r2_matrix, (normal(19, 1), normal(19, 1)), ValueError, "at least 20 samples"),
        (r2_matrix, (normal(50, 1), np.full((50, 1), np.nan)), ValueError, "found holds NaN"),
        (r2_matrix, ([["a"]], [[1.0]]), TypeError, "true must hold real numbers"),
        (match_parameters, (np.ones((3, 2)),), ValueError, "3 true parameters one to one with 2"),
        (graph_scores, ([True], [0.7]), TypeError, "found must be boolean"),
        (graph_scores, ([True], [True, False]), ValueError, r"shape \[1\] and found has shape \[2\]"),
    ],
)
def test_bad_arguments_are_refused_by_name(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_docstring_examples():
    failed, attempted = doctest.testmod(metrics)
    assert attempted
    assert not failed


def test_pearson_mcc_matches_one_to_one_and_counts_curves():
    true = np.random.default_rng(0).normal(size=(5000, 2))
    assert pearson_mcc(true, true[:, [0, 0]]) == pytest.approx(0.5, abs=0.02)
    assert pearson_mcc(true, true**3) == pytest.approx(3 / 15**0.5, abs=0.03)
    assert pearson_mcc(true, np.ones_like(true)) == 0


def test_mixing_correlation_keeps_the_sign_and_skips_idle_regimes():
    true = np.array([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]])
    assert mixing_correlation(true, true / 2 + 0.1) == pytest.approx(1)
    assert mixing_correlation(true, true[::-1]) == pytest.approx(-1)

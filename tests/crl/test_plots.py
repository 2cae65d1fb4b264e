import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from crl import MechanismMoE, ParameterVAE, plots


def axes(rows=1, columns=1):
    return Figure().subplots(rows, columns)


@pytest.fixture(scope="module")
def model():
    return ParameterVAE(2, lag=1, max_steps=10, n_restarts=1).fit(
        np.random.default_rng(0).normal(size=(6, 8, 3, 2))
    )


def test_parameters_put_the_truth_on_the_rows():
    true, found = np.random.default_rng(0).normal(size=(2, 30, 2))
    grid = plots.plot_parameters(true, found, axes=axes(2, 2))
    np.testing.assert_array_equal(grid[1, 0].collections[0].get_offsets(), np.c_[found[:, 0], true[:, 1]])


def test_a_graph_shows_shares_and_names_stay_text():
    ax = plots.plot_graph([[[True, False]], [[True, True]]], [r"$\oops{$"], ax=axes())
    assert ax.images[0].get_array().tolist() == [[1, 0.5]]
    ax.figure.savefig(io.BytesIO())


def test_interventions_are_rollouts(model):
    grid = plots.plot_interventions(model, np.ones((1, 3, 2)), 4, axes=axes(3, 2))
    expected = model.rollout(np.ones((1, 3, 2)), [0, 1.5], 4)[:, 2, 0]
    np.testing.assert_allclose(grid[2, 1].lines[-1].get_ydata(), expected, atol=1e-5)


def test_training_has_a_line_for_each_phase(model):
    lines = plots.plot_training(model, axes(3))[0].lines
    assert [line.get_label() for line in lines] == list(model.history_["phase"].unique())


def test_wrong_counts_are_named():
    with pytest.raises(ValueError, match="1 names, where 2"):
        plots.plot_graph(np.eye(2), ["a"], ax=axes())
    with pytest.raises(ValueError, match="2 × 2 axes"):
        plots.plot_parameters(np.eye(2), np.eye(2), axes=axes())


def test_mixing_shows_weights_bands_and_outside():
    weights = np.array([[1, 0], [0.5, 0.5], [0, 1]])
    ax = plots.plot_mixing(weights, np.full((3, 2), 0.1), ["_a", "$b"], [True, False, False], axes())
    assert ax.lines[1].get_ydata().tolist() == [0, 0.5, 1]
    assert pytest.approx([max(y for x, y in ax.collections[0].get_paths()[0].vertices if x == 1)]) == [0.696]
    assert len(ax.get_legend().get_texts()) == 3
    ax.figure.savefig(io.BytesIO())


def test_even_weights_lie_at_the_centre_of_the_simplex():
    points = plots.plot_simplex([[1 / 3] * 3, [0, 1, 0]], ax=axes()).collections[0].get_offsets()
    np.testing.assert_allclose(points, [[0, 0], [0, 1]], atol=1e-12)


def test_each_regime_has_its_graph():
    model = MechanismMoE(2, n_restarts=1, max_steps=3).fit(
        np.random.default_rng(0).normal(size=(2, 30, 2)), [4, 9]
    )
    grid = plots.plot_regime_graphs(model, axes(2))
    assert grid[1].get_title() == "9"
    np.testing.assert_array_equal(grid[1].images[0].get_array(), model.graphs()[1])

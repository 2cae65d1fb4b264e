"""The decoder for contacts, on balls whose masses it is told."""

from unittest import mock

import numpy as np
import pytest
import torch

from crl import ParameterVAE, load
from crl.metrics import graph_scores
from crl.parameters import recipes
from crl.parameters.architecture import Architecture
from crl.parameters.encoder import Posterior
from crl.parameters.scaling import Scaling
from crl.parameters.transitions import Sizes
from crl.systems import simulate
from crl.training import Trainer

from .test_parts import as_lists


@pytest.mark.slow
def test_the_gates_find_the_collisions():
    run = simulate("bounce", 600)
    lists, masses = as_lists(run.states), torch.as_tensor((run.parameters - 1) / 0.2)
    steps = Scaling.fit(*lists, 1).transitions(*lists, np.arange(600))
    train, held = steps.select(torch.arange(570)), steps.select(torch.arange(570, 600))
    network = Architecture("least_squares", "additive").build(Sizes(5, 4, 1, 0, 5))
    network.infer = lambda part: Posterior(masses[:570] if part is train else masses[570:], None)
    recipes._learn_contacts(network, train, held, Trainer(), 600, 0.0015)
    found = network.predict(held).graph.numpy().reshape(run.graphs[570:].shape)
    assert graph_scores(run.graphs[570:, ..., 5:], found[..., 5:]).f1 > 0.8


@pytest.mark.parametrize(("dense_error", "kept"), [(1e9, "contacts"), (0.0, "additive")])
def test_it_is_kept_only_if_it_predicts_better_and_is_then_saved(dense_error, kept, tmp_path):
    X = simulate("bounce", 10, n_steps=20).states
    with mock.patch.object(recipes, "expected_error", return_value=torch.tensor(dense_error)):
        model = ParameterVAE(2, lag=1, n_restarts=1, max_steps=3).fit(X)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert Architecture.of(loaded._model.network).decoder == kept
    assert np.array_equal(loaded.local_graphs(X), model.local_graphs(X))
    assert np.array_equal(*(m.rollout(X[:, :1], np.ones(2), 3) for m in (loaded, model)))

"""The edges that a model reports, and those that users rule on, against its derivatives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import crl
from crl import MechanismMoE
from crl.mechanisms.design import Design, find_rules
from crl.mechanisms.flow import Identity
from crl.mechanisms.network import Network
from crl.mechanisms.windows import Batch

RANDOM = np.random.default_rng(0)
X, DRIVES, REGIMES = RANDOM.normal(size=(4, 30, 3)), RANDOM.normal(size=(4, 30, 1)), [0, 1] * 2
NAMES = ["a", "b", "c"]
RULES = {"forbid": [("a", "b"), ("push", "c"), ("c", "c")], "require": [("b", "a")]}
FORBIDDEN = np.array([[0, 0, 0, 0, 0, 0, 0], [1, 0, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 1, 1]], bool)


def quick(**settings):
    return MechanismMoE(
        **{"n_latents": 3, "encoder": "identity", "n_restarts": 1, "max_steps": 6, **settings}
    )


def random_network(seed, by_state):
    torch.manual_seed(seed)
    rules = find_rules(*RULES.values(), NAMES, ["push"], 2, learnt=False)
    network = Network(Identity(), 2, 3, 2, 1, Design(bool(seed % 2), by_state, rules))
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.5)
    network.experts.reader.shared.data.fill_(0.4)
    return network


def predict(network, sources):
    """From [source, window] to the shift and log-scale [2, regime, latent, window], and the edges."""
    frames = torch.cat([torch.zeros_like(sources[:3]), sources[:6]]).view(3, 3, 1, -1).transpose(0, 1)
    evidence = network.predict(Batch(frames, sources[6:, None]))
    return torch.stack(evidence.prediction), evidence.edges


@pytest.mark.parametrize("by_state", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_edges_are_where_the_jacobian_is_not_zero(seed, by_state):
    network, sources = random_network(seed, by_state), torch.randn(7, 20)
    jacobian = torch.autograd.functional.jacobian(lambda x: predict(network, x)[0][0].sum(-1), sources)
    edges = predict(network, sources)[1]
    assert torch.equal(jacobian != 0, edges)
    assert not edges[:, FORBIDDEN].any()
    assert edges[:, 0, [1, 4]].all()
    assert (edges.any(-1) != edges.all(-1)).any() == by_state


@pytest.mark.parametrize("by_state", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_source_outside_the_graph_cannot_even_steer_a_gate(seed, by_state):
    network, sources = random_network(seed, by_state), torch.randn(7, 20)
    blind = network.experts.reader.ruled_logits <= 0
    assert blind[:, FORBIDDEN].all()
    for source in range(7):
        moved = sources + 9 * torch.eye(7)[source, :, None] * torch.randn(20)
        before, after = (predict(network, x)[0][:, blind[..., source]] for x in (sources, moved))
        assert torch.equal(before, after)


@pytest.mark.parametrize(
    ("gates", "by_state"), [("open", False), ("sample", False), ("threshold", False), ("sample", True)]
)
def test_no_phase_of_training_reads_a_forbidden_edge(gates, by_state):
    network, frames, inputs = random_network(0, by_state), torch.randn(3, 3, 2, 9), torch.randn(1, 2, 9)
    step = network(Batch(frames, inputs), gates, by_state).step
    used = torch.autograd.grad(step, network.experts.first)[0][..., -8:-1].any(1)
    assert not used[FORBIDDEN].any()
    assert used[0, [1, 4]].all()


@pytest.mark.parametrize("settings", [{}, {"gates": "state", "experts": "independent"}])
def test_rules_by_name_hold_and_are_saved(settings, tmp_path):
    tables = [pd.DataFrame(x, columns=NAMES) for x in X]
    model = quick(n_latents=8, **RULES, **settings)
    model.fit(tables, REGIMES, [pd.DataFrame(x, columns=["push"]) for x in DRIVES])
    assert (model.graphs()[:, FORBIDDEN[:, :6]] == 0).all()
    assert (model.graphs()[:, 0, [1, 4]] == 1).all()
    np.testing.assert_allclose(model.transform(X), (X - X.mean((0, 1))) / X.std((0, 1)), atol=1e-5)

    model.save(tmp_path / "model")
    loaded = crl.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    named = clone(model).fit(X, REGIMES, DRIVES, names=NAMES, input_names=["push"])
    indexed = clone(model).set_params(forbid=[(0, 1), (3, 2), (2, 2)], require=[(1, 0)])
    for other in (loaded, pickle.loads(pickle.dumps(model)), named, indexed.fit(X, REGIMES, DRIVES)):
        np.testing.assert_array_equal(other.graphs(), model.graphs())
        np.testing.assert_array_equal(other.local_graphs(X, DRIVES), model.local_graphs(X, DRIVES))
        np.testing.assert_array_equal(other.mixing(X[0], DRIVES[0]), model.mixing(X[0], DRIVES[0]))


def test_learnt_latents_take_indices_and_the_names_of_inputs():
    model = quick(encoder="auto", forbid=[(0, 1), ("push", 2)]).fit(X, REGIMES, DRIVES, input_names=["push"])
    assert (model.graphs()[:, 1, [0, 3]] == 0).all()
    assert np.argwhere(model._fitted.design.rules).tolist() == [[1, 0], [1, 3], [2, 6]]


def test_fixed_gates_give_every_step_the_regimes_graphs():
    model = quick(forbid=[(0, 1)]).fit(X, REGIMES)
    graphs = model.local_graphs(X)
    assert graphs.shape == (4, 28, 2, 3, 6)
    assert (graphs == (model.graphs() > 0.5)).all()
    assert [part.shape[0] for part in model.local_graphs([X[0], X[1, :3]])] == [28, 1]
    with pytest.raises(ValueError, match="too short"):
        model.local_graphs(X[:, :2])


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"encoder": "auto", "forbid": [("a", "b")]}, {"names": NAMES}, 'Pass encoder="identity"'),
        ({"forbid": [("a", "b")]}, {}, "the columns have no names"),
        ({"require": [("a", "d")]}, {"names": NAMES}, r"Choose from \['a', 'b', 'c'\]"),
        ({"forbid": ("a", "b")}, {"names": NAMES}, "For one edge"),
        ({}, {"names": NAMES[:2]}, "names has 2 entries"),
        ({}, {"X": X * [1, 0, 1]}, "Column 1 of X is constant"),
        ({"gates": True}, {}, "gates must be one of"),
        ({"experts": "own"}, {}, "experts must be one of"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(**settings).fit(**{"X": X, "regimes": REGIMES, **arguments})

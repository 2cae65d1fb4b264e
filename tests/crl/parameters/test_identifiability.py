import doctest
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from crl.parameters.identifiability import agreed_identifiability, identifiability
from crl.systems import simulate

quick = settings(max_examples=60, derandomize=True, deadline=None)
small_graphs = arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=5), fill=st.nothing())


def parameter_graphs(system):
    simulation = simulate(system, 200, n_steps=24)
    n_tokens = len(simulation.token_names)
    return simulation.graphs[..., n_tokens : n_tokens + len(simulation.parameter_names)]


def one_token(*rows_and_counts):
    """Return ``[state, 1, parameter]`` that repeats each row as often as its count says."""
    rows, counts = zip(*rows_and_counts, strict=True)
    return np.repeat(np.array(rows, dtype=bool), counts, axis=0)[:, None]


def assert_same(result, expected):
    for field in ("identifiable", "unused", "undecided", "mixed_with"):
        assert_array_equal(getattr(result, field), getattr(expected, field))


@pytest.mark.parametrize("system", ["dual_particle", "springs", "predator_prey", "motor", "oscillator"])
def test_systems_that_pass_globally(system):
    assert identifiability(parameter_graphs(system), local=False).identifiable.all()


@pytest.mark.parametrize("min_frequency", [0, 0.05])
@pytest.mark.parametrize(
    ("system", "globally"), [("local_particle", [True, False, False]), ("bounce", [False] * 5)]
)
def test_systems_that_pass_only_locally(system, globally, min_frequency):
    graphs = parameter_graphs(system)
    assert identifiability(graphs, min_frequency=min_frequency).identifiable.all()
    assert_array_equal(
        identifiability(graphs, local=False, min_frequency=min_frequency).identifiable, globally
    )


def test_neither_regime_of_the_local_particle_is_enough_alone():
    regimes = np.unique(parameter_graphs("local_particle").reshape(-1, 4, 3), axis=0)
    assert [identifiability(graph).identifiable.all() for graph in regimes] == [False, False]


@quick
@given(graphs=small_graphs)
def test_the_verdict_is_the_intersection_of_parent_sets(graphs):
    result = identifiability(graphs)
    parent_sets = [set(np.flatnonzero(row)) for graph in graphs for row in graph]
    for i in range(graphs.shape[-1]):
        containing = [parents for parents in parent_sets if i in parents]
        shared = set.intersection(*containing) if containing else set()
        assert result.unused[i] == (not containing)
        assert result.identifiable[i] == (shared == {i})
        assert set(np.flatnonzero(result.mixed_with[i])) == shared - {i}


@quick
@given(graphs=small_graphs)
def test_mixed_with_marks_the_remixes_that_cost_no_edge(graphs):
    result = identifiability(graphs)
    used = np.flatnonzero(~result.unused)
    for i, j in ((i, j) for i in used for j in used if i != j):
        # Estimate i becomes θ_i + θ_j / 2, and the Jacobian in the estimates is J·remix⁻¹.
        remix = np.eye(graphs.shape[-1])
        remix[i, j] = 0.5
        adds_an_edge = np.any((graphs @ np.linalg.inv(remix) != 0) & ~graphs)
        assert result.mixed_with[i, j] == (not adds_an_edge)


@quick
@given(graphs=small_graphs)
def test_the_global_verdict_is_that_of_the_union(graphs):
    assert_same(identifiability(graphs, local=False), identifiability(graphs.any(axis=0)))


@quick
@given(graphs=small_graphs, min_frequency=st.floats(0, 1), local=st.booleans())
def test_less_evidence_never_identifies_more(graphs, min_frequency, local):
    result = identifiability(graphs, local=local, min_frequency=min_frequency)
    for generous in (
        identifiability(graphs, local=local),
        identifiability(graphs, min_frequency=min_frequency),
    ):
        assert np.all(result.identifiable <= generous.identifiable)
        assert np.all(result.mixed_with >= generous.mixed_with)


@pytest.mark.parametrize(("min_frequency", "certified"), [(0, True), (0.07, True), (0.08, False)])
def test_a_missing_edge_certifies_only_if_it_is_frequent(min_frequency, certified):
    graphs = one_token(([1, 1], 93), ([1, 0], 7))
    assert_array_equal(identifiability(graphs, min_frequency=min_frequency).identifiable, [certified, False])


def test_many_parameters():
    assert identifiability(np.eye(70, dtype=bool)[:, None]).identifiable.all()


def test_each_verdict_prints_in_words():
    graphs = one_token(([1, 0, 0, 0], 50), ([1, 1, 0, 0], 49), ([0, 0, 1, 0], 1))
    result = identifiability(graphs, min_frequency=0.05)
    assert result.describe(["a", "b", "c", "d"]).splitlines() == [
        "a: identifiable",
        "b: may be mixed with a",
        "c: cannot tell (its edges are too rare or too inconsistent to count)",
        "d: unused (it has no edges)",
    ]
    assert str(result).splitlines()[1] == "parameter 1: may be mixed with parameter 0"
    assert_array_equal(result.mixed_with[2], [True, True, False, False])
    with pytest.raises(ValueError, match="1 names for 4 parameters"):
        result.describe(["a"])


@quick
@given(graphs=small_graphs, min_frequency=st.floats(0, 1), data=st.data())
def test_restarts_that_differ_only_in_order_agree(graphs, min_frequency, data):
    orders = data.draw(st.lists(st.permutations(range(graphs.shape[-1])), max_size=3))
    restarts = [graphs, *(graphs[..., order] for order in orders)]
    assert_same(
        agreed_identifiability(restarts, min_frequency=min_frequency),
        identifiability(graphs, min_frequency=min_frequency),
    )


def test_an_edge_that_one_restart_misses_certifies_nothing():
    full, faulty = one_token(([1, 1], 100)), one_token(([1, 1], 70), ([1, 0], 30))
    assert identifiability(faulty, min_frequency=0.05).identifiable[0]
    assert not agreed_identifiability([faulty, full]).identifiable.any()
    assert not agreed_identifiability([full, faulty]).identifiable.any()


def test_restarts_must_miss_an_edge_in_the_same_states():
    graphs = one_token(([1, 1], 70), ([1, 0], 30))
    assert not agreed_identifiability([graphs, graphs[::-1]]).identifiable.any()


def test_agreement_survives_scattered_errors():
    graphs = parameter_graphs("local_particle")
    rng = np.random.default_rng(0)
    restarts = [(graphs ^ (rng.random(graphs.shape) < 0.02))[..., rng.permutation(3)] for _ in range(3)]
    assert agreed_identifiability(restarts).identifiable.all()


def test_a_disputed_edge_spoils_only_the_evidence_about_its_parameter():
    sparse = np.array([[1, 0, 0], [0, 1, 0]], dtype=bool)
    result = agreed_identifiability([sparse, sparse | [False, False, True]])
    assert_array_equal(result.mixed_with[:2], [[False, False, True], [False, False, True]])
    assert_array_equal(result.undecided, [False, False, True])
    assert not result.unused.any()


GRAPH = np.eye(2, dtype=bool)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: identifiability(GRAPH[0]), ValueError, r"shape \[..., token, parameter\]"),
        (lambda: identifiability(GRAPH[:0]), ValueError, "no empty axis"),
        (lambda: identifiability(0.9 * GRAPH), TypeError, "must be boolean.*Threshold"),
        (lambda: identifiability(GRAPH, min_frequency=5), ValueError, "from 0 to 1"),
        (lambda: identifiability(GRAPH, min_frequency=np.nan), ValueError, "from 0 to 1"),
        (lambda: identifiability(GRAPH, min_frequency=None), TypeError, "must be a number"),
        (lambda: agreed_identifiability([]), ValueError, "restarts is empty"),
        (lambda: agreed_identifiability([GRAPH, GRAPH[:1]]), ValueError, "differ in shape"),
        (lambda: agreed_identifiability([GRAPH, 0.9 * GRAPH]), TypeError, r"restarts\[1\] must be boolean"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_docstring_examples():
    failed, attempted = doctest.testmod(sys.modules[identifiability.__module__])
    assert attempted
    assert not failed

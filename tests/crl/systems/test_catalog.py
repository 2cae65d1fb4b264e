import doctest
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from crl.systems import SYSTEMS, catalog, simulate

each_system = pytest.mark.parametrize("system", SYSTEMS)


def transitions(system, simulation):
    """Return `step`, and its float64 arguments for every recorded transition."""
    states, lag = simulation.states.astype(float), simulation.lag
    n_transitions = states.shape[1] - lag
    history = np.stack([states[:, i : i + n_transitions] for i in range(lag)], axis=2)
    history = history.reshape(-1, *history.shape[2:])
    parameters = np.repeat(simulation.parameters.astype(float), n_transitions, axis=0)
    arguments = [history[:, 0] if lag == 1 else history, parameters]
    if simulation.inputs is not None:
        arguments.append(simulation.inputs[:, lag - 1 : -1].astype(float).reshape(len(history), -1))
    return import_module(f"crl.systems.{system}").step, arguments


def jacobian_pattern(step, arguments, n_tokens, lag):
    """Return the non-zeros of the central-difference Jacobian, pooled over each token's entries."""
    output_scale = step(*arguments).std(axis=0)
    blocks = []
    for position, argument in enumerate(arguments):
        token_axis = 1 if position == 0 and lag > 1 else 0
        block = np.zeros((len(argument), n_tokens, argument.shape[1 + token_axis]), dtype=bool)
        for index in np.ndindex(argument.shape[1:]):
            nudge = np.zeros(argument.shape[1:])
            nudge[index] = 1e-7 * argument.std(axis=0)[index]
            above, below = (
                step(*arguments[:position], argument + sign * nudge, *arguments[position + 1 :])
                for sign in (1, -1)
            )
            moved = np.abs(above - below) > 1e-14 * output_scale
            block[..., index[token_axis]] |= moved.reshape(len(argument), n_tokens, -1).any(axis=-1)
        blocks.append(block)
    return np.concatenate(blocks, axis=-1)


@each_system
def test_graphs_are_the_non_zeros_of_the_jacobian(system):
    simulation = simulate(system, 60, n_steps=24)
    pattern = jacobian_pattern(*transitions(system, simulation), len(simulation.token_names), simulation.lag)
    # A repressor near 0 acts by its fourth power, which a finite difference cannot see.
    visible = (simulation.states[:, :-1] > 0.2).all(2) if system == "genes" else ...
    assert_array_equal(simulation.graphs[visible], pattern.reshape(simulation.graphs.shape)[visible])


@pytest.mark.parametrize("system", [name for name in SYSTEMS if name != "oscillator"])
def test_each_frame_is_one_step_from_the_last(system):
    simulation = simulate(system, 20)
    step, arguments = transitions(system, simulation)
    following = simulation.states[:, 1:].reshape(arguments[0].shape)
    scale = following.std(axis=0)
    assert_allclose(step(*arguments) / scale, following / scale, atol=1e-3)


@each_system
def test_step_leaves_its_arguments_alone(system):
    step, arguments = transitions(system, simulate(system, 5))
    copies = [argument.copy() for argument in arguments]
    step(*arguments)
    for argument, copy in zip(arguments, copies, strict=True):
        assert_array_equal(argument, copy)


@each_system
@settings(max_examples=10, derandomize=True, deadline=None)
@given(n_trajectories=st.integers(1, 4), n_transitions=st.integers(1, 5), seed=st.integers(0, 2**64))
def test_shapes_and_types(system, n_trajectories, n_transitions, seed):
    lag = 2 if system == "oscillator" else 1
    simulation = simulate(system, n_trajectories, n_steps=lag + n_transitions, seed=seed)
    n_tokens, n_parameters = len(simulation.token_names), len(simulation.parameter_names)
    n_inputs = int(system in ("motor", "tanks"))
    features = {"springs": (4,), "bounce": (4,), "rotors": (2,), "wind": (2,)}.get(system, ())

    assert simulation.lag == lag
    assert simulation.states.shape == (n_trajectories, lag + n_transitions, n_tokens, *features)
    assert simulation.parameters.shape == (n_trajectories, n_parameters)
    n_columns = n_tokens + n_parameters + n_inputs
    assert simulation.graphs.shape == (n_trajectories, n_transitions, n_tokens, n_columns)
    assert simulation.states.dtype == simulation.parameters.dtype == np.float32
    assert simulation.graphs.dtype == bool
    assert simulation.graphs.flags.writeable
    if n_inputs:
        assert simulation.inputs.shape == (n_trajectories, lag + n_transitions, n_inputs)
        assert simulation.inputs.dtype == np.float32
    else:
        assert simulation.inputs is None


@each_system
def test_the_seed_fixes_the_simulation(system):
    first, again, other = (simulate(system, 4, n_steps=10, seed=seed) for seed in (1, 1, 2))
    for field in ("states", "parameters", "graphs", "inputs"):
        assert_array_equal(getattr(first, field), getattr(again, field))
    assert not np.array_equal(first.states, other.states)
    assert not np.array_equal(first.parameters, other.parameters)


@pytest.mark.parametrize(
    "system", ["dual_particle", "local_particle", "predator_prey", "motor", "oscillator"]
)
def test_long_runs_do_not_grow(system):
    peak = np.abs(simulate(system, 50, n_steps=2000).states).max(axis=0)
    assert np.all(peak[1000:].max(axis=0) < 1.5 * peak[:1000].max(axis=0))


@each_system
def test_measurement_noise_is_a_share_of_each_variables_spread(system):
    clean, noisy = (simulate(system, 300, seed=2, measurement_noise=share) for share in (0, 0.05))
    assert_array_equal(noisy.parameters, clean.parameters)
    assert_allclose((noisy.states - clean.states).std((0, 1)) / clean.states.std((0, 1)), 0.05, rtol=0.2)


@pytest.mark.parametrize("system", [name for name in SYSTEMS if name not in ("oscillator", "bounce")])
def test_process_noise_is_a_share_of_a_step_and_stays_in_the_state(system):
    clean, noisy = (simulate(system, 300, seed=2, process_noise=share) for share in (0, 0.1))
    assert_array_equal(noisy.states[:, 0], clean.states[:, 0])
    step, arguments = transitions(system, noisy)
    kicks = noisy.states[:, 1:].reshape(arguments[0].shape) - step(*arguments)
    assert_allclose(kicks.std(0) / np.diff(clean.states, axis=1).std((0, 1)), 0.1, rtol=0.2)


def test_repr_gives_shapes_in_place_of_arrays():
    assert repr(simulate("oscillator", 3)) == (
        "Simulation(states=[3, 500, 1], inputs=None, lag=2, token_names=('x',), parameter_names=('k',))"
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"system": "spring"}, ValueError, "Unknown system 'spring'.*springs"),
        ({"n_trajectories": 0}, ValueError, "n_trajectories must be at least 1"),
        ({"n_trajectories": 1e3}, TypeError, "n_trajectories must be an integer"),
        ({"n_steps": 1}, ValueError, "n_steps must be at least 2"),
        ({"system": "oscillator", "n_steps": 2}, ValueError, "n_steps must be at least 3"),
        ({"measurement_noise": 5}, ValueError, "measurement_noise must be a share"),
        ({"process_noise": np.nan}, ValueError, "process_noise must be a share"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        simulate(**{"system": "springs", "n_trajectories": 2} | arguments)


def test_docstring_examples():
    failed, attempted = doctest.testmod(catalog)
    assert attempted
    assert not failed

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from crl.systems import dual_particle, local_particle, simulate
from crl.systems.particle import DT
from crl.systems.simulation import unroll


def test_the_free_particle_slows_geometrically():
    simulation = simulate("dual_particle", 20)
    free, damping = simulation.states[..., 4:], simulation.parameters[:, None, 1:]
    retained = (1 - DT * damping) ** np.arange(free.shape[1])[:, None]
    assert_allclose(free[..., 2:], free[:, :1, 2:] * retained, atol=1e-5)
    travelled = free[:, :1, 2:] * (1 - DT * damping) * (1 - retained) / damping
    assert_allclose(free[..., :2], free[:, :1, :2] + travelled, atol=1e-4)


def test_the_twins_start_together():
    start = simulate("dual_particle", 20).states[:, 0]
    assert_array_equal(start[:, :4], start[:, 4:])


def test_the_undamped_particle_follows_a_cosine():
    stiffness = 1.5
    # Semi-implicit Euler turns by this angle a step, and its velocity lags by half a step.
    angle = 2 * np.arcsin(DT * np.sqrt(stiffness) / 2)
    start = np.array([[1.0, 0, DT * stiffness / 2, 0, 0, 0, 0, 0]])
    states = unroll(dual_particle.step, start, np.array([[stiffness, 0, 0]]), 100)
    assert_allclose(states[0, :, 0], np.cos(angle * np.arange(100)), atol=1e-12)


def test_the_local_particle_is_free_inside_the_ball_and_tethered_outside():
    state = np.array([[0.6, 0.7, 1.0, -1.0], [0.8, 0.7, 1.0, -1.0]])
    parameters = np.tile([1.0, 0.2, 0.4], (2, 1))
    twins = dual_particle.step(np.tile(state, 2), parameters)
    assert_array_equal(local_particle.step(state, parameters), [twins[0, 4:], twins[1, :4]])


def test_the_local_particle_is_often_in_each_regime():
    taut = simulate("local_particle", 1000).graphs[..., 0, 4]
    assert 0.35 < taut.mean() < 0.65
    assert np.mean(taut.any(axis=1) & ~taut.all(axis=1)) > 0.9

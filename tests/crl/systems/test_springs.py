import numpy as np
import pytest
from numpy.testing import assert_allclose

from crl.systems import simulate, springs


@pytest.fixture(scope="module")
def simulation():
    return simulate("springs", 1000)


def test_momentum_and_angular_momentum_are_conserved(simulation):
    x, y, vx, vy = np.moveaxis(simulation.states, -1, 0)
    for quantity in (vx, vy, x * vy - y * vx):
        assert np.ptp(quantity.sum(axis=-1), axis=1).max() < 1e-4


def test_the_integrators_energy_is_conserved(simulation):
    # Semi-implicit Euler conserves Σ v²/2 + Σ k·d·(d - dt·d')/2 exactly, for extensions d.
    states = simulation.states.astype(float)
    energy = np.sum(states[..., 2:] ** 2, axis=(-1, -2)) / 2
    for stiffness, (i, j) in zip(simulation.parameters.T, springs.PAIRS, strict=True):
        extension, rate = np.split(states[:, :, i] - states[:, :, j], 2, axis=-1)
        energy += stiffness[:, None] * np.sum(extension * (extension - springs.DT * rate), axis=-1) / 2
    assert_allclose(energy / energy[:, :1], 1, rtol=1e-5)


def test_constants_are_half_normal_or_zero(simulation):
    active = simulation.parameters[simulation.parameters != 0]
    assert active.size / simulation.parameters.size == pytest.approx(0.7, abs=0.02)
    assert active.min() > 0
    assert active.mean() == pytest.approx(np.sqrt(2 / np.pi), abs=0.03)


def test_an_inactive_spring_keeps_its_parameter_edges_and_links_no_objects(simulation):
    graphs = simulation.graphs[simulation.parameters[:, 0] == 0]
    assert graphs[..., [0, 1], 4].all()
    assert not graphs[..., [0, 1], [1, 0]].any()

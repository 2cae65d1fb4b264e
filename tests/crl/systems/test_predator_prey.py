import numpy as np
from numpy.testing import assert_allclose

from crl.systems import simulate
from crl.systems.predator_prey import CAPACITY, CONVERSION, DT, PREDATION, step
from crl.systems.simulation import unroll

GROWTH, DEATH = 0.6, 0.75
PARAMETERS = np.array([[GROWTH, DEATH]])
YEARS = DT * np.arange(120)


def test_the_equilibrium_is_a_fixed_point():
    prey = DEATH / CONVERSION
    equilibrium = np.array([[prey, GROWTH * (1 - prey / CAPACITY) / PREDATION]])
    assert_allclose(step(equilibrium, PARAMETERS), equilibrium)


def test_predators_alone_die_out_exponentially():
    predators = unroll(step, np.array([[0.0, 300.0]]), PARAMETERS, len(YEARS))[0, :, 1]
    assert_allclose(predators, 300 * np.exp(-DEATH * YEARS))


def test_prey_alone_grow_logistically():
    prey = unroll(step, np.array([[500.0, 0.0]]), PARAMETERS, len(YEARS))[0, :, 0]
    assert_allclose(prey, CAPACITY / (1 + (CAPACITY / 500 - 1) * np.exp(-GROWTH * YEARS)), rtol=0.02)


def test_populations_are_positive_and_in_the_hundreds_and_thousands():
    states = simulate("predator_prey", 500).states
    prey, predators = np.median(states, axis=(0, 1))
    assert states.min() > 0
    assert 100 < predators < 1000 < prey < 10_000

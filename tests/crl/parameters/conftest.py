import numpy as np
import pytest

from crl import ParameterVAE


def make_drifts(n, steps=12, seed=0):
    """Two positions. One decays at its own rate; the other follows an input with its own gain."""
    rng = np.random.default_rng(seed)
    truth, inputs = rng.uniform(0.1, 0.4, (n, 2)), rng.normal(size=(n, steps, 1))
    states = np.empty((n, steps, 2))
    states[:, 0] = rng.normal(size=(n, 2))
    for t in range(steps - 1):
        a, b = states[:, t].T
        states[:, t + 1, 0] = -(1 - truth[:, 0]) * a
        states[:, t + 1, 1] = 0.8 * b + truth[:, 1] * inputs[:, t, 0]
    return states * [1e3, 1e-4] + [0, 5e-3], inputs * 24, truth


@pytest.fixture(scope="session")
def drifts():
    return make_drifts


@pytest.fixture(scope="session")
def fitted():
    """One parameter too many, in awkward units."""
    states, inputs, _ = make_drifts(600)
    return ParameterVAE(3, max_steps=700).fit(states, inputs)


@pytest.fixture
def quick():
    return lambda n_params=2, **settings: ParameterVAE(
        n_params, **{"kind": "one_step", "max_steps": 4, "n_restarts": 1, **settings}
    )

"""The repressilator: three proteins in a ring, each of which shuts off the making of the next."""

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 32
LAG = 1
DT = 0.2  # In lifetimes of a protein.
PRODUCTION = 10.0
HILL_COEFFICIENT = 4
THRESHOLD = (1.5, 4.5)
PARAMETERS = ("threshold_a", "threshold_b", "threshold_c")
PARENTS = {"a": ("c", "threshold_a"), "b": ("a", "threshold_b"), "c": ("b", "threshold_c")}


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Take one Euler step of ``[trajectory, (a, b, c)]``."""
    repression = (np.roll(state, 1, axis=1) / parameters) ** HILL_COEFFICIENT
    return state + DT * (PRODUCTION / (1 + repression) - state)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    shape = (n_trajectories, len(PARENTS))
    parameters = rng.uniform(*THRESHOLD, shape)
    states = unroll(step, rng.uniform(0, PRODUCTION, shape), parameters, n_steps, kicks)
    return record(states, parameters, graph_of(PARENTS, PARAMETERS), tuple(PARENTS), PARAMETERS)

"""Four unit masses in the plane, with a spring of zero rest length between most pairs."""

from itertools import combinations

import numpy as np

from crl.systems.simulation import Bools, Floats, Simulation, record, unroll

N_STEPS = 24
LAG = 1
DT = 0.1
N_OBJECTS = 4
ACTIVE_PROBABILITY = 0.7
PAIRS = tuple(combinations(range(N_OBJECTS), 2))
TOKENS = tuple(f"particle_{i}" for i in range(N_OBJECTS))
PARAMETERS = tuple(f"k_{i}{j}" for i, j in PAIRS)

# [spring, object]: +1 at one end of each spring and -1 at the other.
_INCIDENCE = np.array([np.eye(N_OBJECTS)[i] - np.eye(N_OBJECTS)[j] for i, j in PAIRS])


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Take one semi-implicit Euler step of ``[trajectory, object, (x, y, vx, vy)]``."""
    position, velocity = state[..., :2], state[..., 2:]
    tension = parameters[..., None] * (_INCIDENCE @ position)
    velocity = velocity - DT * (_INCIDENCE.T @ tension)
    return np.concatenate([position + DT * velocity, velocity], axis=-1)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    shape = (n_trajectories, len(PAIRS))
    parameters = np.abs(rng.standard_normal(shape)) * (rng.random(shape) < ACTIVE_PROBABILITY)
    states = unroll(step, rng.standard_normal((n_trajectories, N_OBJECTS, 4)), parameters, n_steps, kicks)
    return record(states, parameters, _graphs(parameters)[:, None], TOKENS, PARAMETERS)


def _graphs(parameters: Floats) -> Bools:
    graphs = np.zeros((len(parameters), N_OBJECTS, N_OBJECTS + len(PAIRS)), dtype=bool)
    graphs[..., :N_OBJECTS] = np.eye(N_OBJECTS, dtype=bool)
    for spring, (i, j) in enumerate(PAIRS):
        graphs[:, i, j] = graphs[:, j, i] = parameters[:, spring] > 0
        # The force is linear in k, so it has a slope in k even where k = 0.
        graphs[:, [i, j], N_OBJECTS + spring] = True
    return graphs

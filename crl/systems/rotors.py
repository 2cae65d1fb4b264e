"""Three rotors, each pair of which is coupled by a torque that goes as the sine of their difference."""

from itertools import combinations

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 32
LAG = 1
DT = 0.1
COUPLING = (0.5, 2.0)
FRICTION = 0.1
PAIRS = tuple(combinations(range(3), 2))
PARAMETERS = tuple(f"k_{i}{j}" for i, j in PAIRS)
PARENTS = {
    "rotor_0": ("rotor_1", "rotor_2", "k_01", "k_02"),
    "rotor_1": ("rotor_0", "rotor_2", "k_01", "k_12"),
    "rotor_2": ("rotor_0", "rotor_1", "k_02", "k_12"),
}

# [pair, rotor]: +1 for one of the pair and -1 for the other.
_INCIDENCE = np.array([np.eye(3)[i] - np.eye(3)[j] for i, j in PAIRS])


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Take one semi-implicit Euler step of ``[trajectory, rotor, (angle, speed)]``."""
    angle, speed = state[..., 0], state[..., 1]
    speed = speed - DT * ((parameters * np.sin(angle @ _INCIDENCE.T)) @ _INCIDENCE + FRICTION * speed)
    return np.stack([angle + DT * speed, speed], axis=-1)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    shape = (n_trajectories, len(PARENTS))
    parameters = rng.uniform(*COUPLING, (n_trajectories, len(PAIRS)))
    start = np.stack([rng.uniform(-np.pi, np.pi, shape), rng.standard_normal(shape)], axis=-1)
    states = unroll(step, start, parameters, n_steps, kicks)
    return record(states, parameters, graph_of(PARENTS, PARAMETERS), tuple(PARENTS), PARAMETERS)

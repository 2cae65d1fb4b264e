"""A lightly damped unit mass on a spring, kept moving by unrecorded kicks and seen as noisy positions."""

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record

N_STEPS = 500
LAG = 2
DT = 0.2
STIFFNESS = (0.5, 2.0)
DAMPING = 0.1
KICK_STD = (2 * DAMPING * DT) ** 0.5  # balances the damping at a mean square velocity of 1
NOISE_FRACTION = 0.02
PARAMETERS = ("k",)
PARENTS = {"x": ("k",)}

_DECAY = np.exp(-DAMPING * DT / 2)


def step(state: Floats, parameters: Floats, inputs: Floats | None = None) -> Floats:
    """Return the next position ``[trajectory, 1]`` from the last two, ``[trajectory, lag, 1]``.

    This solves x'' + c·x' + k·x = 0 exactly. `inputs` is a jump in velocity at the later frame.
    """
    frequency = _frequency(parameters)
    position = 2 * _DECAY * np.cos(frequency * DT) * state[:, 1] - _DECAY**2 * state[:, 0]
    if inputs is None:
        return position
    return position + inputs * _DECAY * np.sin(frequency * DT) / frequency


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    stiffness = rng.uniform(*STIFFNESS, (n_trajectories, 1))
    # The first two frames come from the steady state, so a run has no transient.
    signal_std = 1 / np.sqrt(stiffness)  # by equipartition, k·<x²> = <v²> = 1
    correlation = 2 * _DECAY * np.cos(_frequency(stiffness) * DT) / (1 + _DECAY**2)
    first, innovation = signal_std * rng.standard_normal((2, n_trajectories, 1))

    positions = np.empty((n_trajectories, n_steps, 1))
    positions[:, 0] = first
    positions[:, 1] = correlation * first + np.sqrt(1 - correlation**2) * innovation
    for t in range(LAG, n_steps):
        kick = rng.normal(0, KICK_STD, (n_trajectories, 1))
        positions[:, t] = step(positions[:, t - LAG : t], stiffness, kick)
        if kicks is not None:
            positions[:, t] += kicks[:, t]
    positions += rng.normal(0, NOISE_FRACTION * signal_std[:, None], positions.shape)
    return record(positions, stiffness, graph_of(PARENTS, PARAMETERS), tuple(PARENTS), PARAMETERS, lag=LAG)


def _frequency(stiffness: Floats) -> Floats:
    return np.sqrt(stiffness - DAMPING**2 / 4)

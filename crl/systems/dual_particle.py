"""A damped particle on a spring, beside a twin that shows its path had there been no spring."""

import numpy as np

from crl.systems import particle
from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 24
LAG = 1
PARENTS = particle.TETHERED_PARENTS | {
    f"free_{token}": tuple(name if name in particle.PARAMETERS else f"free_{name}" for name in parents)
    for token, parents in particle.FREE_PARENTS.items()
}


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Advance ``[trajectory, 8]``: x, y, vx, vy of the tethered particle, then of the free one."""
    stiffness, damping = parameters[:, :1], parameters[:, 1:]
    tethered = particle.advance(state[:, :4], stiffness, damping)
    free = particle.advance(state[:, 4:], 0.0, damping)
    return np.concatenate([tethered, free], axis=1)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    parameters = particle.draw_parameters(rng, n_trajectories)
    start = np.tile(rng.standard_normal((n_trajectories, 4)), 2)
    states = unroll(step, start, parameters, n_steps, kicks)
    graph = graph_of(PARENTS, particle.PARAMETERS)
    return record(states, parameters, graph, tuple(PARENTS), particle.PARAMETERS)

"""A damped particle whose spring is slack within a ball about the origin."""

import numpy as np

from crl.systems import particle
from crl.systems.simulation import Bools, Floats, Simulation, graph_of, record, unroll

N_STEPS = 24
LAG = 1
SLACK_RADIUS = 1.0


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Advance ``[trajectory, (x, y, vx, vy)]``."""
    stiffness = parameters[:, :1] * _is_taut(state)[:, None]
    return particle.advance(state, stiffness, parameters[:, 1:])


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    parameters = particle.draw_parameters(rng, n_trajectories)
    states = unroll(step, rng.standard_normal((n_trajectories, 4)), parameters, n_steps, kicks)
    graphs = np.where(
        _is_taut(states[:, :-1])[..., None, None],
        graph_of(particle.TETHERED_PARENTS, particle.PARAMETERS),
        graph_of(particle.FREE_PARENTS, particle.PARAMETERS),
    )
    return record(states, parameters, graphs, tuple(particle.TETHERED_PARENTS), particle.PARAMETERS)


def _is_taut(state: Floats) -> Bools:
    return np.hypot(state[..., 0], state[..., 1]) > SLACK_RADIUS

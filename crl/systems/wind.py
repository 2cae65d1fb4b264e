"""A steady wind of unknown speed and direction carries two balloons, and turns an anemometer and a vane.

The balloons' steps are linear in the wind's two components, which mix its speed and direction nonlinearly.
"""

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 16
LAG = 1
DT = 0.1
SPEED = (1.0, 3.0)
DIRECTION = (-2.0, 2.0)  # radians
BALLOON_DRAG = (0.5, 1.0)
ANEMOMETER_DRAG = 0.5
VANE_STIFFNESS, VANE_FRICTION = 2.0, 0.2
PARAMETERS = ("speed", "direction")
PARENTS = {
    "large_balloon": PARAMETERS,
    "small_balloon": PARAMETERS,
    "anemometer": ("speed",),
    "vane": ("direction",),
}


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Advance ``[trajectory, object, 2]``: (vx, vy) of each balloon, and (angle, rate) of the other two."""
    speed, direction = parameters.T
    wind = speed[:, None] * np.stack([np.cos(direction), np.sin(direction)], axis=1)
    balloons = state[:, :2] + DT * np.array(BALLOON_DRAG)[:, None] * (wind[:, None] - state[:, :2])
    angle, rate = state[:, 2:, 0], state[:, 2:, 1]
    torques = [
        ANEMOMETER_DRAG * (speed - rate[:, 0]),
        VANE_STIFFNESS * np.sin(direction - angle[:, 1]) - VANE_FRICTION * rate[:, 1],
    ]
    rate = rate + DT * np.stack(torques, axis=1)
    return np.concatenate([balloons, np.stack([angle + DT * rate, rate], axis=-1)], axis=1)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    low, high = np.transpose([SPEED, DIRECTION])
    parameters = rng.uniform(low, high, (n_trajectories, len(PARAMETERS)))
    states = unroll(step, rng.standard_normal((n_trajectories, len(PARENTS), 2)), parameters, n_steps, kicks)
    return record(states, parameters, graph_of(PARENTS, PARAMETERS), tuple(PARENTS), PARAMETERS)

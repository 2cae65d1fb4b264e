"""The physics that both particle systems share: a unit mass in the plane, on a spring to the origin."""

import numpy as np

from crl.systems.simulation import Floats

DT = 0.2
STIFFNESS = (0.5, 2.0)
DAMPING = (0.05, 0.6)
PARAMETERS = ("k", "c_x", "c_y")

TETHERED_PARENTS = {
    "x": ("vx", "k", "c_x"),
    "y": ("vy", "k", "c_y"),
    "vx": ("x", "k", "c_x"),
    "vy": ("y", "k", "c_y"),
}
FREE_PARENTS = {"x": ("vx", "c_x"), "y": ("vy", "c_y"), "vx": ("c_x",), "vy": ("c_y",)}


def draw_parameters(rng: np.random.Generator, n_trajectories: int) -> Floats:
    low, high = np.transpose([STIFFNESS, DAMPING, DAMPING])
    return rng.uniform(low, high, (n_trajectories, len(PARAMETERS)))


def advance(state: Floats, stiffness: Floats | float, damping: Floats) -> Floats:
    """Take one semi-implicit Euler step of ``[trajectory, (x, y, vx, vy)]``."""
    position, velocity = state[:, :2], state[:, 2:]
    velocity = velocity - DT * (stiffness * position + damping * velocity)
    return np.concatenate([position + DT * velocity, velocity], axis=1)

"""Five balls in the unit square that collide elastically. A ball's radius is proportional to its mass."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from crl.systems.simulation import Bools, Floats, Simulation, record

N_STEPS = 64
LAG = 1
DT = 0.04
N_BALLS = 5
MASS_MEAN = 1.0
MASS_STD = 0.2
MASS_TRUNCATION = 3.0  # standard deviations
RADIUS_PER_MASS = 0.06
TOKENS = tuple(f"ball_{i}" for i in range(N_BALLS))
PARAMETERS = tuple(f"m_{i}" for i in range(N_BALLS))

_FIRST, _SECOND = np.triu_indices(N_BALLS, k=1)
_N_PAIRS = len(_FIRST)
# Only balls that are wedged between the walls come near this.
_MAX_EVENTS_PER_STEP = 1000

_Indices = NDArray[np.intp]


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Advance ``[trajectory, ball, (x, y, vx, vy)]``, with each collision at its exact time."""
    return _step_with_graph(state, parameters)[0]


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    quantile = rng.uniform(ndtr(-MASS_TRUNCATION), ndtr(MASS_TRUNCATION), (n_trajectories, N_BALLS))
    mass = MASS_MEAN + MASS_STD * ndtri(quantile)
    position = _draw_positions(rng, RADIUS_PER_MASS * mass)

    states = np.empty((n_trajectories, n_steps, N_BALLS, 4))
    graphs = np.empty((n_trajectories, n_steps - 1, N_BALLS, 2 * N_BALLS), dtype=bool)
    states[:, 0] = np.concatenate([position, rng.standard_normal(position.shape)], axis=-1)
    for t in range(n_steps - 1):
        states[:, t + 1], graphs[:, t] = _step_with_graph(states[:, t], mass)
        if kicks is not None:  # A kick to a position could put a ball inside another.
            states[:, t + 1, :, 2:] += kicks[:, t + 1, :, 2:]
    return record(states, mass, graphs, TOKENS, PARAMETERS)


def _draw_positions(rng: np.random.Generator, radius: Floats) -> Floats:
    """Draw uniformly among the arrangements without overlap, by redrawing whole boxes."""
    position = np.empty((*radius.shape, 2))
    boxes = np.arange(len(radius))
    while len(boxes):
        margin = radius[boxes, :, None]
        position[boxes] = drawn = rng.uniform(margin, 1 - margin, (len(boxes), N_BALLS, 2))
        distance = np.linalg.norm(drawn[:, _FIRST] - drawn[:, _SECOND], axis=-1)
        boxes = boxes[(distance <= margin[:, _FIRST, 0] + margin[:, _SECOND, 0]).any(axis=1)]
    return position


def _step_with_graph(state: Floats, mass: Floats) -> tuple[Floats, Bools]:
    """Move every box from one collision to its next until its time runs out.

    A ball's row of the graph holds all that it has depended on so far in the step, so an influence
    passes along a chain of collisions in the order in which they happen.
    """
    position, velocity = state[..., :2].copy(), state[..., 2:].copy()
    graph = np.tile(np.eye(N_BALLS, 2 * N_BALLS, dtype=bool), (len(state), 1, 1))
    boxes = np.arange(len(state))
    time_left = np.full(len(state), DT)

    for _ in range(_MAX_EVENTS_PER_STEP):
        balls = position[boxes], velocity[boxes], RADIUS_PER_MASS * mass[boxes]
        times = np.concatenate([_pair_times(*balls), _wall_times(*balls)], axis=1)
        event, wait = times.argmin(axis=1), times.min(axis=1)
        position[boxes] += velocity[boxes] * np.minimum(wait, time_left)[:, None, None]

        collides = wait < time_left
        if not collides.any():
            return np.concatenate([position, velocity], axis=-1), graph
        boxes, event, time_left = boxes[collides], event[collides], (time_left - wait)[collides]
        is_pair = event < _N_PAIRS
        _collide_pairs(position, velocity, graph, mass, boxes[is_pair], event[is_pair])
        _collide_walls(velocity, graph, boxes[~is_pair], event[~is_pair] - _N_PAIRS)
    raise ValueError("The balls are wedged between the walls. Use smaller masses.")


def _pair_times(position: Floats, velocity: Floats, radius: Floats) -> Floats:
    """Return ``[box, pair]``: the first t with |offset + t·drift| = the sum of the radii, or infinity."""
    offset = position[:, _FIRST] - position[:, _SECOND]
    drift = velocity[:, _FIRST] - velocity[:, _SECOND]
    closing = -_dot(offset, drift)
    clearance = _dot(offset, offset) - (radius[:, _FIRST] + radius[:, _SECOND]) ** 2
    discriminant = closing**2 - _dot(drift, drift) * clearance
    meets = (closing > 0) & (discriminant > 0)
    times = np.full(meets.shape, np.inf)
    # This form of the root does not cancel near contact. Rounding can leave the clearance below zero.
    times[meets] = np.maximum(clearance[meets], 0) / (closing[meets] + np.sqrt(discriminant[meets]))
    return times


def _wall_times(position: Floats, velocity: Floats, radius: Floats) -> Floats:
    """Return ``[box, ball * 2 + axis]``: the time to the wall ahead, or infinity."""
    clearance = np.maximum(np.where(velocity > 0, 1 - position, position) - radius[..., None], 0)
    times = np.divide(clearance, np.abs(velocity), out=np.full(velocity.shape, np.inf), where=velocity != 0)
    return times.reshape(len(times), -1)


def _collide_pairs(
    position: Floats, velocity: Floats, graph: Bools, mass: Floats, boxes: _Indices, pairs: _Indices
) -> None:
    first, second = (boxes, _FIRST[pairs]), (boxes, _SECOND[pairs])
    offset = position[first] - position[second]
    along = _dot(velocity[first] - velocity[second], offset) / _dot(offset, offset)
    impulse = (2 * along / (1 / mass[first] + 1 / mass[second]))[:, None] * offset
    velocity[first] -= impulse / mass[first][:, None]
    velocity[second] += impulse / mass[second][:, None]

    for ball in (_FIRST[pairs], _SECOND[pairs]):
        graph[boxes, ball, N_BALLS + ball] = True
    graph[first] = graph[second] = graph[first] | graph[second]


def _collide_walls(velocity: Floats, graph: Bools, boxes: _Indices, walls: _Indices) -> None:
    ball, axis = np.divmod(walls, 2)
    velocity[boxes, ball, axis] *= -1
    # The mass sets the radius, and so the point at which the ball turns.
    graph[boxes, ball, N_BALLS + ball] = True


def _dot(a: Floats, b: Floats) -> Floats:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]

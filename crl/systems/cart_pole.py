"""A pole balanced on a cart, seen only through pictures. Gravity and the cart's mass set the regime."""

import numpy as np

from crl.systems.regimes import Process, Sample
from crl.systems.simulation import Floats

_REGIMES = np.array([[6.0, 1.0], [14.0, 1.0], [10.0, 2.0]])  # Gravity, and the cart's mass.
_POLE_MASS, _HALF_LENGTH, _DT = 0.1, 1.0, 0.1
_JOLTS = np.array([0.02, 0.008])  # Of position and angle, in each step.
_LIMITS = np.array([3.5, 1.0])
_PUSH, _CONTROL_RATE, _SETTLING_STEPS = 3.0, 3.0, 30
_GOAL_SPREAD, _GOAL_MEMORY = 0.9, 0.98  # A wandering goal keeps the position from following the angle.
_HEIGHT, _WIDTH, _PIXELS_A_METRE = 20, 48, 5.0


def accelerations(state: Floats, rates: Floats, force: Floats, gravity: Floats, mass: Floats) -> Floats:
    """Of [trajectory, (position, angle)], without friction (Barto, Sutton and Anderson, 1983)."""
    sine, cosine, total = np.sin(state[:, 1]), np.cos(state[:, 1]), mass + _POLE_MASS
    push = (force + _POLE_MASS * _HALF_LENGTH * rates[:, 1] ** 2 * sine) / total
    angular = (gravity * sine - cosine * push) / (_HALF_LENGTH * (4 / 3 - _POLE_MASS * cosine**2 / total))
    return np.stack([push - _POLE_MASS * _HALF_LENGTH * angular * cosine / total, angular], 1)


def render(states: Floats) -> Floats:
    """From [..., (position, angle)] to grey frames [..., 20, 48] with soft edges."""
    position, angle = (states[..., n, None, None].astype(np.float32) for n in range(2))
    right = (np.arange(_WIDTH, dtype=np.float32) - (_WIDTH - 1) / 2) / _PIXELS_A_METRE - position
    up = (_HEIGHT - 5 - np.arange(_HEIGHT, dtype=np.float32)[:, None]) / _PIXELS_A_METRE
    along = np.clip(right * np.sin(angle) + up * np.cos(angle), 0, 2 * _HALF_LENGTH)
    to_pole = np.hypot(right - along * np.sin(angle), up - along * np.cos(angle)) - 0.15
    to_cart = np.maximum(np.abs(right) - 0.6, np.abs(up) - 0.3)
    cart, pole = (np.clip(0.5 - distance * _PIXELS_A_METRE, 0, 1) for distance in (to_cart, to_pole))
    return np.maximum(cart, 0.6 * pole)


class CartPole(Process):
    """Recordings of 100 frames ``[20, 48]``, in three regimes. The latents are position and angle.

    The input is the force on the cart: a controller's, which keeps the pole up, plus random pushes.
    """

    _N_STEPS = 100

    def __init__(self) -> None:
        self.graphs = np.tile(np.array([[1, 1, 1, 1], [0, 1, 0, 1]], bool), (len(_REGIMES), 1, 1))

    def _run(self, weights: Floats, rng: np.random.Generator) -> Sample:
        count, steps, _ = weights.shape
        state = before = np.zeros((count, 2))
        goal, states, forces = np.zeros_like(state), [], []
        for t in range(-_SETTLING_STEPS, steps + 1):
            gravity, mass = (weights[:, np.clip(t, 0, steps - 1)] @ _REGIMES).T
            rates = (state - before) / _DT
            push, drift = rng.normal(size=(2, count))
            goal[:, 0] = _GOAL_MEMORY * goal[:, 0] + _GOAL_SPREAD * np.sqrt(1 - _GOAL_MEMORY**2) * drift
            force = (mass + _POLE_MASS) * (_control(state - goal, rates, gravity) + _PUSH * push)
            states.append(state)
            forces.append(force)
            move = _DT * (rates + _DT * accelerations(state, rates, force, gravity, mass))
            state, before = (
                np.clip(state + move + _JOLTS * rng.normal(size=move.shape), -_LIMITS, _LIMITS),
                state,
            )
        latents, inputs = np.stack(states[-steps:], 1), np.stack(forces[-steps:], 1)[..., None]
        return Sample(
            render(latents).astype(np.float32), latents.astype(np.float32), inputs.astype(np.float32)
        )


def _control(state: Floats, rates: Floats, gravity: Floats) -> Floats:
    """The cart's acceleration that puts all four poles of the linearised system at -rate."""
    lever, rate = 3 / (4 * _HALF_LENGTH), _CONTROL_RATE
    position, speed = rate**4 / (lever * gravity), 4 * rate**3 / (lever * gravity)
    angle, spin = (6 * rate**2 + position) / lever + gravity, (4 * rate + speed) / lever
    return position * state[:, 0] + speed * rates[:, 0] + angle * state[:, 1] + spin * rates[:, 1]

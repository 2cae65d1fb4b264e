"""Oscillators in a row, which a shaker drives against each other. Edges come and go with their contacts."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import ortho_group

from crl.systems.latent import leak
from crl.systems.regimes import Process, Sample
from crl.systems.simulation import Bools, Floats
from crl.validation import as_floats, check_choice, check_integer, check_positive

_SPRINGS, _DAMPING = np.array([0.15, 0.3, 0.5, 0.75]), 0.05  # The step is the unit of time.
_GAP, _STIFFNESS, _DASHPOT = 0.3, 0.5, 0.2
_SHAKE, _SETTLING_STEPS = 0.2, 50
_BODIES = len(_SPRINGS)
_PAIRS = np.eye(_BODIES, _BODIES - 1) - np.eye(_BODIES, _BODIES - 1, -1)  # [body, pair]: left minus right.
_BUMPERS = 1 - np.eye(_BODIES - 1)  # [regime, pair]


class ContactProcess(Process):
    """Four masses on springs, with a bumper between neighbours. Each of three regimes lacks one bumper.

    Recordings have 100 frames. The latents are the displacements, and the input is the shaking of the base.
    docs/systems.md has the equations.

    Parameters
    ----------
    mixing : {"none", "leaky"}
        Whether the displacements are observed as they are, or through the map of `WindowProcess`.
    seed : int
        Draws the order of the springs, and the rotations.
    noise : float
        The standard deviation of the jolt that each mass gets in a step.
    """

    _N_STEPS = 100

    def __init__(self, mixing: str = "none", seed: int = 0, *, noise: float = 0.03) -> None:
        check_choice("mixing", mixing, ("none", "leaky"))
        rng = np.random.default_rng(check_integer("seed", seed, minimum=0))
        self._springs, self._noise = rng.permutation(_SPRINGS), check_positive("noise", noise)
        self._rotations = ortho_group.rvs(_BODIES, size=2, random_state=rng) if mixing == "leaky" else []
        self.graphs = _graphs(_BUMPERS)

    def local_graphs(self, latents: ArrayLike) -> Bools:
        """Each regime's edges at each step of `latents`, laid out as by `MechanismMoE.local_graphs`."""
        positions = as_floats(latents, "latents")
        if positions.ndim != 3 or positions.shape[2] != _BODIES:
            raise ValueError(f"latents must have shape [sequence, time, 4], got {list(positions.shape)}.")
        return _graphs((positions[:, 1:-1, None] @ _PAIRS > _GAP) * _BUMPERS)

    def _step(self, older: Floats, newer: Floats, weights: Floats) -> Floats:
        """Without the shaker and the jolts. A bumper is a spring beside a dashpot (Kelvin-Voigt)."""
        velocity, overlap = newer - older, newer @ _PAIRS - _GAP
        push = (overlap > 0) * (weights @ _BUMPERS) * (_STIFFNESS * overlap + _DASHPOT * velocity @ _PAIRS)
        return newer + (1 - _DAMPING) * velocity - self._springs * newer - push @ _PAIRS.T

    def _run(self, weights: Floats, rng: np.random.Generator) -> Sample:
        count, steps, _ = weights.shape
        frames = [np.zeros((count, _BODIES))] * 2
        shakes = _SHAKE * rng.normal(size=(count, _SETTLING_STEPS + steps + 1, 1))
        for t in range(-_SETTLING_STEPS, steps):
            drive = shakes[:, _SETTLING_STEPS + t] + self._noise * rng.normal(size=frames[0].shape)
            frames.append(self._step(frames[-2], frames[-1], weights[:, max(t, 0)]) + drive)
        x = latents = np.stack(frames[-steps:], 1)
        for rotation in self._rotations:
            x = leak(x) @ rotation
        return Sample(x.astype(np.float32), latents.astype(np.float32), shakes[:, -steps:].astype(np.float32))


def _graphs(touching: Floats) -> Bools:
    """From [..., pair] to [..., latent, (delay - 1) * 4 + source]."""
    coupled = np.einsum("ip,...p,jp->...ij", _PAIRS, touching, _PAIRS) != 0
    return np.tile(coupled | np.eye(_BODIES, dtype=bool), 2)

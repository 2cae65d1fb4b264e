"""What the systems that drift between regimes share: their record, and the paths that they follow."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crl.systems.simulation import Bools, Floats
from crl.validation import as_floats, check_integer

PATHS = ("linear", "bumps", "oscillating")
"""The names that `mixing_path` takes."""


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """Sequences of a `Process`, with the truth behind them.

    Attributes
    ----------
    observations : float32 array, ``[sequence, time, ...]``
    latents : float32 array, ``[sequence, time, latent]``
    inputs : float32 array, ``[sequence, time, input]``, or None
        Known drives. Frame ``t`` drives the step from ``t`` to ``t + 1``.
    regimes : int array, ``[sequence]``, or None along a path
    """

    observations: NDArray[np.float32]
    latents: NDArray[np.float32]
    inputs: NDArray[np.float32] | None = None
    regimes: NDArray[np.intp] | None = None


class Process(ABC):
    """A system whose mechanism is a weighted mean of those of its regimes.

    Attributes
    ----------
    graphs : bool array, ``[regime, latent, (delay - 1) * n_latents + source]``
    """

    graphs: Bools
    _N_STEPS: int

    def pure(self, n_sequences: int, *, impurity: float = 0.0, seed: int = 0) -> Sample:
        """`n_sequences` of each regime. A share `impurity` of its weight goes evenly to the other regimes."""
        check_integer("n_sequences", n_sequences, minimum=1)
        if not 0 <= impurity <= 1:
            raise ValueError(f"impurity must lie between 0 and 1, got {impurity}.")
        count = len(self.graphs)
        regimes = np.repeat(np.arange(count), n_sequences)
        weights = np.where(np.eye(count), 1 - impurity, impurity / (count - 1))[regimes]
        sample = self._run(np.repeat(weights[:, None], self._N_STEPS, 1), _generator(seed, 1))
        return Sample(sample.observations, sample.latents, sample.inputs, regimes)

    def along(self, path: ArrayLike, n_recordings: int = 1, *, seed: int = 0) -> Sample:
        """Recordings that all follow `path`, the regimes' weights ``[time, regime]``."""
        weights = as_floats(path, "path")
        if weights.shape[1:] != (len(self.graphs),) or weights.size == 0:
            raise ValueError(f"path must have shape [time, {len(self.graphs)}], got {list(weights.shape)}.")
        if weights.min() < 0 or not np.allclose(weights.sum(1), 1):
            raise ValueError("Each row of path must hold weights that are not negative and sum to 1.")
        check_integer("n_recordings", n_recordings, minimum=1)
        return self._follow(np.tile(weights, (n_recordings, 1, 1)), _generator(seed, 2))

    def _follow(self, weights: Floats, rng: np.random.Generator) -> Sample:
        return self._run(weights, rng)

    @abstractmethod
    def _run(self, weights: Floats, rng: np.random.Generator) -> Sample:
        """Row ``[n, t]`` of `weights` sets the step that gives frame t of sequence n."""


def mixing_path(
    family: str, n_steps: int = 50, active: Sequence[int] = (0, 2, 4), n_regimes: int = 5
) -> Floats:
    """Weights ``[n_steps, n_regimes]`` that pass through the `active` regimes.

    "linear" goes from one to the next along the simplex's edges, "bumps" overlaps a Gaussian for each, and
    "oscillating" circles through all of them one and a half times.

    Examples
    --------
    >>> mixing_path("linear", 3, active=[0, 2], n_regimes=3).tolist()
    [[1.0, 0.0, 0.0], [0.5, 0.0, 0.5], [0.0, 0.0, 1.0]]
    """
    if family not in PATHS:
        raise ValueError(f"Unknown path {family!r}. Choose one of: {', '.join(PATHS)}.")
    check_integer("n_steps", n_steps, minimum=2)
    if not 2 <= len(active) == len(set(active) & set(range(n_regimes))):
        raise ValueError(f"active must name two or more different regimes below {n_regimes}, got {active}.")
    time, order = np.linspace(0, 1, n_steps)[:, None], np.arange(len(active))
    distance = time * order[-1] - order
    shapes = {
        "linear": np.maximum(1 - np.abs(distance), 0),
        "bumps": np.exp(-2 * distance**2),
        "oscillating": 1 + np.cos(2 * np.pi * (1.5 * time - order / len(active))),
    }
    path = np.zeros((n_steps, n_regimes))
    path[:, list(active)] = shapes[family] / shapes[family].sum(1, keepdims=True)
    return path


def _generator(seed: int, stream: int) -> np.random.Generator:
    """Separate streams, so that one seed may serve a process, its training data and its test data."""
    return np.random.default_rng([check_integer("seed", seed, minimum=0), stream])

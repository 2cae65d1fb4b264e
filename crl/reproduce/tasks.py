"""The simulated tasks that MechanismMoE and its baselines share: the same data, and the same test paths."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crl.systems import (
    PATHS,
    CartPole,
    ContactProcess,
    Process,
    Sample,
    SparseProcess,
    WindowProcess,
    mixing_path,
)
from crl.validation import Floats

_TEST_SEED, _TEST_FRAMES = 1000, 3000
_MORE_NOISE = 3  # Times the usual process noise.

NOISES = ("measurement 1%", "measurement 5%", "process")
_MEASUREMENT = {"measurement 1%": 0.01, "measurement 5%": 0.05}


class Task(NamedTuple):
    process: Process
    seed: int
    size: int  # Sequences of each regime.
    steps: int = 300  # Of a test path.
    repeats: int = 10  # Of each test path, with one recording.
    active: list[int] | None = None  # The regimes that a method is told take part.
    impurity: float = 0.0
    measurement: float = 0.0  # The noise, as a share of each column's standard deviation.

    @property
    def n_latents(self) -> int:
        return self.process.graphs.shape[1]

    def train(self) -> Sample:
        return self._measured(self.process.pure(self.size, impurity=self.impurity, seed=self.seed), self.seed)

    def test(self) -> Sample:
        seed, frames = _TEST_SEED + self.seed, self.process.pure(1).latents.shape[1]
        return self._measured(self.process.pure(_TEST_FRAMES // frames, seed=seed), seed)

    def recordings(
        self, count: int = 1, families: tuple[str, ...] = PATHS
    ) -> Iterator[tuple[Sample, Floats]]:
        """Recordings of each test path, and its weights for the active regimes."""
        regimes = len(self.process.graphs)
        visited = self.active or ([0, 2, 4] if regimes == 5 else list(range(regimes)))
        for n, family in enumerate(families * (self.repeats if count == 1 else 1)):
            path, seed = mixing_path(family, self.steps, visited, regimes), _TEST_SEED + n
            yield (
                self._measured(self.process.along(path, count, seed=seed), seed),
                path[:, self.active or slice(None)],
            )

    def _measured(self, sample: Sample, seed: int) -> Sample:
        if not self.measurement:
            return sample
        x = sample.observations
        noise = np.random.default_rng([seed, x.size]).normal(size=x.shape).astype(x.dtype)
        return replace(sample, observations=x + self.measurement * x.reshape(-1, x.shape[-1]).std(0) * noise)


def windows(
    seed: int, size: int = 40_000, mixing: str = "leaky", impurity: float = 0.0, noise: str = "none"
) -> Task:
    process = WindowProcess(mixing=mixing, seed=seed, noise=_process_noise(0.1, noise))
    return Task(
        process, seed, size, 50, active=[0, 2, 4], impurity=impurity, measurement=_MEASUREMENT.get(noise, 0)
    )


def sparse(seed: int, noise: str = "none") -> Task:
    process = SparseProcess(seed=seed, noise=_process_noise(0.1, noise))
    return Task(process, seed, 100, measurement=_MEASUREMENT.get(noise, 0))


def drifts_and_jumps() -> tuple[Floats, list[int]]:
    """A path of five regimes, and its jumps. They lead from and to both pure regimes and mixtures."""
    pure = np.eye(5)
    pieces = [
        mixing_path("linear", 150, [0, 2]),
        np.tile(pure[4], (80, 1)),
        mixing_path("linear", 200, [1, 3])[40:160],
        mixing_path("linear", 200, [0, 4])[60:],
        np.tile(pure[1], (30, 1)),
        np.tile(pure[2], (60, 1)),
        np.tile(0.6 * pure[2] + 0.4 * pure[0], (100, 1)),
    ]
    return np.concatenate(pieces), np.cumsum([len(piece) for piece in pieces[:-1]]).tolist()


def contacts(seed: int, mixing: str = "none", noise: str = "none") -> Task:
    process = ContactProcess(mixing, seed, noise=_process_noise(0.03, noise))
    return Task(process, seed, 50, repeats=3, measurement=_MEASUREMENT.get(noise, 0))


def cart_pole(seed: int) -> Task:
    return Task(CartPole(), seed, 50, repeats=3)


def _process_noise(usual: float, noise: str) -> float:
    return usual * _MORE_NOISE if noise == "process" else usual

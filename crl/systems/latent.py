"""Latent processes of lag 2, seen through a nonlinear mixing: the TRACE benchmark, and a sparse variant."""

from collections.abc import Callable

import numpy as np
from scipy.stats import ortho_group

from crl.systems.regimes import Process, Sample
from crl.systems.simulation import Floats
from crl.validation import check_integer, check_positive

_CHANGE, _SLOPE = 0.5, 0.2
_SETTLING_STEPS = 50


def leak(x: Floats) -> Floats:
    return np.maximum(x, _SLOPE * x)


_BENDS: dict[str, Callable[[Floats], Floats]] = {"leaky": leak, "smooth": np.tanh}


class _LatentProcess(Process):
    """Weights are [source, latent]. A regime adds 0.5 to one entry of the first delay's, its own."""

    def __init__(
        self,
        n_latents: int = 8,
        n_regimes: int = 5,
        mixing: str = "leaky",
        seed: int = 0,
        *,
        noise: float = 0.1,
    ) -> None:
        d = check_integer("n_latents", n_latents, minimum=4)
        if check_integer("n_regimes", n_regimes, minimum=2) > (most := d * (d - 2)):
            raise ValueError(f"{d} latents have room for {most} regimes, but n_regimes is {n_regimes}.")
        if mixing not in _BENDS:
            raise ValueError(f"mixing must be one of {list(_BENDS)}, got {mixing!r}.")
        rng = np.random.default_rng(check_integer("seed", seed, minimum=0))
        self._noise = check_positive("noise", noise)
        self._bend, self._rotations = _BENDS[mixing], ortho_group.rvs(d, size=2, random_state=rng)
        self._first, self._second = self._draw_weights(rng, d)
        self._changes = np.zeros((n_regimes, d, d))
        for regime, latent in enumerate(np.resize(rng.permutation(d), n_regimes)):
            # A new edge, where there is room for one.
            taken = (self._first[:, latent] != 0) + 2 * self._changes[:, :, latent].any(0)
            self._changes[regime, rng.choice(np.flatnonzero(taken == taken.min())), latent] = _CHANGE
        delays = np.broadcast_arrays(self._first + self._changes, self._second)
        self.graphs = np.concatenate(delays, 1).transpose(0, 2, 1) != 0

    def _draw_weights(self, rng: np.random.Generator, d: int) -> tuple[Floats, Floats]:
        raise NotImplementedError

    def _drives(self, older: Floats, newer: Floats, weights: Floats) -> tuple[Floats, Floats]:
        change = np.einsum("nk,kni->ni", weights, newer @ self._changes)
        return newer @ self._first + change, older @ self._second

    def _observe(self, latents: Floats) -> Sample:
        x = latents
        for rotation in self._rotations:
            x = self._bend(x) @ rotation
        return Sample(x.astype(np.float32), latents.astype(np.float32))


class WindowProcess(_LatentProcess):
    """The benchmark of the TRACE poster. Each sequence is a window of three frames, with a fresh history.

    `along` gives ``[recording, time, 3, observation]``. docs/systems.md has the equations.

    Parameters
    ----------
    n_latents : int
        How many hidden variables describe a frame.
    n_regimes : int
        How many regimes it has.
    mixing : {"leaky", "smooth"}
        What bends the latents before each of two rotations: the poster's leaky ReLU, or tanh.
    seed : int
        Draws the weights and the rotations.
    noise : float
        The standard deviation of each step's noise.
    """

    _N_STEPS = 3

    def _draw_weights(self, rng: np.random.Generator, d: int) -> tuple[Floats, Floats]:
        draws = rng.uniform(-1, 1, (200, d, d))
        draws /= np.linalg.norm(draws, axis=1, keepdims=True)
        conditions = np.linalg.cond(draws)
        first, second = draws[conditions < np.quantile(conditions, 0.25)][:2]
        return first, second

    def _run(self, weights: Floats, rng: np.random.Generator) -> Sample:
        older, newer, noise = rng.normal(size=(3, len(weights), len(self._first)))
        return self._windows(older, newer, noise, weights[:, -1])

    def _windows(self, older: Floats, newer: Floats, noise: Floats, weights: Floats) -> Sample:
        first, second = self._drives(older, newer, weights)
        last = leak(leak(first) + leak(second) + self._noise * noise)
        return self._observe(np.stack([older, newer, last], 1))

    def _follow(self, weights: Floats, rng: np.random.Generator) -> Sample:
        older, newer, noise = rng.normal(size=(3, *weights.shape[:2], len(self._first)))
        parts = self._history(older), self._history(newer), noise, weights
        windows = self._windows(*(part.reshape(-1, part.shape[2]) for part in parts))
        shape = *weights.shape[:2], 3, -1
        return Sample(windows.observations.reshape(shape), windows.latents.reshape(shape))

    def _history(self, draws: Floats) -> Floats:
        """`draws` is [recording, time, latent]."""
        return draws


class BalancedWindowProcess(WindowProcess):
    """`WindowProcess` as the TRACE authors test it: `along` standardises each step's histories.

    They then have a mean of exactly 0 and a variance of exactly 1 across the recordings, which takes most of
    the noise out of the recordings' mean. A single recording is left as it is.
    """

    def _history(self, draws: Floats) -> Floats:
        return draws if len(draws) == 1 else (draws - draws.mean(0)) / draws.std(0)


class SparseProcess(_LatentProcess):
    """Coupled oscillators with sparse graphs, in continuous recordings of 100 frames.

    It has the arguments, the noise, the changes and the mixing of `WindowProcess`.
    """

    _N_STEPS = 100

    def _draw_weights(self, rng: np.random.Generator, d: int) -> tuple[Floats, Floats]:
        first = np.diag(rng.permutation(np.linspace(-1.2, 1.2, d + d % 2)[:d]))  # Each has its own pitch.
        sources = (np.arange(d) + rng.integers(1, d, d)) % d
        first[sources, np.arange(d)] = rng.choice([-1, 1], d) * rng.uniform(0.25, 0.5, d)
        return first, -1.5 * np.eye(d)  # Beyond -1, rest is unstable and the oscillation lasts.

    def _run(self, weights: Floats, rng: np.random.Generator) -> Sample:
        frames = list(rng.normal(size=(2, len(weights), len(self._first))))
        for t in range(-_SETTLING_STEPS, weights.shape[1]):
            first, second = self._drives(frames[-2], frames[-1], weights[:, max(t, 0)])
            frames.append(np.tanh(first) + np.tanh(second) + self._noise * rng.normal(size=first.shape))
        return self._observe(np.stack(frames[-weights.shape[1] :], 1))

"""What the network says about the regimes' weights at each step, and the poster's estimator of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d

from crl.mechanisms.experts import DEGREES_OF_FREEDOM
from crl.mechanisms.smoother import Likelihood, Smoother, project_to_simplex
from crl.storage.encoding import Tree
from crl.training import student_t
from crl.validation import Floats

NEIGHBOURS = 5  # Steps over which the size of the noise is judged.
_CHUNK, _SURVEYED_STEPS, _TINY = 2048, 16_384, 1e-300
_LARGEST = 1e15  # Of the noise, whose square must fit float32.


class Forecasts(NamedTuple):
    """What the experts make of some recordings that share a path."""

    latents: Floats  # [recording, time, latent]
    previous: Floats  # [recording, time, latent]: one frame before.
    reconstruction_error: Floats  # [recording, time]: the mean square of what the latents lose of the frame.
    target: Floats  # [recording, time, latent]: the latents where their noise is additive.
    shift: Floats  # [recording, time, latent, regime]
    log_scale: Floats  # [recording, time, latent, regime]
    complete: Floats  # [recording, time]: 1, or 0 where a value of the window is missing.

    @property
    def log_step_size(self) -> Floats:
        """[recording, time, 1]: the logarithm of a step's mean square."""
        return np.log(np.mean((self.latents - self.previous) ** 2, -1, keepdims=True) + 1e-9)

    def among(self, regimes: Sequence[int]) -> "Forecasts":
        if list(regimes) == list(range(self.shift.shape[-1])):
            return self
        return self._replace(shift=self.shift[..., regimes], log_scale=self.log_scale[..., regimes])

    def during(self, steps: slice) -> "Forecasts":
        return Forecasts(*(part[:, steps] for part in self))

    def pure_weights(self, regime: int) -> Floats:
        """The path ``[time, regime]`` that stays in one regime. The numbers wrap around."""
        _, steps, _, regimes = self.shift.shape
        return np.tile(np.eye(regimes)[regime % regimes], (steps, 1))

    def noise(self, weights: Floats) -> tuple[Floats, Floats]:
        """The noise in units of its scale, and that scale. A mixture averages the shifts and log-scales."""
        weights = weights.astype(self.shift.dtype)
        shift, log_scale = (np.einsum("rtlk,tk->rtl", part, weights) for part in (self.shift, self.log_scale))
        noise = ((self.target - shift) * np.exp(-log_scale)).clip(-_LARGEST, _LARGEST)
        return noise * self.complete[..., None], np.exp(log_scale)

    def log_likelihood(self) -> Floats:
        """Under each pure regime, ``[recording, time, regime]``, up to a constant."""
        chunks = (
            self.during(slice(start, start + _CHUNK)) for start in range(0, self.shift.shape[1], _CHUNK)
        )
        return np.concatenate(
            [part._log_likelihood(part.shift, part.log_scale) for part in chunks], 1, dtype=float
        )

    def log_likelihood_of(self, mixtures: Floats) -> Floats:
        """The same under each of some mixtures [mixture, regime]."""
        return self._log_likelihood(self.shift @ mixtures.T, self.log_scale @ mixtures.T)

    def _log_likelihood(self, shift: Floats, log_scale: Floats) -> Floats:
        noise = ((self.target[..., None] - shift) * np.exp(-log_scale)).clip(-_LARGEST, _LARGEST)
        costs = student_t.negative_log_likelihood(noise**2, DEGREES_OF_FREEDOM) + log_scale
        return -costs.sum(2) * self.complete[..., None]


class Centroids(NamedTuple):
    means: Floats  # [regime, latent]
    covariance: Floats  # Within a regime.

    def among(self, regimes: Sequence[int]) -> "Centroids":
        return self._replace(means=self.means[list(regimes)])

    def to_tree(self) -> Tree:
        return {"means": self.means, "covariance": self.covariance}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Centroids":
        return cls(tree["means"], tree["covariance"])

    def whiten(self, offsets: Floats) -> Floats:
        return offsets @ np.linalg.inv(np.linalg.cholesky(self.covariance)).T

    def clue(self, values: Floats, weights: Floats, counts: Floats | float = 1.0) -> "Clue":
        """Of values [recording, time, feature] that scatter about a mixture of the means.

        Those that lie far from the mixture `weights` count less, and a missing one is taken to lie on it.
        """
        centre = self.means.mean(0)
        residuals = self.whiten(np.nan_to_num(values - weights @ self.means))
        means, known = self.whiten(self.means - centre), np.isfinite(values).sum(-1)
        robust_weight = (DEGREES_OF_FREEDOM + known) / (DEGREES_OF_FREEDOM + np.sum(residuals**2, -1))
        return Clue(means, residuals, robust_weight * counts * known / values.shape[-1])


class Clue(NamedTuple):
    """A regression on the weights whose design is the same at every step."""

    design: Floats  # [regime, feature]
    residuals: Floats  # [recording, time, feature], at the weights so far.
    counts: Floats  # [recording, time]

    @property
    def persistence(self) -> float:
        return autocorrelation_time(self.counts[..., None] * self.residuals)

    def discounted(self, factor: float) -> "Clue":
        return self._replace(counts=self.counts / factor)

    def information(self, weights: Floats) -> Floats:
        """That of `Likelihood`. The precision is each step's count times the Gram matrix of the design."""
        return np.einsum("rt,rtf->tf", self.counts, self.residuals + weights @ self.design) @ self.design.T

    def likelihood(self, weights: Floats) -> Likelihood:
        return Likelihood(
            self.information(weights), self.counts.sum(0)[:, None, None] * (self.design @ self.design.T)
        )


def excess_noise(noise: Floats, complete: Floats) -> Floats:
    """[time]: how many times larger than Student's t the noise [recording, time, latent] is, if at all."""
    power, seen = moving_average(np.column_stack([np.mean(noise**2, (0, 2)), complete.mean(0)]), NEIGHBOURS)[
        0
    ].T
    return (power / seen.clip(1e-6) * (DEGREES_OF_FREEDOM - 2) / DEGREES_OF_FREEDOM).clip(1)


def step_discount(forecasts: Forecasts, weights: Floats) -> Floats:
    """[time]: how many steps count as one.

    Where their noise is large or lasts, the experts are out of their depth.
    """
    noise = forecasts.noise(weights)[0]
    excess = excess_noise(noise, forecasts.complete)
    return excess * autocorrelation_time(_robust_weight(noise) * noise / excess[:, None])


def step_likelihood(forecasts: Forecasts, weights: Floats, discount: Floats) -> Likelihood:
    """One round of reweighted least squares, in the shifts and the log-scales together."""
    steps, regimes = weights.shape
    kind = forecasts.shift.dtype
    result = Likelihood(np.empty((steps, regimes)), np.empty((steps, regimes, regimes), kind))
    for start in range(0, steps, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        part, near = forecasts.during(chunk), weights[chunk].astype(kind)
        noise, scale = part.noise(near)
        robust_weight, counts = _robust_weight(noise), np.sqrt(part.complete / discount[chunk])[..., None]
        # A row for each shift and each log-scale, whose Fisher information is 2. Only differences count.
        design = np.concatenate([p - p[..., :1] for p in (part.shift, part.log_scale)], 2)
        gains = np.concatenate([np.sqrt(robust_weight) / scale, np.full_like(scale, 2**0.5)], 2) * counts
        errors = (
            np.concatenate([np.sqrt(robust_weight) * noise, (robust_weight * noise**2 - 1) / 2**0.5], 2)
            * counts
        )
        design *= gains[..., None].astype(kind)
        design = design.transpose(1, 0, 2, 3).reshape(len(near), -1, regimes)
        errors = errors.transpose(1, 0, 2).reshape(len(near), -1).astype(kind) + np.einsum(
            "tfk,tk->tf", design, near
        )
        result.information[chunk] = np.einsum("tf,tfk->tk", errors, design)
        np.matmul(np.ascontiguousarray(design.transpose(0, 2, 1)), design, out=result.precision[chunk])
    return result


def _robust_weight(noise: Floats) -> Floats:
    return (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + noise**2)


def by_centroids(latents: Floats, centroids: Centroids, window: int | None = None) -> tuple[Floats, Floats]:
    """The poster's least squares on latents [recording, time, latent], and its variance.

    Without a `window`, a penalty on roughness smooths it.
    """
    if window is not None:
        filled = (
            [pd.DataFrame(own).interpolate(limit_direction="both") for own in latents]
            if np.isnan(latents).any()
            else latents
        )
        return by_centroid_window(
            np.array([own for own in filled if not np.isnan(np.asarray(own)).any()]), centroids, window
        )
    weights = np.full((latents.shape[1], len(centroids.means)), 1 / len(centroids.means))
    plain = centroids.clue(latents, weights)._replace(counts=np.isfinite(latents[..., 0]) * 1.0)
    weights = Smoother(plain.likelihood(weights)).path()
    clue = centroids.clue(latents, weights)
    smoother = Smoother(clue.discounted(clue.persistence).likelihood(weights))
    return smoother.path(), smoother.variance()


def by_centroid_window(latents: Floats, centroids: Centroids, window: int) -> tuple[Floats, Floats]:
    """The poster's Proj(B⁺(z - μ₀)) of a moving average, and its variance were the frames independent."""
    inverse = np.linalg.pinv(centroids.means[1:] - centroids.means[0])
    inverse = np.column_stack([-inverse.sum(1), inverse])
    mean, counts = moving_average(latents.mean(0), window)
    weights = np.eye(len(centroids.means))[0] + (mean - centroids.means[0]) @ inverse
    variance = np.diag(inverse.T @ centroids.covariance @ inverse) / (len(latents) * counts)
    return project_to_simplex(weights), variance


def moving_average(values: Floats, window: int) -> tuple[Floats, Floats]:
    """Along the first of two axes, with a window that shrinks at the ends, and the frames in each window."""
    window = min(window, 2 * len(values))
    share = uniform_filter1d(np.ones((len(values), 1)), window, axis=0, mode="constant")
    return uniform_filter1d(values, window, axis=0, mode="constant") / share, share * window


def autocorrelation_time(residuals: Floats) -> float:
    """How many steps are worth one independent step, from the autocorrelation of [recording, time, latent].

    A recording that the model describes leaves white noise. A real one does not, and counting every step in
    full would make the path follow the misfit.
    """
    if residuals.shape[1] > 2 * _SURVEYED_STEPS:  # Excerpts from all along stand in for the whole.
        firsts = np.linspace(0, residuals.shape[1] - _CHUNK, _SURVEYED_STEPS // _CHUNK).astype(np.intp)
        residuals = np.concatenate([residuals[:, first : first + _CHUNK] for first in firsts])
    steps = residuals.shape[1]
    power = np.abs(np.fft.rfft(residuals, 2 * steps, axis=1)) ** 2
    covariance = np.fft.irfft(power.sum((0, 2)))[:steps]
    correlation = covariance[1:] / max(covariance[0], _TINY)
    lasting = np.logical_and.accumulate(correlation > 2 / np.sqrt(residuals.size))
    return 1 + 2 * correlation[lasting].sum()

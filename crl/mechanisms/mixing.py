"""Stage 2: the regimes' weights at every step of a recording."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from crl.mechanisms.experts import DEGREES_OF_FREEDOM
from crl.mechanisms.smoother import Likelihood, Smoother, project_to_simplex
from crl.storage.encoding import Tree
from crl.training import student_t
from crl.validation import Floats

_MOST_ROUNDS, _SETTLED = 20, 2e-3
_NEIGHBOURS, _TINY = 5, 1e-300


class Forecasts(NamedTuple):
    """What the experts make of some recordings that share a path."""

    latents: Floats  # [recording, time, latent]
    previous: Floats  # [recording, time, latent]: one frame before.
    reconstruction_error: Floats  # [recording, time]: the mean square of what the latents lose of the frame.
    target: Floats  # [recording, time, latent]: the latents where their noise is additive.
    shift: Floats  # [recording, time, latent, regime]
    log_scale: Floats  # [recording, time, latent, regime]

    @property
    def log_step_size(self) -> Floats:
        """[recording, time, 1]: the logarithm of a step's mean square."""
        return np.log(np.mean((self.latents - self.previous) ** 2, -1, keepdims=True) + 1e-9)

    def among(self, regimes: Sequence[int]) -> "Forecasts":
        return self._replace(shift=self.shift[..., regimes], log_scale=self.log_scale[..., regimes])

    def pure_weights(self, regime: int) -> Floats:
        """The path ``[time, regime]`` that stays in one regime. The numbers wrap around."""
        _, steps, _, regimes = self.shift.shape
        return np.tile(np.eye(regimes)[regime % regimes], (steps, 1))

    def noise(self, weights: Floats) -> tuple[Floats, Floats]:
        """The noise in units of its scale, and that scale. A mixture averages the shifts and log-scales."""
        shift, log_scale = ((part @ weights[..., None])[..., 0] for part in (self.shift, self.log_scale))
        return (self.target - shift) * np.exp(-log_scale), np.exp(log_scale)

    def log_likelihood(self) -> Floats:
        """Under each pure regime, ``[recording, time, regime]``, up to a constant."""
        noise = (self.target[..., None] - self.shift) * np.exp(-self.log_scale)
        return -(student_t.negative_log_likelihood(noise**2, DEGREES_OF_FREEDOM) + self.log_scale).sum(2)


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

    def likelihood(self, latents: Floats, weights: Floats | None = None) -> Likelihood:
        """Of latents that scatter about a mixture of the means. Given `weights`, those far off count less."""
        means, offsets = (self.whiten(part - self.means.mean(0)) for part in (self.means, latents))
        robust_weight = np.ones_like(offsets[..., :1])
        if weights is not None:
            residuals = offsets - weights @ means
            squares = np.sum(residuals**2, -1, keepdims=True)
            robust_weight *= (DEGREES_OF_FREEDOM + means.shape[1]) / (DEGREES_OF_FREEDOM + squares)
            robust_weight /= autocorrelation_time(robust_weight * residuals)
        return Likelihood(
            np.sum(robust_weight * offsets, 0) @ means.T, robust_weight.sum(0)[..., None] * (means @ means.T)
        )


def by_experts(
    forecasts: Forecasts, centroids: Centroids, step_sizes: Centroids, unseen: int
) -> tuple[Floats, Smoother]:
    """The likelihood of each step under the experts, with those of where it starts and of how long it is.

    The last two are weak, but still hold where the experts have seen nothing like the recording. Each round
    fits a Gaussian to the three at the weights so far. The path begins `unseen` steps before the forecasts.
    """
    _, steps, _, regimes = forecasts.shift.shape
    weights = np.full((unseen + steps, regimes), 1 / regimes)
    for _ in range(_MOST_ROUNDS):
        seen = weights[unseen:]
        terms = (
            step_likelihood(forecasts, seen),
            centroids.likelihood(forecasts.previous, seen),
            step_sizes.likelihood(forecasts.log_step_size, seen),
        )
        parts = (np.insert(np.sum(part, 0), [0] * unseen, 0, 0) for part in zip(*terms, strict=True))
        smoother = Smoother(Likelihood(*parts))
        before, weights = weights, smoother.path()
        if np.abs(weights - before).max() < _SETTLED:
            break
    return weights, smoother


def step_likelihood(forecasts: Forecasts, weights: Floats) -> Likelihood:
    """One round of reweighted least squares, in the shifts and the log-scales together."""
    noise, scale = forecasts.noise(weights)
    robust_weight = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + noise**2)
    shifts, log_scales = (p - p.mean(-1, keepdims=True) for p in (forecasts.shift, forecasts.log_scale))
    shifts = shifts / scale[..., None]
    by_shift, by_scale = robust_weight * noise, robust_weight * noise**2 - 1
    scores = by_shift[..., None] * shifts + by_scale[..., None] * log_scales
    precision = _gram(shifts * np.sqrt(robust_weight)[..., None]) + 2 * _gram(log_scales)
    information = scores.sum((0, 2)) + (precision @ weights[..., None])[..., 0]
    # Where the noise is larger than Student's t would make it, the experts are out of their depth.
    power = moving_average(np.mean(noise**2, (0, 2))[:, None], _NEIGHBOURS)[0]
    excess = power * (DEGREES_OF_FREEDOM - 2) / DEGREES_OF_FREEDOM
    discount = excess.clip(1) * autocorrelation_time(robust_weight * noise / excess.clip(1))
    return Likelihood(information / discount, precision / discount[..., None])


def by_centroids(latents: Floats, centroids: Centroids) -> tuple[Floats, Smoother]:
    """The poster's least squares on latents [recording, time, latent], with a penalty on roughness."""
    weights = Smoother(centroids.likelihood(latents)).path()
    smoother = Smoother(centroids.likelihood(latents, weights))
    return smoother.path(), smoother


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


def _gram(features: Floats) -> Floats:
    rows = features.transpose(1, 0, 2, 3).reshape(features.shape[1], -1, features.shape[3])
    return rows.transpose(0, 2, 1) @ rows


def autocorrelation_time(residuals: Floats) -> float:
    """How many steps are worth one independent step, from the autocorrelation of [recording, time, latent].

    A recording that the model describes leaves white noise. A real one does not, and counting every step in
    full would make the path follow the misfit.
    """
    steps = residuals.shape[1]
    power = np.abs(np.fft.rfft(residuals, 2 * steps, axis=1)) ** 2
    covariance = np.fft.irfft(power.sum((0, 2)))[:steps]
    correlation = covariance[1:] / max(covariance[0], _TINY)
    lasting = np.logical_and.accumulate(correlation > 2 / np.sqrt(residuals.size))
    return 1 + 2 * correlation[lasting].sum()

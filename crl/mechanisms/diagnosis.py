"""How far to trust the regimes' weights, judged without ground truth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.mechanisms.mixing import Centroids, Forecasts, memory, moving_average, step_likelihood
from crl.trajectories import Floats

_WINDOW, _MARGIN = 15, 2.0
_LEAST_SIGNIFICANCE, _MOST_STEPS = 3.0, 1e4
_WANTED_ERROR = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Figures on a fit. Print it, or read `verdict`, for the same in words.

    The first seven concern the centroid estimator, with B the differences between the regimes' mean latents.

    Attributes
    ----------
    sigma_min : float
        The least singular value of B, or 0 with more than ``n_latents + 1`` regimes.
    noise : float
        ε̄, the mean distance of a frame's latents from their regime's mean. Averaging recordings lowers it.
    approximation : float
        δ, the furthest that a regime's held-out mean lies from its fitted one.
    effective_snr : float
        ``sigma_min / (noise + approximation)``.
    bound : float
        Its inverse: the poster's bound on the error of one step's weights, before smoothing.
    rank : int
        How many of B's singular values exceed δ.
    rank_condition : bool
        Whether that is all ``n_regimes - 1``.
    steps_needed : float
        How many steps the experts need to fix every weight within 0.1.
    alike : list of pairs of labels
        Regimes that held-out data does not tell apart.
    outside : bool array, ``[time]``, or None without a recording
        The frames that no mixture of the regimes explains.
    stop_reason : str or None
        Why training stopped early, if it did.
    """

    sigma_min: float
    noise: float
    approximation: float
    rank: int
    rank_condition: bool
    steps_needed: float
    alike: list[tuple[Any, Any]]
    stop_reason: str | None
    outside: NDArray[np.bool_] | None = None

    @property
    def effective_snr(self) -> float:
        return self.sigma_min / (self.noise + self.approximation)

    @property
    def bound(self) -> float:
        return 1 / self.effective_snr if self.sigma_min else math.inf

    @property
    def warnings(self) -> list[str]:
        """The reasons for doubt, as sentences."""
        doubts = [f"Training stopped early: {self.stop_reason}."] if self.stop_reason else []
        for a, b in self.alike:
            doubts.append(f"Cannot tell the regimes {a!r} and {b!r} apart. Merge them, or record more.")
        if self.steps_needed > _MOST_STEPS and not self.alike:
            doubts.append("Cannot tell some mixtures apart by their dynamics. Name fewer regimes in active.")
        if self.outside is not None and self.outside.any():
            doubts.append(
                f"{self.outside.sum()} of {len(self.outside)} frames lie outside the regimes' mixtures, "
                "and their weights mean little."
            )
        return doubts

    @property
    def verdict(self) -> str:
        lines = self.warnings or ["Every regime can be told from the others on held-out data."]
        if self.steps_needed <= _MOST_STEPS:
            steps = math.ceil(self.steps_needed)
            lines.append(
                f"The experts need about {steps} step{'s' * (steps > 1)} to fix the weights within 0.1."
            )
        condition = "holds" if self.rank_condition else "fails, so name only a few regimes in active"
        lines.append(
            f"For the centroid method, σ_min is {self.sigma_min:.2g}, the effective SNR "
            f"{self.effective_snr:.2g} and the bound on one step's error {self.bound:.2g}. "
            f"The rank condition {condition}."
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.verdict

    def with_recording(self, outside: NDArray[np.bool_], recordings: int) -> "Diagnosis":
        return replace(self, outside=outside, noise=self.noise / math.sqrt(recordings))


class Usual(NamedTuple):
    """The range of each running level, over the pure regimes. A mixture should stay within it."""

    low: Floats
    high: Floats

    @classmethod
    def fit(cls, pure: Sequence[Forecasts], centroids: Centroids) -> "Usual":
        """`pure` holds the regimes in turn, as often as wanted."""
        levels = [_levels(part, centroids, _steady(part, n)) for n, part in enumerate(pure)]
        low, high = np.quantile(np.concatenate(levels), [0.01, 0.99], axis=0)
        for level in levels:  # A short regime counts too.
            low, high = (
                np.minimum(low, np.quantile(level, 0.1, 0)),
                np.maximum(high, np.quantile(level, 0.9, 0)),
            )
        return cls(low / _MARGIN**2 * [1, 0, 0, 0], high * _MARGIN + 1e-6)

    def outside(self, forecasts: Forecasts, centroids: Centroids, weights: Floats) -> NDArray[np.bool_]:
        """The steps before the first window take its verdict."""
        unseen = len(weights) - forecasts.lost.shape[1]
        levels = _levels(forecasts, centroids, weights[unseen:])
        return np.pad(((levels < self.low) | (levels > self.high)).any(1), (unseen, 0), "edge")


def find_centroids(pure: Sequence[Floats]) -> Centroids:
    """From each regime's latents [frame, latent]."""
    covariance = np.mean([np.atleast_2d(np.cov(latents.T)) for latents in pure], 0)
    return Centroids(np.stack([z.mean(0) for z in pure]), covariance + 1e-6 * np.eye(len(covariance)))


def diagnose(
    held_out: Sequence[Forecasts], centroids: Centroids, labels: list[Any], stop_reason: str | None
) -> Diagnosis:
    offsets = [part.latents[0] - mean for part, mean in zip(held_out, centroids.means, strict=True)]
    approximation = max(np.linalg.norm(offset.mean(0)) for offset in offsets)
    singular = np.linalg.svd(centroids.means[1:] - centroids.means[0], compute_uv=False)
    rank = int(np.sum(singular > approximation))
    precisions = [
        step_likelihood(part, _steady(part, n)).precision.mean(0) for n, part in enumerate(held_out)
    ]
    weakest = np.linalg.eigvalsh(np.mean(precisions, 0))[1]  # The first belongs to the weights' sum.
    pairs = combinations(range(len(labels)), 2)
    return Diagnosis(
        sigma_min=float(singular[-1]) if len(singular) == len(labels) - 1 else 0.0,
        noise=float(np.mean([np.linalg.norm(offset, axis=1).mean() for offset in offsets])),
        approximation=float(approximation),
        rank=rank,
        rank_condition=rank == len(labels) - 1,
        steps_needed=float(1 / (weakest * _WANTED_ERROR**2)) if weakest > 1e-12 else math.inf,
        alike=[(labels[a], labels[b]) for a, b in pairs if _alike(held_out, centroids, [a, b])],
        stop_reason=stop_reason,
    )


def _alike(held_out: Sequence[Forecasts], centroids: Centroids, pair: list[int]) -> bool:
    """Whether the likelihood ratio of two regimes fails to differ between their held-out windows."""
    gap = variance = 0.0
    for regime, sign in zip(pair, (1, -1), strict=True):
        part = held_out[regime].among(pair)
        distances = np.sum(centroids.whiten(part.previous[:, :, None] - centroids.means[pair]) ** 2, -1)
        ratios = np.diff(distances / 2 - part.log_likelihood())
        gap += sign * ratios.mean()
        variance += ratios.var() * memory(ratios - ratios.mean()) / ratios.size
    return not gap > _LEAST_SIGNIFICANCE * math.sqrt(variance)


def _steady(forecasts: Forecasts, regime: int) -> Floats:
    _, steps, _, regimes = forecasts.shift.shape
    return np.tile(np.eye(regimes)[regime % regimes], (steps, 1))


def _levels(forecasts: Forecasts, centroids: Centroids, weights: Floats) -> Floats:
    """[time, 4]: the size of a step, the worst latent's noise, the distance from the mean, the lost part."""
    parts = (
        np.exp(forecasts.pace),
        forecasts.noise(weights)[0] ** 2,
        np.mean(centroids.whiten(forecasts.latents - weights @ centroids.means) ** 2, -1, keepdims=True),
        forecasts.lost[..., None],
    )
    return np.stack([moving_average(part.mean(0), _WINDOW)[0].max(1) for part in parts], 1).clip(0)

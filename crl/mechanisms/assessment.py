"""Measures the figures of a diagnosis."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy.linalg import helmert

from crl.mechanisms.diagnosis import WANTED_ERROR, Diagnosis
from crl.mechanisms.mixing import Centroids, Forecasts, autocorrelation_time, step_discount, step_likelihood
from crl.validation import Floats

_LEAST_SIGNIFICANCE = 3.0  # Standard errors, by which the likelihood ratio of two regimes must differ.


def find_centroids(pure: Sequence[Floats]) -> Centroids:
    """From each regime's latents [frame, latent]."""
    covariance = np.mean([np.atleast_2d(np.cov(latents.T)) for latents in pure], 0)
    return Centroids(np.stack([z.mean(0) for z in pure]), covariance + 1e-6 * np.eye(len(covariance)))


def diagnose(
    held_out: Sequence[Forecasts],
    centroids: Centroids,
    labels: list[Any],
    stop_reason: str | None,
    held_out_loss: float,
) -> Diagnosis:
    offsets = [part.latents[0] - mean for part, mean in zip(held_out, centroids.means, strict=True)]
    approximation = max(np.linalg.norm(offset.mean(0)) for offset in offsets)
    singular = np.linalg.svd(centroids.means[1:] - centroids.means[0], compute_uv=False)
    rank = int(np.sum(singular > approximation))
    precisions = [
        step_likelihood(part, part.pure_weights(n), step_discount(part, part.pure_weights(n))).precision.mean(
            0, float
        )
        for n, part in enumerate(held_out)
    ]
    basis = helmert(len(labels))  # Of the changes that keep the weights' sum.
    weakest = np.linalg.eigvalsh(basis @ np.mean(precisions, 0) @ basis.T)[0]
    pairs = combinations(range(len(labels)), 2)
    return Diagnosis(
        sigma_min=float(singular[-1]) if len(singular) == len(labels) - 1 else 0.0,
        noise=float(np.mean([np.linalg.norm(offset, axis=1).mean() for offset in offsets])),
        approximation=float(approximation),
        rank=rank,
        rank_condition=rank == len(labels) - 1,
        steps_needed=float(1 / (weakest * WANTED_ERROR**2)) if weakest > 1e-12 else math.inf,
        alike=[(labels[a], labels[b]) for a, b in pairs if _alike(held_out, centroids, [a, b])],
        stop_reason=stop_reason,
        held_out_loss=held_out_loss,
    )


def _alike(held_out: Sequence[Forecasts], centroids: Centroids, pair: list[int]) -> bool:
    """Whether the likelihood ratio of two regimes fails to differ between their held-out windows."""
    gap = variance = 0.0
    for regime, sign in zip(pair, (1, -1), strict=True):
        part = held_out[regime].among(pair)
        distances = np.sum(centroids.whiten(part.previous[:, :, None] - centroids.means[pair]) ** 2, -1)
        ratios = np.diff(distances / 2 - part.log_likelihood())
        gap += sign * ratios.mean()
        variance += ratios.var() * autocorrelation_time(ratios - ratios.mean()) / ratios.size
    return not gap > _LEAST_SIGNIFICANCE * math.sqrt(variance)

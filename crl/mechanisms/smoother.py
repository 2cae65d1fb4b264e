"""The smooth path on the simplex that best fits a Gaussian likelihood at every step.

Every system here is banded, so time and memory are linear in the length.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded, helmert

from crl.validation import Floats

_TIMESCALES = np.geomspace(0.25, 2048, 27)  # In steps. Longer ones are too ill-conditioned for float64.
_TOLERANCE, _MOST_ITERATIONS = 1e-7, 60


def project_to_simplex(points: Floats) -> Floats:
    """The nearest weights that are not negative and sum to 1, along the last axis."""
    points = points - points.max(-1, keepdims=True)
    totals = np.cumsum(-np.sort(-points), -1) - 1
    return np.maximum(points - (totals / np.arange(1, points.shape[-1] + 1)).max(-1, keepdims=True), 0)


class Likelihood(NamedTuple):
    """log p = Σ_t information_t·α_t - α_t·precision_t·α_t / 2."""

    information: Floats  # [time, regime]
    precision: Floats  # [time, regime, regime]


class Smoother:
    """Writes α as 1/K + basis·β, and gives each coordinate of β a Matérn-3/2 prior of unit variance.

    The prior's timescale is the one under which the data is most likely.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self._steps, regimes = likelihood.information.shape
        self._basis = helmert(regimes).T
        self._information = (likelihood.information - likelihood.precision.mean(2)) @ self._basis
        self._precision = self._basis.T @ likelihood.precision @ self._basis
        self.timescale = max(_TIMESCALES, key=self._log_evidence)
        self._prior = _matern_precision(self._steps, self.timescale)

    def path(self) -> Floats:
        """The most probable α ``[time, regime]``, by a primal-dual interior-point method."""
        basis, regimes = self._basis, len(self._basis)
        weights = np.full((self._steps, regimes), 1 / regimes)
        forces = np.full_like(weights, 1 + np.abs(self._information).mean())  # That hold each weight above 0.
        gap = first_gap = np.mean(weights * forces)
        for _ in range(_MOST_ITERATIONS):
            stiffness, pull = forces / weights, 0.1 * gap / weights
            factor = _factor(self._prior, self._precision + (basis.T * stiffness[:, None]) @ basis)
            right = self._information + (pull + forces - stiffness / regimes) @ basis
            move = 1 / regimes + _solve(factor, right) @ basis.T - weights
            change = pull - forces - stiffness * move
            step = 1 / max(1, (-move / weights).max() / 0.99, (-change / forces).max() / 0.99)
            weights, forces = weights + step * move, forces + step * change
            if (gap := np.mean(weights * forces)) < _TOLERANCE * min(first_gap, 1e3):
                break
        return weights / weights.sum(1, keepdims=True)

    def variance(self) -> Floats:
        """Of each weight, as if the simplex had no walls. Takahashi's recursion gives the inverse's band."""
        factor, size = _factor(self._prior, self._precision), self._basis.shape[1]
        corner, blocks = np.zeros((len(factor), len(factor))), np.empty_like(self._precision)
        for n in reversed(range(factor.shape[1])):
            below, later = factor[1:, n] / factor[0, n], corner[:-1, :-1].copy()
            corner[1:, 1:] = later
            corner[0, 1:] = corner[1:, 0] = -later @ below
            corner[0, 0] = factor[0, n] ** -2 - corner[0, 1:] @ below
            if n % size == 0:
                blocks[n // size] = corner[:size, :size]
        return np.einsum("ki,tij,kj->tk", self._basis, blocks, self._basis).clip(0)

    def _log_evidence(self, timescale: float) -> float:
        prior = _matern_precision(self._steps, timescale)
        factor = _factor(prior, self._precision)
        volume = self._basis.shape[1] * np.log(cholesky_banded(prior, lower=True)[0]).sum()
        return (
            np.sum(self._information * _solve(factor, self._information)) / 2
            + volume
            - np.log(factor[0]).sum()
        )


def _matern_precision(steps: int, timescale: float) -> Floats:
    """The lower band of (κ⁴ + 2κ²·D₁ᵀD₁ + D₂ᵀD₂) / c, for differences D and κ = 1 / timescale."""
    kappa, band = 1 / timescale, np.zeros((3, steps))
    for weight, stencil in ((kappa**4, [1]), (2 * kappa**2, [-1, 1]), (1, [1, -2, 1])):
        count = max(steps - len(stencil) + 1, 0)
        for i, j in zip(*np.triu_indices(len(stencil)), strict=True):
            band[j - i, i : i + count] += weight * stencil[i] * stencil[j]
    return band * (kappa**2 + 2) / (kappa**2 * (kappa**2 + 4)) ** 1.5


def _factor(prior: Floats, blocks: Floats) -> Floats:
    """The banded Cholesky factor of the prior's precision, plus a block for each step."""
    steps, size, _ = blocks.shape
    band = np.zeros((2 * size + 1, steps, size))
    band[::size] = prior[..., None]
    for offset in range(size):
        band[offset, :, : size - offset] += blocks.diagonal(-offset, 1, 2)
    return cholesky_banded(band.reshape(len(band), -1), lower=True)


def _solve(factor: Floats, right: Floats) -> Floats:
    return cho_solve_banded((factor, True), right.ravel()).reshape(right.shape)

"""The path on the simplex that best fits a Gaussian likelihood at every step, smooth between its breaks.

Every system here is banded, so time and memory are linear in the length. Steps that the path cannot tell
apart share a cell, which makes a slow drift cheap.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky_banded, helmert
from scipy.linalg.blas import dtbsv
from scipy.sparse import csr_array

from crl.validation import Floats

_TIMESCALES = np.geomspace(2048, 0.25, 27)  # In steps. Longer ones are too ill-conditioned for float64.
_LEAST_CELLS = 200  # Up to twice this many steps, each is a cell.
_SURVEYED = 6000  # Steps of a longer recording, from which its timescale is chosen.
_FLATNESS = 2.0  # Nats for each e-fold by which a timescale exceeds the recording.
_HOPELESS = 10.0  # Nats below the best timescale, at which the search stops.
_ROUNDING = 1e-6  # Of the precisions, which may have been computed in float32.
_STIFFENINGS, _STIFFER = 9, 4.0


def project_to_simplex(points: Floats) -> Floats:
    """The nearest weights that are not negative and sum to 1, along the last axis."""
    points = points - points.max(-1, keepdims=True)
    totals = np.cumsum(-np.sort(-points), -1) - 1
    return np.maximum(points - (totals / np.arange(1, points.shape[-1] + 1)).max(-1, keepdims=True), 0)


class Likelihood(NamedTuple):
    """log p = Σ_t information_t·α_t - α_t·precision_t·α_t / 2."""

    information: Floats  # [time, regime]
    precision: Floats  # [time, regime, regime]

    def at(self, weights: Floats) -> Floats:
        """[time], for a path [time, regime]."""
        pushed = np.einsum("tij,tj->ti", self.precision, weights.astype(self.precision.dtype))
        return np.sum(weights * (self.information - pushed / 2), 1)

    def at_vertices(self) -> Floats:
        """[time, regime], for each pure regime."""
        return self.information - self.precision.diagonal(0, 1, 2) / 2

    def summed(self, edges: NDArray[np.intp]) -> "Likelihood":
        """Over the steps from each edge to the next."""
        steps = np.arange(edges[0], edges[-1])
        cells = csr_array(
            (np.ones(len(steps), self.precision.dtype), steps, edges - edges[0]),
            (len(edges) - 1, len(self.precision)),
        )
        precision = (cells @ self.precision.reshape(len(self.precision), -1)).astype(np.float64)
        return Likelihood(
            cells @ self.information.astype(np.float64), precision.reshape(-1, *self.precision.shape[1:])
        )


class Cells:
    """A likelihood of β, where α = 1/K + basis·β. A new piece of the path begins wherever `starts` is set."""

    def __init__(self, likelihood: Likelihood, starts: NDArray[np.bool_]) -> None:
        count, regimes = likelihood.information.shape
        self.basis, self.starts = helmert(regimes).T, starts
        self.information = (likelihood.information - likelihood.precision.mean(2)) @ self.basis
        self.precision = self.basis.T @ (likelihood.precision.reshape(-1, regimes) @ self.basis).reshape(
            count, regimes, -1
        )
        rounding = _ROUNDING * likelihood.precision.trace(0, 1, 2) / regimes
        self.precision += rounding[:, None, None] * np.eye(regimes - 1)

    def log_evidence(self, timescale: float) -> Floats:
        """Of each piece, up to a constant that no prior changes."""
        prior, log_volumes = matern_precision(self.starts, timescale)
        factor = _factor(prior, self.precision)
        white = dtbsv(len(factor) - 1, factor, self.information.ravel(), lower=True)
        terms = (white**2 / 2 - np.log(factor[0])).reshape(self.information.shape) + log_volumes[:, None]
        return np.add.reduceat(terms.sum(1), np.flatnonzero(self.starts))


class Smoother:
    """Gives each coordinate of β a Matérn-3/2 prior of unit variance, which starts afresh at each break.

    Unless it is given, the prior's timescale is the one under which the data is most likely. With weak
    evidence that would be a flat path, so `curiosity`, from 0 to 1, holds back those beyond the recording's
    length.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        breaks: Iterable[int] = (),
        timescale: float | None = None,
        curiosity: float = 1.0,
    ) -> None:
        self._steps, regimes = likelihood.information.shape
        self._borders = np.unique([0, *breaks, self._steps]).astype(np.intp)
        diagonal = likelihood.precision.trace(0, 1, 2) - likelihood.precision.sum((1, 2)) / regimes
        self._strength = max(float(diagonal.mean()) / (regimes - 1), 1e-9)  # The precision that a step adds.
        self.timescale = timescale or self._choose_timescale(likelihood, curiosity)
        size = self._cell_size(self.timescale)
        self._edges, self._cells = _cut(likelihood, self._borders, size)
        self._prior = matern_precision(self._cells.starts, self.timescale / size)[0]

    @property
    def width(self) -> float:
        """The steps over which the path averages, to either side."""
        return self._width(self.timescale)

    def path(self, stiffenings: int = _STIFFENINGS) -> Floats:
        """The most probable α ``[time, regime]``.

        Ever stiffer springs push the weights back to 0 from below.
        """
        cells, basis, regimes = self._cells, self._cells.basis, len(self._cells.basis)
        outer = (basis[:, :, None] * basis[:, None]).reshape(regimes, -1)
        springs = np.zeros((len(cells.starts), regimes))
        stiffness = cells.precision.trace(0, 1, 2)[:, None] / (regimes - 1) + self._strength
        for _ in range(1 + stiffenings):
            factor = _factor(self._prior, cells.precision + (springs @ outer).reshape(cells.precision.shape))
            weights = 1 / regimes + _solve(factor, cells.information - springs @ basis / regimes) @ basis.T
            if weights.min() > -1e-6:
                break
            stiffness = stiffness * _STIFFER
            springs = stiffness * (weights < 0)
        return project_to_simplex(self._at_every_step(weights))

    def variance(self) -> Floats:
        """Of each weight ``[time, regime]``, as if the simplex had no walls."""
        return self.variance_and_freedom()[0]

    def variance_and_freedom(self) -> tuple[Floats, Floats]:
        """Also the degrees of freedom that the path spends on each step."""
        cells = self._cells
        blocks = _inverse_blocks(_factor(self._prior, cells.precision), cells.basis.shape[1])
        sizes = np.diff(self._edges)
        freedom = np.repeat(np.einsum("tij,tij->t", blocks, cells.precision) / sizes, sizes)
        return self._at_every_step(np.sum(cells.basis @ blocks * cells.basis, 2)).clip(0), freedom

    def _width(self, timescale: float) -> float:
        return min(timescale, (timescale**3 / (4 * self._strength)) ** 0.25)

    def _cell_size(self, timescale: float) -> int:
        return max(1, int(min(self._width(timescale), self._steps / _LEAST_CELLS)))

    def _choose_timescale(self, likelihood: Likelihood, curiosity: float) -> float:
        borders = self._borders
        if self._steps > 2 * _SURVEYED:  # Ten excerpts, spread evenly.
            firsts = np.linspace(0, self._steps - _SURVEYED // 10, 10).astype(np.intp)
            steps = np.add.outer(firsts, np.arange(_SURVEYED // 10)).ravel()
            likelihood = Likelihood(*(part[steps] for part in likelihood))
            borders = np.union1d(np.flatnonzero(np.isin(steps, [*borders, *firsts])), [len(steps)])
        scores: dict[float, float] = {}
        cut: dict[int, Cells] = {}
        for timescale in _TIMESCALES:
            size = 2 ** int(np.log2(self._cell_size(timescale)))
            if size not in cut:
                cut = {size: _cut(likelihood, borders, size)[1]}
            doubt = _FLATNESS * curiosity * np.log1p(timescale / self._steps)
            scores[timescale] = cut[size].log_evidence(timescale / size).sum() - doubt
            if scores[timescale] < max(scores.values()) - _HOPELESS:
                break
        return max(scores, key=scores.__getitem__)

    def _at_every_step(self, values: Floats) -> Floats:
        """Straight lines through the middles of the cells, which cross no break."""
        if len(values) == self._steps:
            return values
        middles, steps = (self._edges[:-1] + self._edges[1:] - 1) / 2, np.arange(self._steps)
        pieces, firsts = (
            np.searchsorted(self._borders, steps, "right") - 1,
            np.flatnonzero(self._cells.starts),
        )
        first, last = firsts[pieces], np.append(firsts[1:], len(values))[pieces] - 1
        places = np.interp(steps, middles, np.arange(len(values))).clip(first, last)
        before = places.astype(np.intp)
        after, share = np.minimum(before + 1, last), (places - before)[:, None]
        return values[before] * (1 - share) + values[after] * share


def _cut(likelihood: Likelihood, borders: NDArray[np.intp], size: int) -> tuple[NDArray[np.intp], Cells]:
    """The edges of cells of `size` steps, which begin anew at each border, and those cells."""
    steps = np.arange(borders[-1])
    since = steps - borders[np.searchsorted(borders, steps, "right") - 1]
    edges = np.append(np.flatnonzero(since % size == 0), borders[-1])
    return edges, Cells(likelihood.summed(edges), since[edges[:-1]] == 0)


def matern_precision(starts: NDArray[np.bool_], timescale: float) -> tuple[Floats, Floats]:
    """The lower band of the precision of x_t = 2ρ·x_{t-1} - ρ²·x_{t-2} + noise, and the log-volumes."""
    rho = np.exp(-1 / timescale)
    neighbours = 2 * rho / (1 + rho**2)
    stencils = np.array([[1, 0, 0], [1, -neighbours, 0], [1, -2 * rho, rho**2]])
    stencils /= np.sqrt([[1], [1 - neighbours**2], [(1 - rho**2) ** 3 / (1 + rho**2)]])
    rows = stencils[np.where(starts, 0, np.where(np.roll(starts, 1), 1, 2))]
    band = np.zeros((3, len(starts) + 2))
    for near, far in zip(*np.triu_indices(3), strict=True):
        band[far - near, 2 - far : len(starts) + 2 - far] += rows[:, near] * rows[:, far]
    return band[:, 2:], np.log(rows[:, 0])


def _factor(prior: Floats, blocks: Floats) -> Floats:
    """The banded Cholesky factor of the prior's precision, plus a block for each step."""
    steps, size, _ = blocks.shape
    band = np.zeros((steps, size, 2 * size + 1))  # Its transpose has the order that LAPACK takes.
    band[..., ::size] = prior.T[:, None]
    for column in range(size):
        band[:, column, : size - column] += blocks[:, column, column:]
    return cholesky_banded(band.reshape(steps * size, -1).T, True, True, False)


def _solve(factor: Floats, right: Floats) -> Floats:
    white = dtbsv(len(factor) - 1, factor, right.ravel(), lower=True)
    return dtbsv(len(factor) - 1, factor, white, lower=True, trans=True).reshape(right.shape)


def _inverse_blocks(factor: Floats, size: int) -> Floats:
    """The diagonal blocks of the inverse, by Takahashi's recursion over pairs of steps."""
    steps, pair = factor.shape[1] // size, 2 * size
    columns = np.zeros((-(-steps // 2) * pair, pair + 1))
    columns[:, 0], columns[: factor.shape[1]] = 1, factor.T
    columns, dense = columns.reshape(-1, pair, pair + 1), np.zeros((-(-steps // 2), 2 * pair, pair))
    for column in range(pair):
        dense[:, column : column + pair + 1, column] = columns[:, column]
    inverses = np.linalg.inv(dense[:, :pair])
    blocks, gains = inverses.transpose(0, 2, 1) @ inverses, dense[:, pair:] @ inverses
    for n in reversed(range(len(blocks) - 1)):
        blocks[n] += gains[n].T @ blocks[n + 1] @ gains[n]
    return np.stack([blocks[:, :size, :size], blocks[:, size:, size:]], 1).reshape(-1, size, size)[:steps]

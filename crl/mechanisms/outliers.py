"""Finds the frames that no mixture of the regimes explains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.mechanisms.evidence import MOST_MISFIT, Evidence
from crl.mechanisms.following import Course
from crl.mechanisms.mixing import Centroids, Forecasts, moving_average
from crl.storage.encoding import Tree
from crl.validation import Floats

_WINDOW = 15  # Frames. A running level averages over them, so that a single glitch is no outlier.
_MARGIN = 2.0  # A mixture is predicted less well than the regimes that were fitted.
_UNUSUAL, _FARTHEST = 1.5, 10.0  # The mean square distance of a signature's features from the nearest regime.


class NormalRange(NamedTuple):
    """The range of each running level, over the pure regimes. A mixture should stay within it."""

    low: Floats
    high: Floats

    @classmethod
    def fit(cls, pure: Sequence[Forecasts], centroids: Centroids) -> "NormalRange":
        """`pure` holds the regimes in turn, as often as wanted."""
        levels = [_levels(part, centroids, part.pure_weights(n)) for n, part in enumerate(pure)]
        low, high = np.quantile(np.concatenate(levels), [0.01, 0.99], axis=0)
        for level in levels:  # A short regime counts too.
            low, high = (
                np.minimum(low, np.quantile(level, 0.1, 0)),
                np.maximum(high, np.quantile(level, 0.9, 0)),
            )
        return cls(low / _MARGIN**2 * [1, 0, 0, 0], high * _MARGIN + 1e-6)

    def to_tree(self) -> Tree:
        return {"low": self.low, "high": self.high}

    @classmethod
    def from_tree(cls, tree: Tree) -> "NormalRange":
        return cls(tree["low"], tree["high"])

    def outside(self, forecasts: Forecasts, evidence: Evidence, course: Course) -> NDArray[np.bool_]:
        """The steps before the first window take its verdict.

        Experts that do not describe the recording would mark all of it, so the signatures must agree.
        """
        unseen = len(course.weights) - forecasts.complete.shape[1]
        levels = _levels(forecasts, evidence.centroids, course.weights[unseen:])
        beyond = np.pad((levels < self.low) | (levels > self.high), ((unseen, 0), (0, 0)), "edge")
        if course.distance is None:
            return np.asarray(beyond.any(1))
        too_still = np.pad(levels[:, 0] < self.low[0], (unseen, 0), "edge")
        unusual = course.trusted | ((evidence.misfit <= MOST_MISFIT) & (course.distance > _UNUSUAL))
        return (beyond.any(1) & unusual) | too_still | (course.distance > _FARTHEST)


def _levels(forecasts: Forecasts, centroids: Centroids, weights: Floats) -> Floats:
    """[time, 4]: the size of a step, the worst latent's noise, the distance from the mean, the lost part.

    They are NaN where few windows are complete.
    """
    parts = (
        np.exp(forecasts.log_step_size),
        forecasts.noise(weights)[0] ** 2,
        np.mean(centroids.whiten(forecasts.latents - weights @ centroids.means) ** 2, -1, keepdims=True),
        forecasts.reconstruction_error[..., None],
    )
    complete = forecasts.complete[..., None]
    seen = moving_average(complete.mean(0), _WINDOW)[0]
    sums = np.stack(
        [moving_average(np.mean(part * complete, 0, float), _WINDOW)[0].max(1) for part in parts], 1
    )
    return sums.clip(0) / np.where(seen > 0.2, seen, np.nan)

"""What the experiments on real recordings share: resampling, and the baselines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.decomposition import PCA

from crl.mechanisms.assessment import find_centroids
from crl.mechanisms.front import Units
from crl.mechanisms.mixing import by_centroid_window
from crl.reproduce.least_squares import WINDOWS, LeastSquares, LinearLatents
from crl.reproduce.nctrl import NCTRL
from crl.validation import Floats


def coarsen(values: Floats, step: int) -> Floats:
    """The means of blocks of `step` frames."""
    return values[: len(values) // step * step].reshape(-1, step, values.shape[1]).mean(1)


class Baselines:
    """NCTRL and least squares, on the same components."""

    def __init__(self, X: Sequence[Floats], regimes: Sequence[str], count: int, seed: int) -> None:
        latents = LinearLatents(X, regimes, None, count, seed)
        self.nctrl, self._least_squares = NCTRL(latents, seed), LeastSquares(latents)

    def mixing(self, x: Floats, active: Sequence[str]) -> dict[Any, Floats]:
        """Those of least squares are under the lengths of its windows."""
        return {**self.nctrl.mixing(x, active=active), **self._least_squares.mixing(x, active=active)}


def best_window(scores: dict[Any, float]) -> dict[str, float]:
    """Keeps the best of the least squares' scores."""
    named = {key: score for key, score in scores.items() if key not in WINDOWS}
    return {**named, "least squares": max(scores[window] for window in WINDOWS)}


class PrincipalComponents:
    """The poster's centroid estimator on principal components in place of learnt latents."""

    def __init__(self, X: Sequence[Floats], regimes: Sequence[str], count: int) -> None:
        rows, labels = np.concatenate(X), np.repeat(regimes, [len(x) for x in X])
        self._units, self._regimes = Units.fit(rows), sorted(set(regimes))
        self._analysis = PCA(count, random_state=0).fit(self._units.remove(rows, "X"))
        self._centroids = find_centroids([self._project(rows[labels == name]) for name in self._regimes])

    def mixing(self, x: Floats, active: Sequence[str], window: int) -> Floats:
        centroids = self._centroids.among([self._regimes.index(name) for name in active])
        return by_centroid_window(self._project(x)[None], centroids, window)[0]

    def _project(self, rows: Floats) -> Floats:
        return self._analysis.transform(self._units.remove(rows, "x"))

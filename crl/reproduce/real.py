"""What the experiments on real recordings share: resampling, and the baseline without a model."""

from collections.abc import Sequence

import numpy as np
from sklearn.decomposition import PCA

from crl.mechanisms.assessment import find_centroids
from crl.mechanisms.front import Units
from crl.mechanisms.mixing import by_centroid_window
from crl.validation import Floats


def coarsen(values: Floats, step: int) -> Floats:
    """The means of blocks of `step` frames."""
    return values[: len(values) // step * step].reshape(-1, step, values.shape[1]).mean(1)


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

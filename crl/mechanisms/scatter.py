"""How a vector of features scatters in each regime: Student's t, of which any entries may be missing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.storage.encoding import Tree
from crl.validation import Floats

DEGREES_OF_FREEDOM = 4.0
_ROUNDS, _CHUNK = 4, 4096


class Scatter(NamedTuple):
    """The first `given` features are not explained. They predict the others."""

    means: Floats  # [regime, feature]
    covariances: Floats  # [regime, feature, feature]
    given: int = 0

    @classmethod
    def fit(cls, samples: Sequence[Floats], floor: float, given: int = 0) -> "Scatter":
        """From each regime's [sample, feature]. `floor` is added to every variance."""
        everything = pd.DataFrame(np.concatenate(samples))
        centre, spread = everything.mean().fillna(0), everything.var().fillna(1).to_numpy()
        means, covariances = [], []
        for sample in samples:
            table = pd.DataFrame(sample, dtype=float)
            table = table if table.isna().all(axis=None) else table.dropna(how="all")
            # What is missing sits at the mean, and adds the variance of all regimes in place of its own.
            floors = np.diag(floor + table.isna().mean().to_numpy() * spread)
            rows, weights = table.fillna(table.mean().fillna(centre)).to_numpy(), np.ones(len(table))
            for _ in range(_ROUNDS):
                mean = weights @ rows / weights.sum()
                covariance = (rows - mean).T * weights @ (rows - mean) / weights.sum() + floors
                squares, counts, _ = cls(mean[None], covariance[None], given).distances(rows)
                weights = robust_weights(squares, counts)[:, 0]
            means.append(mean)
            covariances.append(covariance)
        return cls(np.array(means), np.array(covariances), given)

    def among(self, regimes: Sequence[int]) -> "Scatter":
        return self._replace(means=self.means[list(regimes)], covariances=self.covariances[list(regimes)])

    def to_tree(self) -> Tree:
        return {"means": self.means, "covariances": self.covariances, "given": self.given}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Scatter":
        return cls(tree["means"], tree["covariances"], tree["given"])

    def log_likelihood(self, rows: Floats) -> Floats:
        """[sample, regime], up to a constant."""
        squares, counts, log_volumes = self.distances(rows)
        return log_density(squares, counts) - log_volumes

    def distances(self, rows: Floats) -> tuple[Floats, Floats, Floats]:
        """The squared distances [sample, regime], how many features they cover, and the log-volumes."""
        squares, log_volumes = np.zeros((2, len(rows), len(self.means)))
        counts = np.zeros((len(rows), 1))
        for members, known in patterns(rows):
            if not (count := np.count_nonzero(known >= self.given)):
                continue
            factors = np.linalg.cholesky(self.covariances[:, known[:, None], known])
            whitening = np.linalg.inv(factors)[:, -count:]
            shifts = (whitening @ self.means[:, known, None]).ravel().astype(rows.dtype)
            whitening = whitening.reshape(-1, len(known)).T.astype(rows.dtype)
            for chunk in np.split(members, range(_CHUNK, len(members), _CHUNK)):
                part = rows[chunk] if len(known) == rows.shape[1] else rows[chunk[:, None], known]
                white = (part @ whitening - shifts).reshape(len(chunk), -1, count)
                squares[chunk] = np.einsum("skf,skf->sk", white, white)
            counts[members] = count
            log_volumes[members] = np.log(factors.diagonal(0, 1, 2)[:, -count:]).sum(1)
        return squares, counts, log_volumes


def log_density(squares: Floats, counts: Floats | int) -> Floats:
    return -(DEGREES_OF_FREEDOM + counts) / 2 * np.log1p(squares / DEGREES_OF_FREEDOM)


def robust_weights(squares: Floats, counts: Floats | int) -> Floats:
    return (DEGREES_OF_FREEDOM + counts) / (DEGREES_OF_FREEDOM + squares)


def patterns(rows: Floats) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """The rows that lack the same features, and the features that they have."""
    absent = np.isnan(rows)
    incomplete = absent.any(1)
    if not incomplete.all():
        yield np.flatnonzero(~incomplete), np.arange(rows.shape[1])
    if len(others := np.flatnonzero(incomplete)):
        packed = np.ascontiguousarray(np.packbits(absent[others], 1))
        kinds = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_inverse=True)[1]
        for members in np.split(others[np.argsort(kinds, kind="stable")], np.bincount(kinds).cumsum()[:-1]):
            yield members, np.flatnonzero(~absent[members[0]])

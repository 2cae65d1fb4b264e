"""A feature of the regimes that each recording shifts by an offset of its own, as a new person does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crl.mechanisms.scatter import Scatter, robust_weights
from crl.storage.encoding import Tree
from crl.validation import Floats

_BETWEEN_BOUTS = 0.3  # The share of an offset's variance by which two bouts of one recording may differ.
_HALF_BOUT = 4  # Spans. However long a regime lasts, it counts as one observation of the offset.
_TINY = 1e-12


class Trait(NamedTuple):
    scatter: Scatter
    between: Floats  # The covariance of the offsets.

    @classmethod
    def fit(cls, samples: Sequence[Floats], bouts: Sequence[int], between: Floats) -> "Trait":
        """The frames of one bout say little about the next, so a regime of few bouts is widened."""
        scatter = Scatter.fit(samples, 1e-6)
        usual = np.diag(np.median(scatter.covariances.diagonal(0, 1, 2), 0)) + _BETWEEN_BOUTS * between
        widening = usual / (1 + np.array(bouts))[:, None, None]
        return cls(scatter._replace(covariances=scatter.covariances + widening), between)

    @property
    def widened(self) -> Scatter:
        """For a recording whose offset is not known."""
        return self.scatter._replace(covariances=self.scatter.covariances + self.between)

    def among(self, regimes: Sequence[int]) -> "Trait":
        return self._replace(scatter=self.scatter.among(regimes))

    def tally(self, rows: Floats, spans: Floats) -> "Tally":
        """`spans` [sample, regime] says how much of a span each row [sample, feature] is, in each regime."""
        weights, known = spans * robust_weights(*self.widened.distances(rows)[:2]), ~np.isnan(rows)
        return Tally(spans.sum(0), weights.sum(0), weights.T @ known, weights.T @ np.where(known, rows, 0))

    def pull(self, tally: "Tally") -> "Offset":
        """Within a single regime, an offset would explain a posture away.

        So it counts less the more one leads.
        """
        seen = tally.known / (tally.weights[:, None] + _TINY)
        counts = tally.spans / (tally.spans + _HALF_BOUT)
        precisions = (
            np.linalg.inv(self.scatter.covariances) * counts[:, None, None] * seen[:, None] * seen[..., None]
        )
        residuals = tally.sums / (tally.known + _TINY) - self.scatter.means
        share = min(1.0, 2 - 2 * tally.spans.max() / (tally.spans.sum() + _TINY))
        return Offset(self, np.einsum("kij,kj->i", precisions, residuals), precisions.sum(0), share)

    def to_tree(self) -> Tree:
        return {"scatter": self.scatter.to_tree(), "between": self.between}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Trait":
        return cls(Scatter.from_tree(tree["scatter"]), tree["between"])


class Tally(NamedTuple):
    """Sums over the frames, for each regime. Those of several stretches add up."""

    spans: Floats
    weights: Floats
    known: Floats  # [regime, feature]
    sums: Floats  # [regime, feature]


class Offset(NamedTuple):
    """The Gaussian likelihood of a recording's offset, of which a `share` counts."""

    trait: Trait
    information: Floats
    precision: Floats
    share: float

    @property
    def covariance(self) -> Floats:
        return np.linalg.inv(self.share * self.precision + np.linalg.inv(self.trait.between))

    @property
    def mean(self) -> Floats:
        return self.share * self.covariance @ self.information

    @property
    def log_prior(self) -> float:
        return -float(self.mean @ np.linalg.solve(self.trait.between, self.mean)) / 2

    @property
    def scatter(self) -> Scatter:
        """How this recording's features scatter in each regime."""
        means, covariances, _ = self.trait.scatter
        return Scatter(means + self.mean, covariances + self.covariance)

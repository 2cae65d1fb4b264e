"""All that tells the regimes apart besides the network, and how far each source is to be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert

from crl.mechanisms.mixing import Centroids, Clue, Forecasts
from crl.mechanisms.signatures import Signatures
from crl.storage.encoding import Tree
from crl.validation import Floats

MOST_MISFIT = 1.6  # Experts whose steps are discounted by more do not describe a recording.
_LEAST_COVER = 0.2  # The share of complete windows below which the signatures stand in for the experts.
_DRIFT_TRUST = 4.0  # The observations that a span counts as, for the shape of a drift.
# A bout that is merely unusual looks like a steady blend. So a blend must gain this many nats a span, unless
# it moves by `_MOVING` nearby.
_BLEND_PRICE, _LEAST_BLEND_PRICE, _MOVING = 16.0, 0.1, 0.2
_MOST_ERROR = 0.3


class Recording(NamedTuple):
    """One recording, or several that share their weights."""

    forecasts: Forecasts
    rows: Floats | None  # [recording, time, column], or None for independent windows.
    unseen: int  # The frames before the first forecast.

    @property
    def frames(self) -> int:
        return self.unseen + self.forecasts.shift.shape[1]


class Bias(NamedTuple):
    """How the experts' likelihood leans on steps of the pure regimes, where it should be level."""

    slopes: Floats  # [regime, weight]: its mean gradient.
    precision: Floats  # [weight, weight]: its mean curvature.


class Evidence(NamedTuple):
    centroids: Centroids  # Of the latents.
    step_sizes: Centroids
    signatures: Signatures | None = None  # None for pictures, and for sequences of a few frames.
    misfit: float = 1.0  # How many of the experts' held-out steps are worth one.
    bias: Bias | None = None

    def among(self, regimes: Sequence[int]) -> "Evidence":
        square = np.ix_(regimes, regimes)
        return Evidence(
            self.centroids.among(regimes),
            self.step_sizes.among(regimes),
            self.signatures and self.signatures.among(regimes),
            self.misfit,
            self.bias and Bias(self.bias.slopes[square], self.bias.precision[square]),
        )

    def latent_clues(self, forecasts: Forecasts, weights: Floats) -> list[Clue]:
        """Where a step starts, and its length.

        They are weak, but hold where the experts have seen nothing alike.
        """
        return [
            self.centroids.clue(forecasts.previous, weights, forecasts.complete),
            self.step_sizes.clue(forecasts.log_step_size, weights, forecasts.complete),
        ]

    def pooled_signatures(self) -> list[Centroids]:
        """Those of location and noise, with the one covariance that a mixture needs."""
        assert self.signatures is not None
        scatters = self.signatures.location.scatter, self.signatures.noise.scatter
        return [Centroids(scatter.means, scatter.covariances.mean(0)) for scatter in scatters]

    def signature_clues(
        self, location: Floats, noise: Floats, weights: Floats, spans: Floats | float
    ) -> list[Clue]:
        """`spans` is how much of a span each step counts as."""
        parts = zip(self.pooled_signatures(), (location, noise), strict=True)
        return [centroids.clue(values, weights, _DRIFT_TRUST * spans) for centroids, values in parts]

    def error(self) -> float:
        """The variance that the fit itself adds to a weight, judged by how it misplaces the pure regimes."""
        if self.bias is None:
            return 0.0
        basis = helmert(len(self.bias.slopes))
        inverse = basis.T @ np.linalg.pinv(basis @ self.bias.precision @ basis.T, hermitian=True) @ basis
        return float(np.mean((self.bias.slopes @ inverse).clip(-_MOST_ERROR, _MOST_ERROR) ** 2))

    def to_tree(self) -> Tree:
        return {
            "centroids": self.centroids.to_tree(),
            "paces": self.step_sizes.to_tree(),
            "signatures": self.signatures and self.signatures.to_tree(),
            "misfit": self.misfit,
            "bias": self.bias and {"slopes": self.bias.slopes, "precision": self.bias.precision},
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Evidence":
        return cls(
            Centroids.from_tree(tree["centroids"]),
            Centroids.from_tree(tree["paces"]),
            tree["signatures"] and Signatures.from_tree(tree["signatures"]),
            tree["misfit"],
            tree["bias"] and Bias(tree["bias"]["slopes"], tree["bias"]["precision"]),
        )


def signature_share(trust: float, cover: Floats) -> Floats:
    """`cover` is the share of the nearby windows that are complete."""
    return np.maximum(1 - trust, 1 - cover / _LEAST_COVER)


def drift_gain(gain: Floats, movement: Floats, spans: Floats | float) -> Floats:
    """What is left of the nats by which a mixture beats its leading regime, once a steady blend has paid."""
    price = np.minimum(1.5 * gain.clip(0) + _LEAST_BLEND_PRICE * spans, _BLEND_PRICE * spans)
    return gain - price * (1 - movement / _MOVING).clip(0)

"""The few signals that describe a frame: its columns, or mixtures of many that tell regimes apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from sklearn.utils.extmath import randomized_svd

from crl.mechanisms.features import Features, bridge, describe
from crl.mechanisms.front import Units
from crl.mechanisms.scatter import patterns
from crl.storage.encoding import Tree
from crl.validation import Floats

_MOST_COLUMNS, _MIXTURES = 16, 12  # Up to the first, the columns are the channels.
_MOST_COMPONENTS, _MOST_ROWS = 128, 20_000
_FOR_LOCATION, _FOR_NOISE = 5, 3  # The most mixtures of each kind. Principal components are the rest.
_SHRINKAGE = 3.0  # Frames a column, below which a covariance is mostly a guess.
_UNEXPLAINED = 0.05  # The share of a column's variance that the others are taken not to tell.


class Channels(NamedTuple):
    units: Units
    directions: Floats | None  # [column, channel], which gives each channel a variance of 1.
    loadings: Floats | None  # [column, component], from which missing columns are estimated.

    @classmethod
    def fit(cls, stretches: Sequence[Floats], regimes: NDArray[np.intp]) -> "Channels":
        """Without labels, `regimes` are all 0, and the mixtures are principal components."""
        units = Units.fit(np.concatenate(stretches))
        if np.count_nonzero(units.factor) <= _MOST_COLUMNS:
            return cls(units, None, None)
        scaled = [units.remove(stretch, "X")[:, units.factor > 0] for stretch in stretches]
        labels = np.repeat(regimes, [len(stretch) for stretch in stretches])
        thinned = slice(None, None, 1 + len(labels) // _MOST_ROWS)
        rows = np.nan_to_num(np.concatenate(scaled)[thinned])
        steps = np.nan_to_num(np.concatenate([np.diff(x, axis=0, prepend=x[:1]) for x in scaled])[thinned])
        _, singular, axes = randomized_svd(rows, min(_MOST_COMPONENTS, *rows.shape), random_state=0)
        found = _telling_directions(rows @ axes.T, steps @ axes.T, labels[thinned])
        # Each direction keeps only what those before it do not tell.
        candidates = axes.T @ np.hstack([found, np.eye(len(axes))])[:, : min(_MIXTURES, len(axes))]
        factor = np.linalg.cholesky(np.cov((rows @ candidates).T) + 1e-6 * np.eye(candidates.shape[1]))
        return cls(units, candidates @ np.linalg.inv(factor).T, axes.T * singular / np.sqrt(len(rows)))

    def __call__(self, rows: Floats, longest_gap: int, causal: bool = False) -> Floats:
        """From one recording's [frame, column] to [frame, channel]. Short gaps are bridged."""
        rows = bridge(self.units.remove(rows, "x")[:, self.units.factor > 0], longest_gap, causal)
        if self.directions is None or self.loadings is None:
            return rows
        channels = rows @ self.directions
        for members, known in patterns(rows):
            if 0 < len(known) < rows.shape[1]:  # The conditional mean, as in probabilistic PCA.
                seen, part = self.loadings[known], rows[members[:, None], known]
                scores = np.linalg.solve(
                    seen.T @ seen + _UNEXPLAINED * np.eye(seen.shape[1]), (part @ seen).T
                )
                estimate = (self.loadings @ scores).T
                estimate[:, known] = part
                channels[members] = estimate @ self.directions
        return channels

    def to_tree(self) -> Tree:
        return {"units": self.units.to_tree(), "directions": self.directions, "loadings": self.loadings}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Channels":
        return cls(Units.from_tree(tree["units"]), tree["directions"], tree["loadings"])


class Describer(NamedTuple):
    """From the user's frames to their features."""

    channels: Channels
    span: int
    lags: int

    def __call__(self, rows: Floats, causal: bool = False) -> Features:
        return describe(self.channels(rows, self.span // 4, causal), self.span, self.lags, causal)

    def sample(self, stretches: Sequence[Floats], most: int) -> Features:
        """Of frames that are spread evenly over the stretches.

        A span of missing frames parts each from the next.
        """
        parts = [self.channels(stretch[:_MOST_ROWS], self.span // 4) for stretch in stretches]
        joined = np.concatenate(
            [np.pad(part, ((0, self.span), (0, 0)), constant_values=np.nan) for part in parts]
        )
        recorded = np.flatnonzero(
            np.concatenate([np.arange(len(part) + self.span) < len(part) for part in parts])
        )
        return describe(joined, self.span, self.lags, frames=recorded[:: 1 + len(recorded) // most])


def _telling_directions(rows: Floats, steps: Floats, labels: NDArray[np.intp]) -> Floats:
    """Fisher's discriminants, and the directions in which one regime's steps differ most from the usual."""
    own = [labels == label for label in np.unique(labels)]
    if len(own) < 2:
        return np.zeros((rows.shape[1], 0))
    shrinkage = _SHRINKAGE * rows.shape[1] / len(rows)

    def steadied(part: Floats, whole: Floats) -> Floats:
        return part.T @ part / len(part) + shrinkage * np.mean(whole**2) * np.eye(part.shape[1])

    means = np.array([rows[members].mean(0) for members in own])
    within = np.mean(
        [steadied(rows[members] - mean, rows) for members, mean in zip(own, means, strict=True)], 0
    )
    location = eigh(np.cov(means.T), within)[1][:, ::-1][:, : min(len(own) - 1, _FOR_LOCATION)]
    spreads = [steadied(steps[members], steps) for members in own]
    ratios, directions = zip(*(eigh(spread, np.mean(spreads, 0)) for spread in spreads), strict=True)
    contrasts, noise = np.abs(np.log(np.concatenate(ratios))), np.hstack(directions)
    noise = noise / np.linalg.norm(noise, axis=0)
    chosen = []
    for _ in range(_FOR_NOISE):
        chosen.append(noise[:, contrasts.argmax()])
        contrasts = contrasts * (1 - (chosen[-1] @ noise) ** 2)
    return np.column_stack([location / np.linalg.norm(location, axis=0), *chosen])

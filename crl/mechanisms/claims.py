"""Keeps apart two kinds of bout that a new person performs so that both resemble one regime.

People differ more than one person's bouts of a regime do. So the bouts of a recording are grouped by their
likeness to each other, and each regime is claimed by one group. A group that resembles a claimed regime
only faintly goes to a free one.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment

from crl.mechanisms import chain
from crl.validation import Floats

_PIECE, _LEAST_GROUP = 5, 8  # Spans.
_MOST_PIECES = 1000
# Groups lie this far apart: as a share of the usual distance between two spans of one regime in the fitted
# data, and as a multiple of that between neighbouring pieces, so that noise alone parts nothing.
_ALIKE, _APART = 0.4, 1.3
# A claim is worth the claimant's lead, in nats a span, as far as that is beyond chance.
_CHANCE, _MOST_WORTH = 3.0, 12.0


def penalties(evidence: Floats, features: Floats, covariance: Floats, span: float, rate: float) -> Floats:
    """The nats [block, regime] that a block pays for joining a regime which unlike bouts have claimed.

    `features` [block, feature] scatter within a regime by `covariance`. `span` and `rate` count blocks.
    """
    groups = _group(chain.posterior(evidence, rate).argmax(1), features, covariance, span)
    large = np.flatnonzero(np.bincount(groups + 1)[1:] >= _LEAST_GROUP * span)
    result = np.zeros_like(evidence)
    if len(large) < 2:
        return result
    means = span * pd.DataFrame(evidence).groupby(groups).mean().loc[large].to_numpy()
    leads, leaders = means.max(1, keepdims=True) - means, means.argmax(1)
    gains = _worth(pd.DataFrame(leads).groupby(leaders).transform("max").to_numpy()) - leads
    gains[np.arange(len(large)), leaders] = _MOST_WORTH
    owners, regimes = linear_sum_assignment(gains.clip(0), maximize=True)
    owners, regimes = (part[gains[owners, regimes] > 0] for part in (owners, regimes))
    for owner, regime in zip(owners, regimes, strict=True):
        worth = _worth(means[owners, regimes] - means[owners, regime])
        result[np.ix_(groups == large[owner], regimes)] = worth / span
    return result


def _worth(lead: Floats) -> Floats:
    return (lead - _CHANCE).clip(0, _MOST_WORTH)


def _group(leaders: NDArray[np.intp], features: Floats, covariance: Floats, span: float) -> NDArray[np.intp]:
    """Each block's group, or -1 in a gap. A feature that some piece lacks would set that piece apart."""
    starts = np.flatnonzero(np.diff(leaders, prepend=-1))
    lengths = np.diff(starts, append=len(leaders))
    counts = np.round(lengths / max(_PIECE * span, len(leaders) / _MOST_PIECES)).clip(1).astype(np.intp)
    run = np.repeat(np.arange(len(starts)), lengths)
    pieces = (counts.cumsum() - counts)[run] + (np.arange(len(run)) - starts[run]) * counts[run] // lengths[
        run
    ]
    table = pd.DataFrame(features).groupby(pieces).mean().dropna(how="all")
    longest = np.argsort(-np.bincount(pieces)[table.index], kind="stable")[: 2 * _MOST_PIECES]
    table, groups = table.iloc[np.sort(longest)].dropna(axis=1), np.full(counts.sum(), -1)
    if len(table) > 1 and table.shape[1]:
        precision = np.linalg.inv(covariance[np.ix_(table.columns, table.columns)])
        points = table.to_numpy() @ np.linalg.cholesky(precision / (2 * table.shape[1]))
        chance = np.median(np.linalg.norm(np.diff(points, axis=0), axis=1))
        groups[table.index] = (
            fcluster(linkage(points, "average"), max(_ALIKE, _APART * chance), "distance") - 1
        )
    return groups[pieces]

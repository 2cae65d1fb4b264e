"""The coordinates in which parameters are reported. The prior leaves them free to turn."""

from typing import NamedTuple

import numpy as np
import torch

from crl.parameters.curves.evidence import Belief, Ensemble
from crl.parameters.curves.units import Batch
from crl.parameters.measurements import Mask
from crl.storage.encoding import Tree
from crl.validation import Floats

_LEAST_SHOWN = 0.1  # The share of a parameter's variance that the recordings must reveal.
_NUDGE = 0.3


class Axes(NamedTuple):
    """latents = center + matrix @ parameters"""

    center: Floats
    matrix: Floats
    used: Mask
    source: np.ndarray  # For each parameter, a latent that has the same edges.

    def to_tree(self) -> Tree:
        return {"center": self.center, "matrix": self.matrix, "used": self.used, "source": self.source}

    def report(self, mean: Floats, covariance: Floats) -> tuple[Floats, Floats]:
        """Unused parameters are 0 ± 1."""
        inverse = np.linalg.inv(self.matrix)
        variance = np.einsum("ij,njk,ik->ni", inverse, covariance, inverse)
        return np.where(self.used, (mean - self.center) @ inverse.T, 0), np.where(self.used, variance**0.5, 1)


@torch.no_grad()
def principal_axes(ensemble: Ensemble, member: int, batch: Batch, belief: Belief) -> Axes:
    """In the order of their effect on the curves. Only latents with the same edges are mixed."""
    rollouts, own = ensemble.rollouts, slice(member, member + 1)
    count, edges = rollouts.sizes.params, rollouts.edges(members=own)
    nudges = _NUDGE * torch.eye(count, rollouts.latents)
    draws = belief.mean[:, :, None].float() + torch.cat([nudges, -nudges])
    above, below = (
        (rollouts(draws, batch, edges, own) * batch.seen).flatten(1).double().numpy().reshape(2, count, -1)
    )
    slopes = np.nan_to_num(above - below)

    means, root = belief.mean[0, :, :count].numpy(), belief.root[0, :, :count].numpy()
    shown = np.cov(means.T, bias=True).reshape(count, count)
    covariance = shown + (root @ root.swapaxes(1, 2)).mean(0)
    patterns = edges[0].narrow(1, rollouts.sizes.tokens, count).numpy().T > 0.5
    kinds, matrix = np.unique(patterns, axis=0, return_inverse=True)[1].ravel(), np.zeros((count, count))
    for kind in set(kinds):
        block = np.ix_(kinds == kind, kinds == kind)
        factor = np.linalg.cholesky(covariance[block])
        matrix[block] = factor @ np.linalg.eigh(factor.T @ (slopes @ slopes.T)[block] @ factor)[1]

    effects, inverse = matrix.T @ slopes, np.linalg.inv(matrix)
    used = patterns.any(1) & ((inverse @ shown @ inverse.T).diagonal() > _LEAST_SHOWN)
    order = np.lexsort([-(effects**2).sum(1), ~used])
    rising = np.where(effects.sum(1) < 0, -1, 1)
    return Axes(means.mean(0), (matrix * rising)[:, order], used[order], order)

"""Moves the parameters towards zero mean and unit covariance. The prior alone does that very slowly."""

from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from crl.parameters.encoder import Encoder, Posterior

_RATE = 0.05
_NODES = 5  # With so many, the logarithm levels off at about ±log 100, which bounds a step.


def moments(posterior: Posterior) -> Tensor:
    """The mean in the first row, and the second moments below it."""
    mean = posterior.mean
    return torch.cat([mean.mean(0, keepdim=True), mean.T @ mean / len(mean) + posterior.covariance.mean(0)])


class Recentring:
    """Holds the last batch's `moments`, since the encoder cannot be changed until backward has run.

    A step remixes the parameters by S^(rate / 2) ≈ I + rate / 2 · log S, for the second moments S. An
    eigendecomposition would wait for the GPU, so log S = ∫ (I + t·(S - I))⁻¹ (S - I) dt over [0, 1] is taken
    by Gauss-Legendre quadrature.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._identity = encoder, torch.eye(encoder.sizes.params)
        self._centred = torch.cat([torch.zeros(1, encoder.sizes.params), self._identity])
        self.moments = self._centred.clone()
        nodes, weights = (torch.tensor(x, dtype=torch.float32)[:, None, None] for x in leggauss(_NODES))
        self._nodes, self._weights = (nodes + 1) / 2, weights / 2

    def apply(self) -> None:
        # Moments that are not finite move nothing.
        offsets = (self.moments - self._centred).nan_to_num(0, 0, 0)
        mean, excess = offsets[0], offsets[1:]
        inverses = torch.linalg.inv_ex(self._identity.addcmul(self._nodes, excess)).inverse
        matrix = self._identity.addmm((self._weights * inverses).sum(0), excess, alpha=_RATE / 2)
        self._encoder.remix(matrix, _RATE * mean)

    def reset(self) -> None:
        self.moments.copy_(self._centred)

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self.moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments.copy_(self._centred if state["moments"] is None else state["moments"])

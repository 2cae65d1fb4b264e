"""Moves the parameters towards zero mean and unit covariance. The prior alone does that very slowly."""

from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from crl.parameters.encoder import Encoder, Posterior

_RATE = 0.05
_MOST_RATIO = 100.0  # A variance counts as at most so many times too large or too small, which bounds a step.
_NODES = 5  # With so many, the quadrature's logarithm levels off at about that ratio.


def moments(posterior: Posterior) -> Tensor:
    """The mean in the first row, and the second moments below it."""
    mean = posterior.mean
    return torch.cat([mean.mean(0, keepdim=True), mean.T @ mean / len(mean) + posterior.covariance.mean(0)])


def _may_wait(tensor: Tensor) -> bool:
    """An eigendecomposition waits for the GPU, which a captured step cannot do."""
    return tensor.is_cpu


def _exact_power(second: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(second)
    return vectors * values.clamp(1 / _MOST_RATIO, _MOST_RATIO) ** (_RATE / 2) @ vectors.T


class Recentring:
    """Holds the last batch's `moments`, since the encoder cannot be changed until backward has run.

    A step remixes the parameters by S^(rate / 2), for the second moments S.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._identity = encoder, torch.eye(encoder.sizes.params)
        self._centred = torch.cat([torch.zeros(1, encoder.sizes.params), self._identity])
        self.moments = self._centred.clone()
        nodes, weights = (torch.tensor(x, dtype=torch.float32)[:, None, None] for x in leggauss(_NODES))
        self._nodes, self._weights = (nodes + 1) / 2, weights / 2

    def apply(self) -> None:
        # Moments that are not finite move nothing.
        mean, second = torch.where(self.moments.isfinite().all(), self.moments, self._centred).tensor_split(
            [1]
        )
        power = _exact_power(second) if _may_wait(second) else self._approximate_power(second)
        self._encoder.remix(power, _RATE * mean[0])

    def _approximate_power(self, second: Tensor) -> Tensor:
        """I + rate / 2 · log S, with log S = ∫ (I + t·(S - I))⁻¹ (S - I) dt over [0, 1] by Gauss-Legendre."""
        excess = second - self._identity
        inverses = torch.linalg.inv_ex(self._identity.addcmul(self._nodes, excess)).inverse
        return self._identity.addmm((self._weights * inverses).sum(0), excess, alpha=_RATE / 2)

    def reset(self) -> None:
        self.moments.copy_(self._centred)

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self.moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments.copy_(self._centred if state["moments"] is None else state["moments"])

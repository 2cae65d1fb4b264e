"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient covariances.

These models are small and must fit to a fraction of a percent, which is where it pays most over Adam.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _VARIANCE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.97
_STEPS_PER_BASIS = 20
_LARGEST_SIDE = 512  # Beyond it the eigenbasis costs more than it gains.


class Soap(torch.optim.Optimizer):
    """Leading axes of a weight count separate matrices. Vectors and large matrices get plain Adam."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel() > 0:
                    parameter.sub_(_direction(self.state[parameter], parameter.grad), alpha=group["lr"])


def _direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), variance=torch.zeros_like(gradient))
    step = state["step"] = state["step"] + 1
    mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM)
    rotated = gradient.ndim > 1 and max(gradient.shape[-2:]) <= _LARGEST_SIDE
    if rotated:
        _track_bases(state, gradient)
        rows, columns = state["bases"]
        gradient, mean = rows.mT @ gradient @ columns, rows.mT @ mean @ columns
    variance = state["variance"].lerp_(gradient.square(), 1 - _VARIANCE_DECAY)
    direction = mean / variance.sqrt().add_(1e-12)
    direction *= math.sqrt(1 - _VARIANCE_DECAY**step) / (1 - _MOMENTUM**step)
    return rows @ direction @ columns.mT if rotated else direction


def _track_bases(state: dict[str, Any], gradient: Tensor) -> None:
    step = state["step"]
    if step < _STEPS_PER_BASIS or step % 2 == 0:
        products = [gradient @ gradient.mT, gradient.mT @ gradient]
        for covariance, product in zip(state.setdefault("covariances", products), products, strict=True):
            covariance.lerp_(product, 1 - _COVARIANCE_DECAY)
    if step in (1, 3, 10) or step % _STEPS_PER_BASIS == 0:
        rows, columns = map(_eigenbasis, state["covariances"])
        if step > 1:  # Carry the variances over, as those of independent coordinates.
            old_rows, old_columns = state["bases"]
            moved = (rows.mT @ old_rows).square() @ state["variance"]
            state["variance"] = moved @ (old_columns.mT @ columns).square()
        state["bases"] = rows, columns


def _eigenbasis(covariance: Tensor) -> Tensor:
    trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    matrix = covariance / (trace + 1e-30) + 1e-7 * torch.eye(covariance.shape[-1], device=covariance.device)
    try:
        return torch.linalg.eigh(matrix).eigenvectors
    except torch.linalg.LinAlgError:  # In float32 LAPACK can fail on many equal eigenvalues.
        return torch.linalg.eigh(matrix.double()).eigenvectors.to(matrix)

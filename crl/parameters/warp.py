"""A nonlinear change of the parameters' coordinates."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters.encoder import Posterior
from crl.parameters.layers import gated_blocks, run

_WIDTH, _NUDGE = 32, 0.05
_LEAST_VOLUME = 0.3  # Spanned by the outputs' gradients, each of length 1.


class Warp(nn.Module):
    """It starts as the identity. Unused parameters stay 0."""

    def __init__(self, n_params: int) -> None:
        super().__init__()
        self.linear, self.head = nn.Linear(n_params, n_params), nn.Linear(_WIDTH, n_params, bias=False)
        self.trunk = nn.Sequential(nn.Linear(n_params, _WIDTH), gated_blocks(2, _WIDTH))
        nn.init.eye_(self.linear.weight), nn.init.zeros_(self.linear.bias), nn.init.zeros_(self.head.weight)

    def forward(self, params: Tensor, used: Tensor) -> Tensor:
        params = params * used
        return (self.linear(params) + run(params, self.trunk, self.head)) * used

    def folding(self, params: Tensor, used: Tensor) -> Tensor:
        """A penalty where it nearly turns space inside out, so that no parameter changes its sign there."""
        nudged = params[:, None] + F.pad(_NUDGE * torch.eye(len(used)), (0, 0, 1, 0))
        here, there = self(nudged.flatten(0, 1), used).view_as(nudged).tensor_split([1], 1)
        gradients = F.normalize(there - here + torch.diag(~used), dim=1)
        return (_LEAST_VOLUME - torch.linalg.det(gradients)).relu().square().mean()

    def posterior(self, before: Posterior, used: Tensor) -> Posterior:
        """The covariance is carried over by secants, one standard deviation to each side of the mean."""
        axes = torch.linalg.cholesky_ex(before.covariance.double()).L.float().mT
        ahead, behind = (self((before.mean[:, None] + x).flatten(0, 1), used) for x in (axes, -axes))
        secants = (ahead - behind).view_as(axes) / 2
        return Posterior(self(before.mean, used), secants.mT @ secants + torch.diag(~used))

    @torch.no_grad()
    def standardise(self, params: Tensor, used: Tensor) -> None:
        """Gives the images of `params` zero mean and unit variance."""
        spread, center = torch.std_mean(self(params, used), 0, correction=0)
        self.linear.bias.sub_(center)
        for weight in (self.linear.weight, self.linear.bias[:, None], self.head.weight):
            weight.div_(torch.where(spread > 0, spread, 1)[:, None])

"""What a recording says about its latents, and how likely it is with those integrated out.

The curve is linearised between points one standard deviation to either side of the present posterior. That
gives a better posterior in closed form, and repeating it is the encoder.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from crl.parameters.curves.network import Rollouts
from crl.parameters.curves.noise import Noise
from crl.parameters.curves.units import Batch
from crl.parameters.transitions import Sizes

_LONGEST_MOVE = 1.0  # In standard deviations of the prior. The linearisation does not hold farther.
_PACES = (1, 1, 1, 1, 0.7, 0.7, 0.5, 0.5)  # Shorter moves end any swinging.
_FIRST_SPREAD = 0.2
CANDIDATES = 24
ALL = slice(None)


class Belief(NamedTuple):
    mean: Tensor  # [member, recording, latent]
    root: Tensor  # [member, recording, latent, latent]: the covariance is root @ rootᵀ.


class Evidence(NamedTuple):
    """The leading axes are [member, recording]."""

    belief: Belief
    loss: Tensor  # The negative logarithm of the marginal likelihood, up to a constant for each value.
    distance: Tensor  # The squared Mahalanobis distance of the values, which should be near their number.
    curve: Tensor  # [..., variable, time]: what the latents alone give.
    mean: Tensor  # With the wandering,
    variance: Tensor  # and of a new measurement about it.


class Linearised(NamedTuple):
    belief: Belief
    curve: Tensor  # [member, recording, variable, time]: its mean under the belief.
    columns: Tensor  # [column, ...]: the slope along each axis, what is left over, and the bend along each.


def linearise(
    rollouts: Rollouts, belief: Belief, batch: Batch, edges: Tensor, members: slice = ALL
) -> Linearised:
    """`batch` is [member, recording], and its first axis may also be 1."""
    mean, root = belief
    count = mean.shape[2]
    draws = mean[:, :, None] + torch.cat([0 * root.mT[:, :, :1], root.mT, -root.mT], 2)
    middle, above, below = rollouts(draws.float(), batch, edges, members).split([1, count, count])
    slopes, bends = (above - below) / 2, (above + below) / 2 - middle
    curve = middle[0] + bends.sum(0)
    return Linearised(
        belief, curve, torch.cat([slopes.double(), (batch.values - curve)[None], bends.double()])
    )


def weigh(noise: Noise, linear: Linearised, batch: Batch, pace: float = 1.0) -> Evidence:
    """In `train()`, the noise leaves out the predictions, and gives the curve in their place."""
    (mean, root), curve, columns = linear
    count, weighed = mean.shape[2], noise(columns, curve, batch)
    products = weighed.products
    factor = torch.linalg.cholesky_ex(products[..., :count, :count] + root.mT @ root).L
    pull = products[..., :count, count : count + 1] - root.mT @ mean[..., None]
    inverse = torch.linalg.solve_triangular(factor, torch.eye(count, dtype=factor.dtype), upper=False)
    white, squares = inverse @ pull, products.diagonal(dim1=2, dim2=3)
    distance = squares[..., count] + mean.square().sum(2) - white.square().sum((2, 3))
    volume = factor.diagonal(dim1=2, dim2=3).log().sum(2) - root.slogdet().logabsdet
    loss = (distance + weighed.log_determinant) / 2 + volume + squares[..., count + 1 :].sum(2)

    with torch.no_grad():
        solution = inverse.mT @ white
        move = (root @ solution)[..., 0]
        move = pace * move / (move.norm(dim=2, keepdim=True) / _LONGEST_MOVE).clamp(min=1)
        better = Belief(mean + move, root @ inverse.mT)
        if noise.training:
            return Evidence(better, loss, distance, curve, curve, curve)
        slopes, bends = columns[:count], columns[count + 1 :]
        left = slopes - weighed.wander[:count]
        shift, rest = (torch.einsum("imbvt,mbi->mbvt", x, solution[..., 0]) for x in (slopes, left))
        doubt = torch.einsum("imbvt,mbji->jmbvt", left, inverse).square().sum(0)
        variance = weighed.variance + doubt + 2 * bends.square().sum(0)
    return Evidence(better, loss, distance, curve + shift, curve + weighed.wander[count] + rest, variance)


class Ensemble(nn.Module):
    candidates: Tensor  # [member, candidate, latent]: of fitted recordings. A search starts from the best.

    def __init__(self, sizes: Sizes, members: int, rules: Tensor | None = None) -> None:
        super().__init__()
        self.rollouts, self.noise = Rollouts(sizes, members, rules), Noise(1, sizes.outputs)
        self.register_buffer("candidates", torch.zeros(members, CANDIDATES, self.rollouts.latents))

    @torch.no_grad()
    def search(self, batch: Batch, members: slice) -> Linearised:
        """About each recording's posterior."""
        edges, candidates = self.rollouts.edges(members=members), self.candidates[members]
        draws = candidates[:, None].expand(-1, batch.values.shape[1], -1, -1)
        curves = self.rollouts(draws, batch, edges, members)
        nearest = ((curves - batch.values) * batch.seen).square().sum((3, 4)).nan_to_num(torch.inf).argmin(0)
        mean = draws.take_along_dim(nearest[..., None, None], 2)[:, :, 0].double()
        belief = Belief(mean, _FIRST_SPREAD * torch.diag_embed(torch.ones_like(mean)))
        for pace in _PACES:
            linear = linearise(self.rollouts, belief, batch, edges, members)
            belief = weigh(self.noise, linear, batch, pace).belief
        return linearise(self.rollouts, belief, batch, edges, members)

    @torch.no_grad()
    def infer(self, batch: Batch, members: slice) -> Evidence:
        return weigh(self.noise, self.search(batch, members), batch)

"""What a curve leaves over: white noise, and two parts that wander, roughly and smoothly.

The wandering takes up what the parameters cannot describe. The rough part is an Ornstein-Uhlenbeck process,
whose precision is tridiagonal, and the smooth one is a sum of a few bumps. So the exact likelihood takes
time linear in the samples, however they are spaced.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpttrf, dpttrs
from torch import Tensor, nn

from crl.parameters.curves.units import Batch

_ANCHORS = 5  # In time. The logarithm of each size is linear between them.
_FINEST = 1e-3  # Of a variable's spread.
# Logarithms, for the white, the rough and the smooth part. A length is measured on the clock.
_FIRST_SIZES, _FIRST_LENGTHS = (-1.5, -2.0, -2.0), (0.0, -1.4, -1.6)
_LONGER = {False: 3.0, True: 1.4}  # By how much those may grow, in flexible and in plain noise.
_EVEN_SIZE = -3.5
_COMMON_ANCHORS, _COMMON_SHARE = 24, 0.4  # The second is the prior's spread, as a share of the noise.
_BUMPS = 10
_PACE = 3.0  # These weights have farther to go than the network's.


class Weighed(NamedTuple):
    """With N the covariance of the noise. Columns are [column, member, recording, variable, time]."""

    products: Tensor  # [member, recording, column, column]: columnsᵀ N⁻¹ columns.
    log_determinant: Tensor  # [member, recording], of N.
    wander: Tensor  # The part of each column that is taken for wandering.
    variance: Tensor  # Of a new measurement about that, [member, recording, variable, time].


class Noise(nn.Module):
    """The sizes of all parts change with the time and with the level of the curve, and largely alike.

    If they are `tied`, there is no smooth part, and the rough one keeps its length and its ratio to the
    white. It then cannot take the place of a parameter. Nor can it once `plain` is set, which drops the
    smooth part and bounds the rough one's length.
    """

    def __init__(self, members: int, variables: int, tied: bool = False) -> None:
        super().__init__()
        # The first row is common to the three parts, and the others say how each differs.
        self.shape, self.tied = (members, 1, variables, 1 if tied else 4, _ANCHORS + 3), tied
        self.plain = tied
        self.weights = nn.Parameter(torch.zeros(self.shape).flatten())
        # What all recordings have in common at each time, such as a weighing day on which the scale was off.
        self.common = nn.Parameter(torch.zeros(0 if tied else variables * _COMMON_ANCHORS))

    @classmethod
    def even(cls, variables: int) -> "Noise":
        """Small and of one size throughout, so that a posterior's mean is close to the least-squares fit."""
        noise = cls(1, variables, tied=True).requires_grad_(False).eval()
        noise.weights.view(noise.shape)[..., _ANCHORS + 1] = (_EVEN_SIZE - _FIRST_SIZES[0]) / _PACE
        return noise

    def decay(self) -> Tensor:
        """[member]: the negative log-density of the weights under their prior."""
        course, slope, size, length = (_PACE * self.weights.view(self.shape)).split([_ANCHORS, 1, 1, 1], 4)
        common = (_PACE * self.common).square().sum() / 2
        stiffness = 4 if self.tied else 2
        parts = (
            stiffness * course.diff(),
            course.mean(4, keepdim=True),
            2 * slope,
            size[:, :, :, 1:] / 2,
            length,
        )
        return torch.stack([part.square().flatten(1).sum(1) for part in parts]).sum(0) / 2 + common

    def forward(self, columns: Tensor, level: Tensor, batch: Batch) -> Weighed:
        """The middle column is what the curve leaves over."""
        weights = _PACE * self.weights.view(self.shape).double()
        weights = (
            weights.expand(-1, -1, -1, 3, -1) if self.tied else weights[:, :, :, :1] + weights[:, :, :, 1:]
        )
        course, slope, size, length = weights.split([_ANCHORS, 1, 1, 1], 4)
        clock = batch.clock[:, :, None]
        logs = course @ _hats(clock, _ANCHORS) + size + slope * level.detach().clamp(-3, 3)[..., None, :]
        white, rough, smooth = (logs.clamp(-12, 4) + torch.tensor(_FIRST_SIZES)[:, None]).exp().unbind(3)
        lengths = (length * (not self.tied)).clamp(-4, _LONGER[self.plain]) + torch.tensor(_FIRST_LENGTHS)[
            :, None
        ]
        _, memory, width = lengths.exp().unbind(3)
        white = white.square() + _FINEST**2
        if self.plain:
            solved, *rest = _solve_rough(columns, white, rough, memory, batch)
            return Weighed(torch.einsum("imbvt,jmbvt->mbij", columns, solved), *rest)

        anchors = _PACE * self.common.view(-1, 1, _COMMON_ANCHORS).double()
        size = _COMMON_SHARE * (white + rough.square() + smooth.square() / 10).sqrt()
        common = size * (anchors @ _hats(clock, _COMMON_ANCHORS))[..., 0, :]
        shift = common * (torch.arange(len(columns)) == len(columns) // 2).view(-1, 1, 1, 1, 1)
        columns = columns - shift
        centres = torch.linspace(-0.1, 1.1, _BUMPS).view(-1, 1, 1, 1, 1)
        bumps = (-((clock.clamp(max=1.1) - centres) / (width + 0.1)).square()).softmax(0).sqrt() * smooth
        solved, log_determinant, taken, variance = _solve_rough(
            torch.cat([bumps, columns]), white, rough, memory, batch
        )
        # Woodbury's identity, for each variable.
        overlaps = torch.einsum("imbvt,jmbvt->mbvij", bumps, solved)
        factor = torch.linalg.cholesky_ex(overlaps[..., :_BUMPS] + torch.eye(_BUMPS)).L
        shares = torch.linalg.solve_triangular(factor, overlaps[..., _BUMPS:], upper=False)
        products = torch.einsum("imbvt,jmbvt->mbij", columns, solved[_BUMPS:]) - (shares.mT @ shares).sum(2)
        log_determinant = log_determinant + 2 * factor.diagonal(dim1=3, dim2=4).log().sum((2, 3))
        if self.training:
            return Weighed(products, log_determinant, columns, variance)
        left = torch.linalg.solve_triangular(factor, (bumps - taken[:_BUMPS]).movedim(0, 3), upper=False)
        wander = shift + taken[_BUMPS:] + (shares.mT @ left).movedim(3, 0)
        return Weighed(products, log_determinant, wander, variance + left.square().sum(3))


def _hats(clock: Tensor, count: int) -> Tensor:
    """[..., anchor, time]: the weights that interpolate linearly between evenly spaced anchors."""
    places = (count - 1) * clock.clamp(max=1)[..., None, :]
    return (1 - (places - torch.arange(count)[:, None]).abs()).clamp(min=0)


def _solve_rough(
    columns: Tensor, white: Tensor, rough: Tensor, memory: Tensor, batch: Batch
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """N⁻¹ columns, and then the other fields of `Weighed`, without the smooth part."""
    # The clock falls at the first sample and at padding, which are then as good as far away.
    gaps = batch.clock.diff(prepend=batch.clock[..., :1] + 1)[:, :, None]
    gaps = torch.where(gaps < 0, 1e6, gaps + 1e-7) / memory
    kept, fresh, precision = (-gaps).exp(), -torch.expm1(-2 * gaps), batch.seen / white
    diagonal = 1 / fresh + (kept.square() / fresh).roll(-1, 3) + precision * rough.square()
    below = (-kept / fresh).expand_as(diagonal)
    solved, log_pivots, variance = _Tridiagonal.apply(diagonal, below, columns * (precision * rough))
    taken, log_determinant = rough * solved, (log_pivots + fresh.log() + batch.seen * white.log()).sum((2, 3))
    return precision * (columns - taken), log_determinant, taken, white + rough.square() * variance


class _Tridiagonal(torch.autograd.Function):
    """Solves all series as one system, in which the entry `below` each one's first row is 0.

    It also returns the logarithms of the pivots, of which only each series' sum may be used, and the
    diagonal of the inverse, which has no gradient.
    """

    @staticmethod
    def forward(ctx: Any, diagonal: Tensor, below: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        main, off = diagonal.numpy().ravel(), below.numpy().ravel()[1:]
        ctx.factors = pivots, ratios = dpttrf(main, off)[:2]
        inverse = 1 / (pivots + dpttrf(main[::-1], off[::-1])[0][::-1] - main)
        solved = _solve(ctx.factors, columns)
        logs, variance, beside = (
            torch.from_numpy(x).view(diagonal.shape)
            for x in (np.log(pivots), inverse, np.append(0, -ratios * inverse[1:]))
        )
        ctx.save_for_backward(solved, variance, beside)
        ctx.mark_non_differentiable(variance)
        return solved, logs, variance

    @staticmethod
    def backward(ctx: Any, solved_grad: Tensor, logs_grad: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        solved, variance, beside = ctx.saved_tensors
        back = _solve(ctx.factors, solved_grad)
        crossed = (back[..., 1:] * solved[..., :-1] + back[..., :-1] * solved[..., 1:]).sum(0)
        below_grad = 2 * logs_grad * beside - nn.functional.pad(crossed, (1, 0))
        return logs_grad * variance - (back * solved).sum(0), below_grad, back


def _solve(factors: tuple[np.ndarray, np.ndarray], columns: Tensor) -> Tensor:
    solved = dpttrs(*factors, columns.reshape(len(columns), -1).numpy().T)[0]
    return torch.from_numpy(solved.T).view(columns.shape)

"""Invertible maps with analytic log-determinants, on [feature, sample]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.mechanisms import old_pickles

_KNOTS = 3
_FIRST_WIDTH, _LEAST_WIDTH = 0.5, 0.01  # A sharp kink's log-slope would give its place no gradient.


class MonotoneSpline(nn.Module):
    """A rising map of each feature: straight pieces, joined by rounded kinks. It starts as the identity."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.log_slopes = nn.Parameter(torch.zeros(features * (_KNOTS + 1)))
        self.knots = nn.Parameter(torch.linspace(-1.5, 1.5, _KNOTS).repeat(features))
        self.log_widths = nn.Parameter(torch.full((features,), math.log(_FIRST_WIDTH)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values, which keep 0 in place, and each sample's log-determinant."""
        slopes = self.log_slopes.view(-1, 1, _KNOTS + 1).exp()
        # In order, so that the slope is a weighted mean of positive ones.
        knots = self.knots.view(-1, _KNOTS, 1).sort(1).values
        widths = (self.log_widths.exp() + _LEAST_WIDTH)[:, None, None]
        first, changes, past = slopes[:, 0, :1], slopes.diff(), (x[:, None] - knots) / widths
        kinks = changes * widths
        y = first * x + (kinks @ F.softplus(past) - kinks @ F.softplus(-knots / widths))[:, 0]
        return y, (first + (changes @ past.sigmoid())[:, 0]).log().sum(0)


class Flow(nn.Module):
    """The invertible encoder: rounds of a linear map and a `MonotoneSpline`, from a random rotation."""

    def __init__(self, features: int, rounds: int) -> None:
        super().__init__()
        weights = torch.eye(features).repeat(rounds, 1, 1)
        weights[0] = torch.linalg.qr(torch.randn(features, features)).Q
        self.weights, self.biases = nn.Parameter(weights), nn.Parameter(torch.zeros(rounds * features))
        # The attribute's name is a key of saved files.
        self.bends = nn.ModuleList(MonotoneSpline(features) for _ in range(rounds))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the latents, and what each sample adds to their negative log-likelihood."""
        cost = -torch.linalg.slogdet(self.weights).logabsdet.sum()
        for weight, bias, spline in zip(
            self.weights, self.biases.view(-1, len(x), 1), self.bends, strict=True
        ):
            x, log_determinant = spline(torch.addmm(bias, weight, x))
            cost = cost - log_determinant
        return x, cost


class Identity(nn.Module):
    """The encoder whose latents are the columns."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, torch.zeros_like(x[0])


__getattr__ = old_pickles.renamed_classes(__name__)

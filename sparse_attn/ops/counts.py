"""Path counts that neither overflow nor lose a path, at any depth.

The counts grow exponentially with the depth. For the losses only their sum matters, so it is kept with an
exponent of its own. The matrix cannot share that exponent: its small entries would underflow to zero.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

PLAIN_BITS = 90  # Counts that stay below 2^90 need no exponent.
STEEPEST_BITS = 30  # Beyond 2^30, a count has the gradient of 2^30·log(count).
_TOTAL_BITS = 60  # A sum below 2^60 leaves float32 room for another layer, and for its gradients.
_MATRIX_BITS = 32  # The room for another layer above the matrix's largest finite entry.


class Totals(NamedTuple):
    """The number of paths in each sequence is count·2^exponent. Both are [B]."""

    counts: Tensor
    exponent: Tensor | None

    def loss(self) -> Tensor:
        """The mean count. Its gradient stays small enough to be squared, as Adam does."""
        fixed, largest = self.counts.detach(), torch.finfo(self.counts.dtype).max
        unit = fixed.new_ones(()) if self.exponent is None else self.exponent.exp2().clamp(max=largest)
        slope = torch.minimum(unit, 2.0**STEEPEST_BITS / fixed)
        return batch_mean(fixed * unit + slope * (self.counts - fixed))

    def log_loss(self) -> Tensor:
        """The mean logarithm. A sequence of nothing but padding has no path, and adds 0."""
        logarithms = torch.where(self.counts > 0, self.counts, 1).log()
        return batch_mean(logarithms if self.exponent is None else logarithms + math.log(2) * self.exponent)


class Counts(NamedTuple):
    """The paths that reach each token, as the operator's `paths` takes them.

    Column 0 of `values` [B, N, 1 + R] counts them all, in units of 2^exponent. The other columns are the
    matrix, if there is one, in units of 2^32. Those that have overflowed stay at their ceiling.
    """

    values: Tensor
    exponent: Tensor | None  # [B, 1, 1], or None where nothing can overflow.

    @staticmethod
    def start(like: Tensor, batch: int, tokens: int, matrix: bool, deep: bool = True) -> "Counts":
        """One path from each token to itself, in the dtype and on the device of `like`."""
        values = like.new_ones(tokens, 1)
        if matrix:
            values = torch.cat([values, values[:, 0].diag() * 2.0**-_MATRIX_BITS], 1)
        return Counts(values.expand(batch, -1, -1), like.new_zeros(batch, 1, 1) if deep else None)

    def holding(self, values: Tensor) -> "Counts":
        """Not `_replace`, whose result torch 2.11 cannot hand out of compiled code."""
        return Counts(values, self.exponent)

    def widened(self, left: int, right: int) -> "Counts":
        """Adds columns to the matrix, for other tokens."""
        if self.values.shape[2] == 1:
            return self
        total, matrix = self.values[..., :1], self.values[..., 1:]
        return self.holding(torch.cat([total, F.pad(matrix, (left, right))], 2))

    def followed_by(self, other: "Counts") -> "Counts":
        """The counts of both sets of tokens."""
        assert self.exponent is not None
        assert other.exponent is not None
        exponent = torch.maximum(self.exponent, other.exponent)
        return Counts(torch.cat([self._in_units(exponent), other._in_units(exponent)], 1), exponent)

    def plus(self, arriving: "Counts") -> "Counts":
        """Adds the paths through a layer to those that pass it by."""
        if self.exponent is None or arriving.exponent is None:
            return Counts(self.values + arriving.values, None)
        if arriving.exponent is self.exponent:
            summed = self.holding(self.values + arriving.values)
        else:
            # Where nothing arrives, a far larger unit would only round away what is here.
            theirs = torch.where(arriving._sums() > 0, arriving.exponent, self.exponent)
            exponent = torch.maximum(self.exponent, theirs)
            values = self._in_units(exponent) + Counts(arriving.values, theirs)._in_units(exponent)
            summed = Counts(values, exponent)
        assert summed.exponent is not None
        exponent = summed.exponent + (summed._sums().log2().ceil() - _TOTAL_BITS).clamp(min=0)
        ceiling = 2.0 ** (math.frexp(torch.finfo(self.values.dtype).max)[1] - _MATRIX_BITS)
        values = summed._in_units(exponent)
        return Counts(values if values.shape[2] == 1 else values.clamp(max=ceiling), exponent)

    def totals(self, dtype: torch.dtype | None = None) -> Totals:
        counts = (self.values if self.values.shape[2] == 1 else self.values[..., :1]).sum((1, 2))
        return Totals(counts.to(dtype), None if self.exponent is None else self.exponent.flatten().to(dtype))

    def matrix(self) -> Tensor:
        return self.values[..., 1:] * 2.0**_MATRIX_BITS

    def _sums(self) -> Tensor:
        return self.values.detach()[..., :1].sum(1, keepdim=True)

    def _in_units(self, exponent: Tensor) -> Tensor:
        """Dividing by a power of two is exact."""
        assert self.exponent is not None
        factor, columns = (self.exponent - exponent).exp2(), self.values.shape[2]
        return self.values * (factor if columns == 1 else F.pad(factor, (0, columns - 1), value=1.0))


def batch_mean(values: Tensor) -> Tensor:
    """It is 0 for an empty batch, and the sum cannot overflow."""
    return (values / max(values.shape[0], 1)).sum()

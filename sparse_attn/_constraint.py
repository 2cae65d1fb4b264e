"""The dual multiplier that trades sparsity against the other losses."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from sparse_attn._buffers import NumberAssignment
from sparse_attn._distributed import mean_over_ranks
from sparse_attn.ops import checks

_SPIKE = 100


class LossConstraint(NumberAssignment):
    """Minimises a path loss subject to `other_losses <= target`, through a multiplier λ (GECO).

    A call returns `path_loss + λ·(other_losses - target)`. In `train()` it then raises λ if the other
    losses have been above the target, and lowers it if they have been below.

    The update uses the relative violation (other - target) / |target|. That has no units, and it is linear,
    so λ settles where the mean loss meets the target, however small and noisy the batches are. A spike of
    over 100 times the target counts as the bounded violation 2·(other - target) / (|other| + |target|), so
    that it cannot hijack λ.

    The state and the result are float32 or better, whatever the model is cast to and whatever the losses are.
    In half precision a step of log λ would round to nothing, and λ itself can overflow.

    Args:
        target: The level that the other losses must reach. It is a buffer, and may be assigned a number.
        rate: A call changes log λ by `rate` times the averaged violation, and by at most twice `rate`.
        smoothing: The weight of the past in the violation's moving average.
        multiplier: λ at the start. A large value lets the model fit before it is pruned.
        limits: The range within which λ stays, so that it can come back quickly.
        synchronize: In `train()` under torch.distributed, averages both losses over the ranks, so that all
            have the same λ and the same loss. Every rank must then make the call.
        robust: Uses the bounded violation in every call. It is then the typical batch that meets the
            target, and the mean lies above it by as much as the batches are noisy.
    """

    robust: bool = True  # In pickles of release 0.1.
    target: Tensor
    log_multiplier: Tensor
    violation: Tensor

    def __init__(
        self,
        target: float | Tensor,
        *,
        rate: float = 0.02,
        smoothing: float = 0.9,
        multiplier: float = 1e3,
        limits: tuple[float, float] = (1e-4, 1e8),
        synchronize: bool = True,
        robust: bool = False,
    ) -> None:
        super().__init__()
        checks.check_flags(synchronize=synchronize, robust=robust)
        self.synchronize, self.robust = synchronize, robust
        self.rate = checks.check_number("rate", rate, 0)
        self.smoothing = checks.check_number("smoothing", smoothing, 0, 1 - 1e-6)
        low, high = (checks.check_number("limits", limit, 1e-30, 1e30) for limit in limits)
        if low > high:
            raise ValueError(f"limits must be (lowest, highest), but is {limits}")
        self.limits = (low, high)
        number = target.item() if isinstance(target, Tensor) and target.numel() == 1 else target
        start = math.log(checks.check_number("multiplier", multiplier, low, high))
        level = checks.check_number("target", number, -1e38, 1e38)
        for name, value in (("target", level), ("violation", 0.0), ("log_multiplier", start)):
            self.register_buffer(name, torch.tensor(value, dtype=_wide(torch.get_default_dtype())))

    @property
    def multiplier(self) -> Tensor:
        """The current λ."""
        return self.log_multiplier.exp()

    def forward(self, path_loss: Tensor, other_losses: Tensor) -> Tensor:
        for name, loss in (("path_loss", path_loss), ("other_losses", other_losses)):
            checks.check_tensor(name, loss, checks.FLOATS)
            if loss.ndim != 0:
                raise ValueError(f"{name} must be a scalar, but has shape {list(loss.shape)}. Take its mean")
        path_loss, other_losses = _widened(path_loss), _widened(other_losses)
        if self.training and self.synchronize:
            path_loss, other_losses = mean_over_ranks(path_loss), mean_over_ranks(other_losses)
        loss = path_loss + self.multiplier * (other_losses - self.target)
        if self.training:
            self._update(other_losses.detach())
        return loss

    def _update(self, other: Tensor) -> None:
        size, level = other.abs(), self.target.abs()
        if not self.robust:
            size = torch.where(size > _SPIKE * level, size, level)
        size = (size + level).clamp(min=torch.finfo(self.target.dtype).tiny)
        average = self.smoothing * self.violation + (1 - self.smoothing) * 2 * (other - self.target) / size
        step = self.rate * (average if self.robust else average.clamp(-2, 2))
        stepped = (self.log_multiplier + step).clamp(*map(math.log, self.limits))
        # A step with a NaN or infinite loss leaves the state as it was.
        self.violation.copy_(torch.where(average.isfinite(), average, self.violation))
        self.log_multiplier.copy_(torch.where(average.isfinite(), stepped, self.log_multiplier))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `.to()` and its kin to any device, but not into half precision."""

        def convert(state: Tensor) -> Tensor:
            result = fn(state)
            return result if result.dtype == _wide(result.dtype) else state.to(result.device, torch.float32)

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """With `assign=True` the buffers take the checkpoint's dtype."""
        super()._load_from_state_dict(*arguments)
        self._apply(_widened)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may hold the state in half precision."""
        super().__setstate__(state)
        self._apply(_widened)

    def extra_repr(self) -> str:
        return f"target={self.target.item():g}, multiplier={self.multiplier.item():g}"


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == _wide(x.dtype) else x.float()

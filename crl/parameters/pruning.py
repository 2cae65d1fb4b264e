"""Minimises the paths, while the other losses stay within a bound."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crl.training import Figures
from crl.training.job import Job
from sparse_attn import LossConstraint

_LEVEL_RATE = 0.03  # The level is a mean over about 30 batches, since that of one is noisy.


class Pruner:
    """Equation 10. The target is `slack` times the level that the other losses had when pruning began."""

    def __init__(self, job: Job, slack: float, settings: Callable[[float], dict[str, Any]]) -> None:
        """`settings` gives those of the constraint, from that level."""
        self.job, self.slack, self.settings = job, slack, settings
        self.level = torch.full((), math.nan, dtype=torch.float64)
        self.constraint: LossConstraint | None = None

    def begin(self) -> bool:
        """Sets the target, if it has none yet. That takes one finite loss, so it returns whether it could."""
        if self.constraint is None and not self.level.isnan():
            self._constrain()
        return self.constraint is not None

    def __call__(self, path_loss: Tensor, other: Tensor, pruning: bool) -> Tensor:
        if not pruning:
            self._follow(self.job.ranks.mean(other.detach()).double())
            return other
        assert self.constraint is not None
        # Dividing by λ leaves the gradient's direction alone, and keeps its size steady.
        multiplier = self.constraint.multiplier
        return self.constraint(path_loss, other) / multiplier

    def _follow(self, value: Tensor) -> None:
        """A geometric moving average, which starts at the first finite value and passes over the others."""
        value = value.nan_to_num(math.nan, math.nan, math.nan)
        moved = self.level * (value / self.level) ** _LEVEL_RATE
        # Where one of the two is NaN, fmax is the other.
        torch.where(moved.isnan(), self.level.fmax(value), moved, out=self.level)

    def _constrain(self) -> LossConstraint:
        level = self.level.item()
        settings = {**self.settings(level), "synchronize": self.job.ranks.count > 1}
        self.constraint = LossConstraint(self.slack * level, **settings)
        return self.constraint

    def state_dict(self) -> dict[str, Any]:
        return {"level": self.level.item(), "constraint": self.constraint and self.constraint.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level.fill_(state["level"])
        if state["constraint"] is not None:
            self._constrain().load_state_dict(state["constraint"])

    def figures(self) -> Figures:
        return {} if self.constraint is None else {"multiplier": self.constraint.multiplier.item()}

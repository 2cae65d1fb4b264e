"""One training step: a batch, its loss and gradient, and the optimiser's move."""

import math
from collections.abc import Hashable

import torch
from torch import nn

from crl.training.job import Job
from crl.training.phase import Anneal, Loss
from crl.training.soap import Soap


class Step:
    """Takes the steps of one phase. It waits for the device only where the optimiser renews its eigenbases.

    Args:
        loss: Draws a batch and returns its loss, given the stage. On a GPU it is captured once a stage, so it
            must only compute: with fixed shapes, reading no value, and keeping its state in place.
        anneal: Runs before each step, and gets the fraction of the phase done. It fills the tensors that
            follow a schedule, and returns the stage, which is all that `loss` may branch on.
    """

    def __init__(self, module: nn.Module, loss: Loss, anneal: Anneal | None, job: Job) -> None:
        self._module, self._anneal, self._job = module, anneal, job
        self._loss = job.ranks.distribute(module, loss)
        self._stage: Hashable = None
        self.reset()

    def reset(self) -> None:
        """Starts again with a new optimiser."""
        self._job.graphs.clear()
        self._module.zero_grad()
        self.optimizer = Soap(self._module.parameters())
        # Of all losses and gradient norms. In float64 it is finite exactly if each of them was.
        self._total = torch.zeros((), dtype=torch.float64)

    def take(self, fraction: float, rate: float) -> bool:
        """Returns False if it finds that this step, or an earlier one, was not finite."""
        graphs = self._job.graphs
        if not self._module.training:
            self._module.train()
        if self._anneal and (stage := self._anneal(fraction)) != self._stage:
            graphs.clear()  # The new stage may train other parameters, for which the optimiser makes room.
            self._stage = stage
        graphs.run(self._compute_gradient)
        if self.optimizer.renewal_is_next and not self.all_finite():
            return False
        self.optimizer.step(rate, graphs.run)
        return True

    def all_finite(self) -> bool:
        """Whether every loss and gradient since `reset` was finite, on all ranks. It waits for the device."""
        return math.isfinite(self._job.ranks.mean(self._total).item())

    def _compute_gradient(self) -> None:
        try:
            loss = self._loss(self._stage)
            loss.backward()
            gradient = self.optimizer.collect()
        except RuntimeError:
            self._module.zero_grad()  # Those of a failed capture were never computed.
            raise
        norm = gradient.norm()
        self._total.add_(loss.detach()).add_(norm)
        gradient.div_(norm.clamp_(min=1))

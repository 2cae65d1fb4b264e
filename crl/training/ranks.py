"""Shares a fit among the processes of torch.distributed."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from crl.training.devices import generators
from crl.training.phase import Callback, Figures, Loss


class Ranks(Callback):
    """With one rank, which is the default, nothing is exchanged."""

    def __init__(self, distributed: bool = False) -> None:
        if distributed and not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "distributed=True needs torch.distributed.init_process_group, as under torchrun."
            )
        self.count = dist.get_world_size() if distributed else 1
        self.is_first = not distributed or dist.get_rank() == 0

    def share(self, count: int) -> int:
        """This rank's part of a batch."""
        return math.ceil(count / self.count)

    def mean(self, values: Tensor) -> Tensor:
        """The same bits on every rank, for values that need no gradient."""
        if self.count == 1:
            return values
        total = values.detach().clone()
        dist.all_reduce(total)
        return total / self.count

    def distribute(self, module: nn.Module, loss: Loss) -> Loss:
        """A loss for which each rank draws its own batch, and whose gradient is the mean of theirs."""
        if self.count == 1:
            return loss
        # The losses keep the buffers alike, and some phases leave a part of the module out.
        return DistributedDataParallel(
            _Objective(module, loss), broadcast_buffers=False, find_unused_parameters=True
        )

    def adjust_figures(self, figures: Figures) -> Figures:
        """Ranks that differed by a rounding must not take different turns."""
        return {**figures, "score": self.mean(torch.tensor(figures["score"], dtype=torch.float64)).item()}


class _Objective(nn.Module):
    def __init__(self, module: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, stage: Hashable) -> Tensor:
        with _own_draws():
            return self.loss(stage)


@contextmanager
def _own_draws() -> Iterator[None]:
    """Ranks draw different numbers within it, and the same ones outside."""
    seed = int(torch.randint(2**62, ())) + dist.get_rank()
    states = [(generator, generator.get_state()) for generator in generators()]
    for generator, _ in states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)

"""What the layers and losses need to know of torch.distributed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def mean_over_ranks(values: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The same bits on every rank, with this rank's gradient: DistributedDataParallel averages those."""
    if not (dist.is_available() and dist.is_initialized()):
        return values
    total = values.detach().clone()
    dist.all_reduce(total, group=group)
    return _Revalued.apply(values, total / dist.get_world_size(group))


class _Revalued(torch.autograd.Function):
    """Adding `values - values.detach()` would lose the gradient of a path count that has overflowed."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shown: Tensor) -> Tensor:
        return shown.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None

"""What the layers and losses need to know of torch.distributed."""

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
    return total / dist.get_world_size(group) + (values - values.detach()).nan_to_num()

"""Settings that are annealed during training."""

import numbers
from typing import Any

import torch
from torch import nn

from sparse_attn.ops.checks import check_number


class NumberAssignment(nn.Module):
    """Assigning a number to a buffer or parameter fills it in place.

    The setting then travels with checkpoints and devices, and changing it causes no recompilation.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, numbers.Real) and isinstance(current := getattr(self, name, None), torch.Tensor):
            limit = torch.finfo(current.dtype).max
            current.detach().fill_(max(-limit, min(check_number(name, value, -torch.inf, torch.inf), limit)))
        else:
            super().__setattr__(name, value)

"""What the CPU kernels that stand in for plain layers share: when they may, and their way back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.backends.cpu import extension
from sparse_attn.backends.modes import transform, unobserved


def can_fuse(x: Tensor) -> bool:
    """Whether the CPU's float32 kernels may take the place of plain layers on `x` now."""
    if extension.PROBLEM or not unobserved(x) or torch._C._is_any_autocast_enabled() or transform():
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def differentiate(
    function: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    """The backward pass of a kernel, through its reference `function`, which returns a tuple."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that a tensor that is passed twice gets each share once.
        inputs = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        pairs = [pair for pair in zip(function(*inputs), upstream, strict=True) if pair[0].requires_grad]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    results, given = zip(*pairs, strict=True)
    grads = iter(torch.autograd.grad(results, wanted, given, create_graph=again))
    return [next(grads) if need else None for need in needed]

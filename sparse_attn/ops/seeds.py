"""Takes a call's seed from torch's generator."""

import torch
import torch._functorch.config
from torch import Tensor
from torch.fx import traceback
from torch.utils.checkpoint import checkpoint

from sparse_attn.backends.modes import constant_when_compiled


def draw_seed(device: torch.device) -> Tensor:
    """Draws outside the kernel: torch.compile would merge identical calls of an op that draws."""
    if torch.compiler.is_dynamo_compiling() and _has_memory_budget():
        # To meet a budget, the compiler may repeat any operation in backward. It restores the generator
        # only for those within a checkpoint, so any other draw would give backward different edges.
        return checkpoint(_draw_intact, device, use_reentrant=False)
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device)


def _draw_intact(device: torch.device) -> Tensor:
    """Inductor would replace `randint` by operations of its own, which lose the checkpoint's mark."""
    return torch.ops.aten.random.default(torch.empty((), dtype=torch.int64, device=device))


@constant_when_compiled
def _has_memory_budget() -> bool:
    annotations = traceback.get_current_meta().get("custom", {})
    return torch._functorch.config.activation_memory_budget < 1 or any("budget" in key for key in annotations)

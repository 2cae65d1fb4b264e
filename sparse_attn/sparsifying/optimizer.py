"""Adam for weights of any size and precision."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_LEAST_SIZE = 0.02
_ADAPTER_SIZE = 1.0  # LoRA starts at zero, and its product moves far less than its factors.


class Optimizer:
    """`rate` is a share of each weight's root mean square, so that one rate suits GPT-2 and BERT."""

    def __init__(self, weights: Mapping[str, Tensor], rate: float) -> None:
        self.weights = list(weights.values())
        # In half precision a step would round to nothing.
        self.wide = [w.detach().to(torch.promote_types(w.dtype, torch.float32)) for w in self.weights]
        groups = [
            {"params": [wide], "full_rate": rate * _size(name, wide)}
            for name, wide in zip(weights, self.wide, strict=True)
        ]
        self.adam = torch.optim.Adam(
            groups or [{"params": [], "full_rate": 0}], betas=(0.9, 0.99), fused=True
        )

    @torch.no_grad()
    def step(self, gradients: tuple[Tensor | None, ...], share: float) -> None:
        """At this share of the full rate. It passes over gradients that are not finite."""
        for wide, gradient in zip(self.wide, gradients, strict=True):
            # The fused step needs the weight's own layout.
            same = gradient is None or (gradient.dtype, gradient.stride()) == (wide.dtype, wide.stride())
            wide.grad = gradient if same or gradient is None else torch.empty_like(wide).copy_(gradient)
        for group in self.adam.param_groups:
            group["lr"] = share * group["full_rate"]
        if torch.nn.utils.get_total_norm([w.grad for w in self.wide if w.grad is not None]).isfinite():
            self.adam.step()
        self.adam.zero_grad()
        for weight, wide in zip(self.weights, self.wide, strict=True):
            if weight.dtype != wide.dtype:
                weight.copy_(wide)

    def state_dict(self) -> dict[str, Any]:
        return self.adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state)


def _size(name: str, weight: Tensor) -> float:
    return _ADAPTER_SIZE if "lora_" in name else max(weight.square().mean().sqrt().item(), _LEAST_SIZE)

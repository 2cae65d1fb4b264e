"""What the encoder and the decoders are made of. `run` takes several layers in one fused call."""

from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.ops import rowwise
from sparse_attn.ops.rowwise import Step

_GATE_GAIN = 4.0  # Steep gates learn switches and collisions many times faster than SiLU units do.


class TokenLinear(nn.Module):
    """A linear map of its own for each token, on [token, batch, feature]. All start alike."""

    def __init__(self, tokens: int, n_in: int, n_out: int, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain * max(n_in, 1) ** -0.5
        self.weight = nn.Parameter(torch.empty(n_in, n_out).uniform_(-bound, bound).repeat(tokens, 1, 1))
        self.bias = nn.Parameter(torch.zeros(tokens * n_out))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(len(x), 1, self.weight.shape[2]), x, self.weight)


class GatedBlock(nn.Module):
    """A residual gated linear unit. Given `tokens`, each token has weights of its own."""

    def __init__(self, width: int, tokens: int | None = None) -> None:
        super().__init__()
        self.expand, self.reduce = (
            nn.Linear(width, n_out) if tokens is None else TokenLinear(tokens, width, n_out)
            for n_out in (2 * width, width)
        )


def gated_blocks(count: int, width: int, tokens: int | None = None) -> nn.Sequential:
    return nn.Sequential(*(GatedBlock(width, tokens) for _ in range(count)))


def run(x: Tensor, *layers: nn.Module) -> Tensor:
    """On [batch, feature] for shared weights, and [token, batch, feature] for each token's own."""
    steps = [step for layer in layers for step in steps_of(layer)]
    return rowwise.apply(x, steps) if x.ndim == 3 else rowwise.apply(x[None], steps).squeeze(0)


def steps_of(layer: Any, skip: int = 0) -> list[Step]:
    if isinstance(layer, nn.Sequential):
        return [step for part in layer for step in steps_of(part)]
    if isinstance(layer, GatedBlock):
        gate = Step("gate", layer.expand.weight.shape[1], 0, _GATE_GAIN)
        return [*steps_of(layer.expand), gate, *steps_of(layer.reduce, skip=3)]
    weight = layer.weight
    kind, width = ("linear", weight.shape[2]) if weight.ndim == 3 else ("transposed", weight.shape[0])
    return [Step(kind, width, skip, 0.0, weight, layer.bias)]

"""What the encoder and the decoders are made of."""

import torch
from torch import Tensor, nn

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

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.expand(x).chunk(2, -1)
        return x + self.reduce(value * torch.sigmoid(_GATE_GAIN * gate))


def gated_blocks(count: int, width: int, tokens: int | None = None) -> nn.Sequential:
    return nn.Sequential(*(GatedBlock(width, tokens) for _ in range(count)))

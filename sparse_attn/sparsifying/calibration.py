"""Finds each head's margin: how far below the best score of its row a key may lie, and keep its edge.

For a ladder of margins it estimates the edges that a head would keep, and the divergence that it would cause.
All heads then pay one price for an edge.
"""

import math

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends import masking, reference

# In units of the softmax's score. The last is as good as open.
_LADDER = torch.cat([torch.logspace(-2, 2.5, 90, device="cpu"), torch.full((1,), 1e4, device="cpu")])
_MOST_PAIRS = 2**23  # Of a call. Beyond, evenly spaced rows stand for the others.


class Curves:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}  # For each layer, divergence and edges: [2, H, rungs].
        self.scales: dict[str, float] = {}  # Of each layer's softmax.
        self.batches = 0

    @torch.no_grad()
    def observe(self, name: str, x: Operands, options: Options, out_grad: Tensor) -> None:
        """Takes a dense call, and the gradient of `Readout.probe` by its output."""
        step = max(1, math.ceil(x.q.shape[:3].numel() * x.k.shape[2] / _MOST_PAIRS))
        x, options = _every_nth_row(x.to(torch.float32), options, step)
        k, v = (tensor.repeat_interleave(x.q.shape[1] // x.k.shape[1], 1) for tensor in (x.k, x.v))
        allowed = masking.allowed_pairs(x, options).expand(*x.q.shape[:3], k.shape[2])
        weights = reference.weights(x, options, allowed)[..., : k.shape[2]]
        effects = torch.where(allowed, weights * (out_grad[:, :, ::step].float() @ v.mT), 0)
        scores = torch.where(allowed, abs(options.scale) * x.q @ k.mT, -torch.inf)
        gaps = torch.where(allowed, scores.amax(3, keepdim=True) - scores, 0)
        rungs = torch.bucketize(gaps.contiguous(), _LADDER[:-1].to(gaps))

        def within(values: Tensor) -> Tensor:
            return gaps.new_zeros(*gaps.shape[:3], len(_LADDER)).scatter_add_(3, rungs, values).cumsum(3)

        effect, mass = within(effects), within(weights)
        if options.normalize == "kept":  # What the keys leave of a row's weight belongs to add_zero_attn.
            effect = effect / (mass + (1 - mass[..., -1:]).clamp(min=0)).clamp(min=1e-30)
        divergence = (effect - effect[..., -1:]).square() / 2
        sums = step * torch.stack([divergence, within(allowed.float())]).sum((1, 3)).cpu()
        if name in self.sums and self.sums[name].shape != sums.shape:
            raise ValueError(f"The gates of {name} serve calls with different numbers of heads")
        self.sums[name] = self.sums.get(name, 0) + sums
        self.scales[name] = abs(options.scale)

    def margins(self, divergence: float) -> dict[str, Tensor]:
        """Those with the fewest edges whose estimated divergence is within this one."""
        errors, edges = torch.cat(list(self.sums.values()), 1).double()
        errors = errors.flip(1).cummax(1).values.flip(1) / self.batches  # Wider is never worse.
        low, high = -80.0, 20.0  # The logarithm of an edge's price.
        for _ in range(30):
            middle = (low + high) / 2
            rungs = (errors + math.exp(middle) * edges).argmin(1, keepdim=True)
            low, high = (middle, high) if errors.gather(1, rungs).sum() <= divergence else (low, middle)
        chosen = _LADDER[(errors + math.exp(low) * edges).argmin(1)]
        return dict(zip(self.sums, chosen.split([sums.shape[1] for sums in self.sums.values()]), strict=True))


def _every_nth_row(x: Operands, options: Options, step: int) -> tuple[Operands, Options]:
    rows = slice(None, None, step)
    mask = masking.allowed_pairs(x, options, rows)
    if x.attn_mask is not None and x.attn_mask.is_floating_point():
        mask = torch.where(mask, x.attn_mask.expand(-1, -1, x.q.shape[2], -1)[:, :, rows], -torch.inf)
    spelt_out = x._replace(q=x.q[:, :, rows], paths=None, attn_mask=mask, query_mask=None)
    return spelt_out, options._replace(is_causal=False, window_size=(-1, -1))

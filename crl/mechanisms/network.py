"""The shared encoder with the experts: the likelihood of a window."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from crl.mechanisms.experts import Experts, Prediction
from crl.mechanisms.windows import Batch


class Losses(NamedTuple):
    """Each is a mean over the windows."""

    step: Tensor  # The negative log-likelihood of the last frame, given the history.
    history: Tensor  # That of the history.
    gauge: Tensor  # Holds the latents at zero mean and unit variance, which the likelihood leaves free.
    edges: Tensor
    logits: Tensor


class Evidence(NamedTuple):
    latents: Tensor  # [latent, delay, window]
    target: Tensor  # [latent, window]
    prediction: Prediction


class Network(nn.Module):
    """`encoder` takes [feature, sample], and returns the latents and what they add to the likelihood."""

    def __init__(self, encoder: nn.Module, regimes: int, latents: int, lag: int, inputs: int) -> None:
        super().__init__()
        self.encoder, self.experts = encoder, Experts(regimes, latents, lag * latents + inputs)
        self.whitening = nn.Parameter(torch.eye(lag * latents))  # Of the history, whose prior is normal.

    def forward(self, batch: Batch, gates: str) -> Losses:
        """Routes each regime's windows to its expert. Open gates hide nothing, and so skip the attention."""
        latents, cost = self.encoder(batch.frames.flatten(1))
        latents, cost = latents.unflatten(1, batch.frames.shape[1:]), cost.view(batch.frames.shape[1], -1)
        target, log_determinant = self.experts.bend(latents[:, 0].flatten(1))
        history = _history(latents)
        sources = torch.cat([history, batch.inputs]).transpose(0, 1)
        none = cost.new_zeros(())
        read, edges, logits = (
            (sources[:, None], none, none) if gates == "open" else self.experts.reader(sources, gates)
        )
        nll = self.experts(read).negative_log_likelihood(target.view_as(latents[:, 0]).transpose(0, 1))

        whitened = self.whitening.tril() @ history.flatten(1)
        prior = whitened.square().sum(0).mean() / 2 - self.whitening.diagonal().abs().log().sum()
        moments = torch.cat([latents[:, 1].flatten(1), target]).square().mean(1)
        step = nll.sum(1).mean() + (cost[0] - log_determinant).mean()
        return Losses(step, prior + cost[1:].sum(0).mean(), moments.log().square().sum(), edges, logits)

    def predict(self, batch: Batch) -> Evidence:
        """Shows the same windows, with a regime axis of size 1, to every expert."""
        latents = self.encoder(batch.frames.flatten(1))[0].unflatten(1, batch.frames.shape[1:])
        sources = torch.cat([_history(latents), batch.inputs]).transpose(0, 1)
        read = self.experts.reader(sources.expand(len(self.experts.changes), -1, -1), "threshold")[0]
        return Evidence(latents[:, :, 0], self.experts.bend(latents[:, 0, 0])[0], self.experts(read))


def _history(latents: Tensor) -> Tensor:
    """From [latent, delay, ...] to [(delay - 1) * n_latents + latent, ...]."""
    return latents[:, 1:].transpose(0, 1).flatten(0, 1)

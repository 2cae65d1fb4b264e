"""The shared encoder with the experts: the likelihood of a window."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from crl.mechanisms import old_pickles
from crl.mechanisms.autoencoder import LEAST_NOISE, Autoencoder
from crl.mechanisms.design import Design
from crl.mechanisms.experts import Experts, Prediction
from crl.mechanisms.state_gates import DRAWS, Reading, StateGates
from crl.mechanisms.windows import Batch

# A VAE's posterior is diagonal, so its bound favours latents whose effects on a frame are orthogonal, which
# the true ones need not be. Only the step's likelihood opposes that, so the history must count little.
VAE_HISTORY_WEIGHT = 0.1
_PLAIN = Design()


class Losses(NamedTuple):
    """Each is a mean over the windows."""

    step: Tensor  # The negative log-likelihood of the last frame, given the history.
    history: Tensor  # That of the history.
    gauge: Tensor  # Holds the latents at zero mean and unit variance, which the likelihood leaves free.
    edges: Tensor
    logits: Tensor
    by_latent: Tensor  # [latent]: the experts' part of `step`.


class Evidence(NamedTuple):
    latents: Tensor  # [latent, delay, window]
    target: Tensor  # [latent, window]
    prediction: Prediction
    edges: Tensor  # Bool [regime, latent, source, window].


class Network(nn.Module):
    """`encoder` takes [feature, sample], and returns the latents and what they add to the likelihood."""

    def __init__(
        self, encoder: nn.Module, regimes: int, latents: int, lag: int, inputs: int, design: Design = _PLAIN
    ) -> None:
        super().__init__()
        self.state_gates = StateGates(regimes, latents, lag, inputs) if design.by_state else None
        terms = self.state_gates.n_terms if self.state_gates else 0
        self.encoder, self.experts = encoder, Experts(regimes, latents, lag * latents + inputs, design, terms)
        self.whitening = nn.Parameter(torch.eye(lag * latents))  # Of the history, whose prior is normal.

    def forward(
        self, batch: Batch, gates: str, by_state: bool = False, least_noise: Tensor | float = LEAST_NOISE
    ) -> Losses:
        """Routes each regime's windows to its expert.

        `gates` is the mode of the regimes' graphs or, if `by_state`, of the state's gates within them.
        `least_noise` is that of a VAE's decoder.
        """
        latents, cost = self._encode(batch.frames, least_noise)
        latents, cost = latents.unflatten(1, batch.frames.shape[1:]), cost.view(batch.frames.shape[1], -1)
        target, log_determinant = self.experts.bend(latents[:, 0].flatten(1))
        history = _history(latents)
        sources = torch.cat([history, batch.inputs]).transpose(0, 1)
        outcomes = target.view_as(latents[:, 0]).transpose(0, 1)
        if by_state:
            nll, (edges, logits) = self._step_by_state(sources, outcomes, gates), cost.new_zeros(2)
        else:
            read, edges, logits = self.experts.reader(sources, gates)
            nll = self.experts(read).negative_log_likelihood(outcomes)

        whitened = self.whitening.tril() @ history.flatten(1)
        prior = whitened.square().sum(0).mean() / 2 - self.whitening.diagonal().abs().log().sum()
        moments = torch.cat([latents[:, 1].flatten(1), target]).square().mean(1)
        step = nll.sum(1).mean() + (cost[0] - log_determinant).mean()
        gauge = moments.log().square().sum()
        return Losses(step, prior + cost[1:].sum(0).mean(), gauge, edges, logits, nll.detach().mean((0, 2)))

    def predict(self, batch: Batch, gains: Tensor | None = None) -> Evidence:
        """Shows the same windows, with a regime axis of size 1, to every expert."""
        latents = self.encoder(batch.frames.flatten(1))[0].unflatten(1, batch.frames.shape[1:])
        sources = torch.cat([_history(latents), batch.inputs]).transpose(0, 1)
        sources = sources.expand(self.experts.reader.shape[0], -1, -1)
        if self.state_gates:
            read, edges = self._read_by_state(sources, "threshold")[:2]
            prediction = self.experts(read)
        else:
            prediction = self.experts(sources[:, None], self.gains() if gains is None else gains)
            edges = (self.experts.reader.ruled_logits > 0)[..., None].expand(-1, -1, -1, sources.shape[2])
        return Evidence(latents[:, :, 0], self.experts.bend(latents[:, 0, 0])[0], prediction, edges)

    def gains(self) -> Tensor:
        """[regime, latent, source]. Fixed gates are linear, so attending once serves every window."""
        regimes, _, sources = self.experts.reader.shape
        return self.experts.reader(self.whitening.new_ones(regimes, sources, 1), "threshold")[0][..., 0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        old_pickles.add_absent(self, "state_gates")

    def _encode(self, frames: Tensor, least_noise: Tensor | float) -> tuple[Tensor, Tensor]:
        if not isinstance(self.encoder, Autoencoder):
            return self.encoder(frames.flatten(1))
        # With this much less noise, the history's reconstruction counts in full in spite of its weight.
        factor = torch.full_like(frames[0], math.sqrt(VAE_HISTORY_WEIGHT))
        factor[0].fill_(1)
        return self.encoder(frames.flatten(1), least_noise, factor.flatten())

    def _step_by_state(self, sources: Tensor, outcomes: Tensor, gates: str) -> Tensor:
        reading = self._read_by_state(sources, gates)
        prediction = self.experts(reading.features)
        if gates != "sample":
            return prediction.negative_log_likelihood(outcomes)
        return reading.marginalise(prediction.negative_log_likelihood(outcomes.tile(DRAWS)))

    def _read_by_state(self, sources: Tensor, gates: str) -> Reading:
        assert self.state_gates is not None
        reader = self.experts.reader
        return self.state_gates(sources, reader.ruled_logits > 0, reader.required, gates)


def _history(latents: Tensor) -> Tensor:
    """From [latent, delay, ...] to [(delay - 1) * n_latents + latent, ...]."""
    return latents[:, 1:].transpose(0, 1).flatten(0, 1)

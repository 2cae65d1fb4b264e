"""Gates that open and close a regime's edges from step to step, as when two bodies touch and part."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn import sparse_attention

DRAWS = 4  # Of the gates, for each window in training.

_HIDDEN = 8
_FIRST_LOGIT, _LOGIT_GAIN = 1.0, 3.0  # The gain lets logits move faster than weights.
_CERTAIN = 50.0  # A logit whose draw never varies.
_PRICE = 0.3  # Nats for each gate that is open in a step.


class Reading(NamedTuple):
    features: Tensor  # [regime, latent, feature, window]: the closed gates' terms, and then the sources.
    edges: Tensor  # Bool [regime, latent, source, window].
    opened: Tensor  # [regime, latent, window]: the gates that are open, and could have closed.
    log_probability: Tensor  # [regime, latent, window]: that of the draw.

    def marginalise(self, nll: Tensor) -> Tensor:
        """From each draw's loss [regime, latent, draw * window] to the loss with the gates summed out.

        A draw counts by how well it explains the step, so one that cuts an edge in use does not spoil the
        expert, and the gates move towards the draws that count. Straight-through gradients cannot do that: a
        contact's force is many times the noise, far beyond the reach of a linearisation.
        """
        costs, log_probability = (
            part.unflatten(2, (DRAWS, -1)) for part in (nll + _PRICE * self.opened, self.log_probability)
        )
        weights = (-costs).softmax(2).detach()
        score = (weights - 1 / DRAWS) * (log_probability - log_probability.detach())
        return (weights * costs - score).sum(2)


class StateGates(nn.Module):
    """Each latent attends to the variables, which are the latents and the inputs, with a query a step.

    The query comes from the sources in the regime's graph, so that nothing else can steer a gate. A token
    holds a variable's history in slots of its own, and a 1 that tells a value of 0 from a closed gate. A
    closed gate adds a linear term in the reader's own history, since a force depends on both bodies.
    """

    variables: Tensor  # [variable, source]: 1 where the source is one of that variable's frames.
    steady: Tensor  # Bool [latent, variable]: the gates that never close.

    def __init__(self, regimes: int, latents: int, lag: int, inputs: int) -> None:
        super().__init__()
        frames = torch.block_diag(torch.eye(latents).repeat(1, lag), torch.eye(inputs))
        self.register_buffer("variables", frames, persistent=False)
        count, sources = frames.shape
        self.register_buffer("steady", torch.eye(latents, count, dtype=torch.bool))
        self.lag, self.n_terms = lag, count * (lag + 1)
        self.first = nn.Parameter(0.3 * torch.randn(latents, _HIDDEN, sources + 1))
        self.second = nn.Parameter(torch.zeros(latents, count, _HIDDEN + sources + 1))
        self.own = nn.Parameter(torch.zeros(regimes * latents * count))

    def forward(self, sources: Tensor, graphs: Tensor, required: Tensor, gates: str) -> Reading:
        """`sources` is [regime, source, window], and the two masks broadcast to [regime, latent, source].

        With `gates="sample"`, the result holds all the windows `DRAWS` times over.
        """
        latents = len(self.second)
        visible = graphs[..., None] * sources[:, None]
        present, needed = (
            (mask.to(sources) @ self.variables.T)[..., None] > 0 for mask in (graphs, required)
        )
        free = present & ~needed & ~self.steady[..., None]
        logits = torch.where(free, self._logits(visible), torch.where(present, _CERTAIN, -_CERTAIN))
        own = visible[:, :, : self.lag * latents].unflatten(2, (self.lag, latents)).diagonal(0, 1, 3)
        own = F.pad(own.permute(0, 3, 1, 2), (0, 0, 0, 1), value=1.0)
        if gates == "sample":
            sources, logits, own = (part.tile(DRAWS) for part in (sources, logits, own))

        read, flags = self._attend(sources, logits.detach(), gates)
        terms = ((free & ~flags)[:, :, :, None] * own[:, :, None]).flatten(2, 3)
        return Reading(
            features=torch.cat([terms, graphs[..., None] * read], 2),
            edges=graphs[..., None] & (self.variables.T @ flags.to(sources) > 0),
            opened=(free & flags).sum(2),
            log_probability=F.logsigmoid(torch.where(flags, logits, -logits)).sum(2),
        )

    def _logits(self, visible: Tensor) -> Tensor:
        """[regime, latent, variable, window]."""
        visible = F.pad(visible, (0, 0, 0, 1), value=1.0)
        logits = self.second @ torch.cat([(self.first @ visible).relu(), visible], 2)
        return _FIRST_LOGIT + _LOGIT_GAIN * (logits + self.own.view(*logits.shape[:3], 1))

    def _attend(self, sources: Tensor, logits: Tensor, gates: str) -> tuple[Tensor, Tensor]:
        """The sources behind the open gates, and those gates. Both are [regime, latent, ..., window]."""
        count, width = self.variables.shape
        queries = logits.permute(0, 3, 1, 2).flatten(0, 1)[:, None]
        keys = torch.eye(count, dtype=sources.dtype, device=sources.device).expand(len(queries), 1, -1, -1)
        values = torch.cat([sources.mT.flatten(0, 1)[:, None, None] * self.variables, keys], -1)
        # With all scores 0, the softmax gives each open edge the same weight, whatever the others do.
        out = sparse_attention(
            queries,
            keys,
            values,
            scale=0.0,
            normalize="all",
            gates=gates,
            straight_through=False,
            penalty=False,
        ).out
        read, flags = (count * out[:, 0].unflatten(0, (len(sources), -1)).permute(0, 2, 3, 1)).split(
            [width, count], 2
        )
        return read, flags > 0

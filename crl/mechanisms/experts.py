"""One inverse transition for each regime, which turns a latent and its history into that step's noise."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.mechanisms import old_pickles
from crl.mechanisms.design import Design
from crl.mechanisms.flow import MonotoneSpline
from crl.training import student_t
from sparse_attn import SparseCausalAttention

DEGREES_OF_FREEDOM = 8.0  # Of the noise, which is Student's t.

_HIDDEN = 16
_GATE_SCALE = 1e4  # So large that the scores are all but 0, and every source weighs the same.
_FIRST_LOGIT, _LOGIT_GAIN = 5.0, 10.0  # The gain lets logits move faster than weights.
_SMALL_CHANGE = 0.2  # Well beyond it, a regime's change is no longer shrunk.


class Prediction(NamedTuple):
    """Each is [regime, latent, window]. The noise is (target - shift) / exp(log_scale)."""

    shift: Tensor
    log_scale: Tensor

    def negative_log_likelihood(self, target: Tensor) -> Tensor:
        """Of each latent, up to a constant."""
        noise = (target - self.shift) * (-self.log_scale).exp()
        return student_t.negative_log_likelihood(noise.square(), DEGREES_OF_FREEDOM) + self.log_scale


class EdgeGates(nn.Module):
    """Lets each latent of each regime read the sources to which it has an edge.

    A source's token holds its value in a slot of its own, and its key is that slot. A latent's query thus
    holds its edges' logits, and attention returns the history with the other slots at 0. The keys ignore
    the values: a gate that saw the data could pass it on without showing an edge.
    """

    rules: Tensor | None  # As in `Design`. They overrule the gates.

    def __init__(self, regimes: int, latents: int, sources: int, rules: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("rules", rules, persistent=False)
        self.attention = SparseCausalAttention(
            sources, 1, bias=False, batch_first=True, gate_scale=_GATE_SCALE, normalize="all"
        ).requires_grad_(False)
        self.attention.in_proj_weight.copy_(torch.eye(sources).repeat(3, 1))
        self.attention.out_proj.weight.copy_(sources * torch.eye(sources))
        self.shared = nn.Parameter(torch.full((latents * sources,), _FIRST_LOGIT / _LOGIT_GAIN))
        self.own = nn.Parameter(torch.zeros(regimes * latents * sources))
        self.shape = regimes, latents, sources

    @property
    def logits(self) -> Tensor:
        return _LOGIT_GAIN * (self.shared.view(self.shape[1:]) + self.own.view(self.shape))

    @property
    def ruled_logits(self) -> Tensor:
        """Infinite where a rule decides."""
        if self.rules is None:
            return self.logits
        return torch.where(self.rules == 0, self.logits, self.rules * torch.inf)

    @property
    def required(self) -> Tensor:
        """Bool [latent, source]."""
        if self.rules is None:
            return self.shared.new_zeros(self.shape[1:], dtype=torch.bool)
        return self.rules > 0

    def forward(self, sources: Tensor, gates: str) -> tuple[Tensor, Tensor, Tensor]:
        """Adds a latent axis to [regime, source, window]. Also returns the edge count and the penalty.

        Open gates hide nothing, and so skip the attention.
        """
        if gates == "open":
            read, edges, penalty = sources[:, None], *sources.new_zeros(2)
        else:
            read, edges, penalty = self._attend(sources, gates)
        if self.rules is not None:
            rules = self.rules[..., None]
            read = torch.where(rules == 0, read, (rules > 0) * sources[:, None])
        return read, edges, penalty

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        old_pickles.add_absent(self, "rules")

    def _attend(self, sources: Tensor, gates: str) -> tuple[Tensor, Tensor, Tensor]:
        regimes, count, windows = sources.shape
        queries = (self.logits / _GATE_SCALE).repeat_interleave(windows, 0)
        values = torch.diag_embed(sources.mT.flatten(0, 1))
        keys = torch.eye(count, dtype=sources.dtype, device=sources.device).expand_as(values)
        self.attention.gates = gates
        result = self.attention.attend(queries, keys, values, paths=torch.ones_like(values[..., :1]))
        assert result.paths is not None
        assert result.logit_penalty is not None
        read = result.out.unflatten(0, (regimes, windows)).permute(0, 2, 3, 1)
        return read, result.paths.sum() / len(values), result.logit_penalty.mean()


class Experts(nn.Module):
    """A small network for each latent. A regime adds its own change to the first layer, which all share.

    So the regimes pool their data, and what does not differ between them cancels in a mixture. Independent
    experts share only the monotone map of each latent. `terms` counts the features that precede the sources.
    """

    def __init__(self, regimes: int, latents: int, sources: int, design: Design, terms: int = 0) -> None:
        super().__init__()
        rules = None if design.rules is None else torch.tensor(design.rules)
        own = (regimes,) if design.independent else ()
        # The attributes' names are keys of saved files.
        self.bend, self.reader = MonotoneSpline(latents), EdgeGates(regimes, latents, sources, rules)
        # Unit 0 is linear, and the last source is a constant.
        self.first = nn.Parameter(
            F.pad(0.1 * torch.randn(*own, latents, 1 + _HIDDEN, sources + 1), (terms, 0))
        )
        self.changes = None if own else nn.Parameter(torch.zeros(regimes, *self.first.shape))
        self.second = nn.Parameter(0.03 * torch.randn(*own, latents, 2, _HIDDEN))
        self.log_scale = nn.Parameter(torch.zeros(latents))
        self.log_scale_changes = nn.Parameter(torch.zeros(regimes * latents))

    def forward(self, read: Tensor, gains: Tensor | None = None) -> Prediction:
        """`read` is [regime, latent, source, window], and may have size 1 on its first two axes.

        Without the terms before its sources, they count as 0. `gains` [regime, latent, source] multiplies it.
        """
        weights = self.first if self.changes is None else self.first + self.changes
        weights, read = weights[..., -read.shape[2] - 1 :], F.pad(read, (0, 0, 0, 1), value=1.0)
        if gains is not None:
            weights = weights * F.pad(gains, (0, 1), value=1.0)[:, :, None]
        if read.shape[1] == 1:
            units = (weights.flatten(1, 2) @ read[:, 0]).unflatten(1, weights.shape[1:3])
        else:
            units = weights @ read
        linear, hidden = units.split([1, _HIDDEN], 2)
        shift, spread = (self.second @ hidden.relu()).unbind(2)
        log_scale = self.log_scale + self.log_scale_changes.view(len(weights), -1)
        return Prediction(linear[:, :, 0] + shift, log_scale[..., None] + spread.tanh())

    def complexity(self) -> Tensor:
        """Group lassos, which favour few sources for a latent, and fewer changes for a regime."""
        sources, required = _column_norms(self.first), self.reader.required
        sources = sources * ~F.pad(required, (sources.shape[-1] - required.shape[1] - 1, 1))
        size = sources.sum() + self.second.square().sum()
        if self.changes is None:
            return size / len(self.first)
        return size + 4 * (_SMALL_CHANGE * torch.log1p(_column_norms(self.changes) / _SMALL_CHANGE).sum())


def _column_norms(weights: Tensor) -> Tensor:
    return (weights.square().sum(-2) + 1e-8).sqrt()


__getattr__ = old_pickles.renamed_classes(__name__)

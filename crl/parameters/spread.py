"""Draws futures, from the parameters' posterior, the noise and the restarts, and calibrates their spread."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import norm
from torch import Tensor

from crl.parameters.dynamics import Dynamics
from crl.parameters.rollout import Start
from crl.storage.encoding import Tree
from crl.validation import Floats

_LEVEL = 0.94  # Of the calibration. New recordings are covered a little more often than its short contexts.
_ANCHORS, _MOST_SOURCES, _ROUNDS = 128, 4000, 3
_WIDEST = 100.0  # A drawn future is held within that many standard deviations of the fitted data.
# Typical steps, for each standard deviation by which a state lies beyond the fitted ones.
_NOVELTY_NOISE = 0.5
_LEAST_FACTOR, _MOST_FACTOR = 0.01, 30.0


class Spread(NamedTuple):
    anchors: Floats  # [anchor, feature]: the centres of clusters of the fitted states and inputs.
    reach: float  # Nearly all of those lie this near to an anchor.
    # [step, variable]: what held-out recordings ask of the draws' spread. The last row holds on.
    factors: Floats
    std: Floats  # [parameter]: the usual spread of a recording's parameters.

    @classmethod
    def around(cls, sources: Tensor, variables: int, std: Floats) -> "Spread":
        """Before calibration, from the fitted steps' sources [step, feature]."""
        sources = sources[torch.randperm(len(sources))[:_MOST_SOURCES]]
        anchors = sources[: max(1, min(_ANCHORS, len(sources) // 8))]
        for _ in range(_ROUNDS):
            nearest = torch.cdist(sources, anchors).argmin(1)
            anchors = (
                anchors.index_add(0, nearest, sources)
                / (1 + nearest.bincount(minlength=len(anchors)))[:, None]
            )
        reach = torch.cdist(sources, anchors).amin(1).quantile(0.99).item()
        return cls(anchors.numpy(), reach, np.ones((1, variables)), std)

    def calibrated(self, draws: Tensor, truth: Floats) -> "Spread":
        """From `draw`'s futures [draw, trajectory, step, variable], and the true ones, padded with NaN."""
        middle, std = (part.numpy() for part in (draws.mean(0), draws.std(0)))
        ratios = np.ma.masked_invalid(np.abs(truth - middle) / np.where(std > 0, std, np.nan))
        factors = np.ones(truth.shape[1:])
        for step, variable in np.ndindex(*factors.shape):
            # Few recordings give a noisy quantile, so later steps share theirs with their neighbours.
            near = ratios[:, step - step // 4 : step + step // 4 + 1, variable].compressed()
            found = (
                np.quantile(near, _LEVEL) / norm.ppf((1 + _LEVEL) / 2)
                if len(near)
                else factors[step - 1, variable]
            )
            factors[step, variable] = np.clip(found, _LEAST_FACTOR, _MOST_FACTOR)
        return self._replace(factors=factors)

    def draw(
        self, members: Sequence[Dynamics], start: Start, count: int, generator: torch.Generator | None = None
    ) -> Tensor:
        """[draw, trajectory, step, variable], as the model itself has it. The restarts take turns."""
        return self._draw(members, start, count, generator)[0]

    def sample(
        self, members: Sequence[Dynamics], start: Start, count: int, generator: torch.Generator
    ) -> Tensor:
        """The same, with the calibrated spread."""
        draws, novelty = self._draw(members, start, max(count, 2 * len(members)), generator)
        factors = torch.from_numpy(self.factors)[torch.arange(start.steps).clamp(max=len(self.factors) - 1)]
        # What held-out recordings say in the model's favour does not hold away from them.
        factors = (
            factors + (1 - factors).clamp(min=0) * novelty.mean(0).cummax(1).values.clamp(max=1)[..., None]
        )
        middle = draws.mean(0)
        return (middle + factors * (draws - middle))[:count]

    def _draw(
        self, members: Sequence[Dynamics], start: Start, count: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        members = members[: max(1, count // 2)]
        pairs = [len(own) for own in np.array_split(range(-(-count // 2)), len(members))]
        parts = [
            self._draw_from(member, start, own, generator) for member, own in zip(members, pairs, strict=True)
        ]
        draws, novelty = (torch.cat(part) for part in zip(*parts, strict=True))
        order = torch.randperm(len(draws), generator=generator)[:count]
        return draws[order], novelty[order]

    def _draw_from(
        self, dynamics: Dynamics, start: Start, pairs: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The draws come in opposite pairs, which steadies their mean."""
        count, lag, variables = start.frames.shape

        def normal(width: int) -> Tensor:
            half = torch.randn(pairs * count, width, dtype=torch.float64, generator=generator)
            return torch.cat([half, -half])

        std = torch.from_numpy(self.std).expand_as(start.params) if start.std is None else start.std
        history, params, inputs, std = (
            part.repeat(2 * pairs, *[1] * (part.ndim - 1)) for part in (*start[:3], std)
        )
        params, unit = dynamics.prepare(params + std * normal(params.shape[1])), dynamics.unit.view(-1)
        # Where the model has seen nothing, its error is not noise that averages out. So it lasts through a
        # draw.
        anchors, ignorance = torch.from_numpy(self.anchors), _NOVELTY_NOISE * unit * normal(variables)
        low, high = (dynamics.centre + sign * _WIDEST * dynamics.spread for sign in (-1, 1))
        low, high, frames, novelties = low.minimum(history[:, -1]), high.maximum(history[:, -1]), [], []
        for t in range(start.steps):
            mean, log_scale, sources = dynamics.step(history, params, inputs[:, t : t + lag])
            novelty = (torch.cdist(sources.detach().flatten(1), anchors).amin(1) - self.reach).clamp(
                0, _WIDEST
            )
            frame = mean + dynamics.noise(log_scale) * normal(variables) + novelty[:, None] * ignorance
            frames.append(frame := frame.nan_to_num().clamp(low, high)[:, None])
            novelties.append(novelty)
            history = torch.cat([history[:, 1:], frame], 1)
        return torch.cat(frames, 1).unflatten(0, (-1, count)), torch.stack(novelties, 1).unflatten(
            0, (-1, count)
        )

    def to_tree(self) -> Tree:
        return {"anchors": self.anchors, "reach": self.reach, "factors": self.factors, "std": self.std}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Spread":
        return cls(tree["anchors"], tree["reach"], tree["factors"], tree["std"])

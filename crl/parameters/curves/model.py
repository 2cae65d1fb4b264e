"""The fitted model of curves, as the estimator uses it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from crl.parameters.curves.axes import Axes
from crl.parameters.curves.evidence import Ensemble, Evidence
from crl.parameters.curves.noise import Noise
from crl.parameters.curves.units import Batch, Units
from crl.parameters.fitted import Band, Rates, Reading
from crl.parameters.measurements import Measurements
from crl.parameters.rollout import Start
from crl.parameters.transitions import Sizes
from crl.storage.encoding import Tree
from crl.validation import Floats

_NUMBERS_AT_ONCE = 1_500_000  # Of the states of all draws.
_FARTHEST = 1e6  # In standard deviations of the data that was fitted.
_START_NOISE = 0.05
_TIMES_TO_DRAW = 100


@dataclass(frozen=True, eq=False)
class CurveModel:
    """One member gives the parameters. A prediction is the mean of those in `members`."""

    units: Units
    ensemble: Ensemble
    axes: Axes
    kept: int
    members: slice
    step: float  # The usual time between samples.

    @property
    def sizes(self) -> Sizes:
        return self.ensemble.rollouts.sizes

    def to_tree(self) -> Tree:
        return {
            "units": self.units.to_tree(),
            "sizes": self.sizes.to_tree(),
            "network": self.ensemble.state_dict(),
            "axes": self.axes.to_tree(),
            "kept": self.kept,
            "members": self.members.stop,
            "step": self.step,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "CurveModel":
        ensemble = Ensemble(Sizes.from_tree(tree["sizes"]), len(tree["network"]["candidates"]))
        ensemble.load_state_dict(tree["network"])
        units, axes = Units.from_tree(tree["units"]), Axes(**tree["axes"])
        return cls(units, ensemble.eval(), axes, tree["kept"], slice(0, tree["members"]), tree["step"])

    def read(self, data: Measurements) -> Reading:
        count = self.sizes.params
        means, roots = (
            np.zeros((len(data), count)),
            np.zeros((len(data), count, self.ensemble.rollouts.latents)),
        )
        misfit = np.zeros(len(data))
        for index, batch, evidence in self._infer(data, self._own):
            means[index], roots[index] = (part[0, :, :count].numpy() for part in evidence.belief)
            misfit[index] = (evidence.distance / batch.seen.sum((2, 3)))[0].clamp(min=0).sqrt().numpy()
        # A group multiplies its trajectories' likelihoods, with the prior counted once.
        precisions = np.linalg.inv(roots @ roots.swapaxes(1, 2))
        total = np.tile(np.eye(count), (data.groups.max() + 1, 1, 1))
        pulls = np.zeros((len(total), count, 1))
        np.add.at(total, data.groups, precisions - np.eye(count))
        np.add.at(pulls, data.groups, precisions @ means[..., None])
        covariance = np.linalg.inv(total).astype(np.float64)
        params, std = self.axes.report((covariance @ pulls)[..., 0], covariance)
        return Reading(params[data.groups], std[data.groups], misfit)

    def fill(self, data: Measurements, width: float) -> Band:
        found = {}
        for index, _, evidence in self._infer(data, self.members):
            mean, variance = (
                evidence.mean.mean(0),
                evidence.variance.mean(0) + evidence.mean.var(0, correction=0),
            )
            for n, middle, std in zip(index, mean.mT.numpy(), variance.sqrt().mT.numpy(), strict=True):
                rows = len(data.times[n])
                found[n] = [self.units.natural(middle + sign * width * std)[:rows] for sign in (0, -1, 1)]
        return Band(*([found[n][part] for n in range(len(data))] for part in range(3)))

    def curves(self, data: Measurements) -> list[Floats]:
        """The nearest that the latents alone come, when little is left to the wandering."""
        strict = copy.deepcopy(self.ensemble)
        strict.noise = Noise.even(self.sizes.outputs)
        found: dict[int, Floats] = {}
        for index, _, evidence in replace(self, ensemble=strict)._infer(data, self._own):
            found |= dict(zip(index, evidence.curve[0].mT.numpy(), strict=True))
        return [self.units.natural(found[n][: len(t)]) for n, t in enumerate(data.times)]

    def graph(self) -> np.ndarray:
        """bool [token, token + parameter + input], which holds at all times."""
        tokens, count = self.sizes.tokens, self.sizes.params
        edges = self.ensemble.rollouts.edges(members=self._own)[0].detach().numpy() > 0.5
        edges[:, tokens : tokens + count] = edges[:, tokens + self.axes.source] & self.axes.used
        return edges

    def graphs(self, data: Measurements) -> list[np.ndarray]:
        graph = self.graph()
        return [np.tile(graph, (len(t) - 1, 1, 1)) for t in data.times]

    def roll_out(self, start: Start, times: Floats | None) -> Tensor:
        """The start is the one that comes nearest to the given frame. A first value is linear in it."""
        rollouts, (count, steps, _) = self.ensemble.rollouts, start.inputs.shape
        times = (self.units.origin or 0) + self.step * np.arange(steps + 1) if times is None else times
        values = np.full((count, steps + 1, self.sizes.outputs), np.nan)
        values[:, 0] = start.frames[:, 0].numpy()
        inputs = np.pad(start.inputs.numpy(), ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        batch = self.units.batch(Measurements([*values], [times] * count, [*inputs], np.arange(count))).take(
            None
        )
        latents = torch.zeros(1, count, 1, rollouts.latents)
        params = self.axes.center + (start.params.numpy() * self.axes.used) @ self.axes.matrix.T
        latents[0, :, 0, : self.sizes.params] = torch.tensor(params)
        free, edges = torch.eye(rollouts.latents)[self.sizes.params :], rollouts.edges(members=self._own)
        first = rollouts(latents + torch.cat([0 * free[:1], free]), batch, edges, self._own)[:, 0, ..., 0]
        slopes, missed = (
            (first[1:] - first[0]).transpose(0, 1),
            batch.values[0, ..., :1] - first[0, ..., None],
        )
        moves = torch.linalg.solve(
            slopes @ slopes.mT + _START_NOISE**2 * torch.eye(len(free)), slopes @ missed.float()
        )
        curves = rollouts(latents + moves.mT @ free, batch, edges, self._own)[0, 0].mT.double().numpy()
        return torch.tensor(self.units.natural(curves[:, 1:]))

    def times_to_draw(self, times: Floats) -> Floats:
        """Without inputs these are the knots, between which a fast state would show the solver's steps."""
        first = times[0] if self.units.origin is None else self.units.origin
        knots = first + self.units.span * self.units.grid
        inside = knots[(times[0] < knots) & (knots < times[-1])]
        dense = np.quantile(times, np.linspace(0, 1, _TIMES_TO_DRAW))
        return np.unique(dense if self.sizes.inputs or len(inside) < 4 else np.append(inside, times[[0, -1]]))

    def rates(self, data: Measurements) -> Rates:
        """Along the fitted curves, since differences of noisy samples say little."""
        wanted = list(map(self.times_to_draw, data.times))
        dense, added = data.with_rows(wanted)
        parts = []
        for n, (x, t, u, own) in enumerate(
            zip(self.curves(dense), dense.times, dense.inputs, added, strict=True)
        ):
            if len(own) > 2:
                since = self.units.elapsed(t)[own] * self.units.span + (self.units.origin or 0)
                held = self.units.held(u)[own, :, None]
                parts.append(
                    (np.gradient(x[own], t[own], axis=0), x[own, :, None], held, since, np.full(len(own), n))
                )
        return Rates(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def _own(self) -> slice:
        return slice(self.kept, self.kept + 1)

    def _infer(self, data: Measurements, members: slice) -> Iterator[tuple[np.ndarray, Batch, Evidence]]:
        """A few recordings at a time, of like lengths."""
        rollouts, lengths = self.ensemble.rollouts, np.array([len(t) for t in data.times])
        each = (
            (members.stop - members.start) * (2 * rollouts.latents + 1) * rollouts.depth * self.sizes.outputs
        )
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            count = max(1, _NUMBERS_AT_ONCE // (each * max(lengths[order[0]], len(self.units.grid))))
            index, order = order[:count], order[count:]
            batch = self.units.batch(data.select(index)).take(None)
            if any(_largest(part) > _FARTHEST for part in (batch.values, batch.drives, batch.kicks)):
                raise ValueError("X or inputs lies far outside the fitted data. Are the units the same?")
            evidence = self.ensemble.infer(batch, members)
            if not (finite := evidence.mean.isfinite().all((0, 2, 3))).all():
                raise ValueError(
                    f"X[{index[finite.int().argmin()]}] is too unlike the fitted data to be read."
                )
            yield index, batch, evidence


def _largest(values: Tensor) -> float:
    return values.abs().max().item() if values.numel() else 0.0

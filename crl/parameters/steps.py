"""The fitted one-step model, as the estimator uses it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from crl.estimator import with_weights
from crl.parameters import lattice
from crl.parameters.architecture import Architecture
from crl.parameters.dynamics import Dynamics
from crl.parameters.fitted import Band, Rates, Reading
from crl.parameters.fitting import Split
from crl.parameters.measurements import Measurements
from crl.parameters.network import Network
from crl.parameters.rivals import Rival
from crl.parameters.rollout import Start, roll_out
from crl.parameters.scaling import Scaling, as_differences, cut_windows
from crl.parameters.spread import Spread
from crl.parameters.transitions import Sizes, Transitions
from crl.storage.encoding import Tree
from crl.training import isolated
from crl.validation import Floats

_FARTHEST = 1e6  # In standard deviations of the data that was fitted.
_DRAWS = 32
# Of the calibration: its starts times the tokens, the steps that it looks ahead, and the fewest that it
# knows.
_MOST_NUMBERS, _HORIZON, _FEW_STEPS = 1500, 25, 5
_SURVEYED, _MOST_FRAMES = 500, 500
_TRAJECTORIES_AT_ONCE = 64
_SEARCH_STEPS = 30


def as_tokens(data: Measurements, sizes: Sizes) -> tuple[list[Floats], list[Floats]]:
    """The states [time, token, feature], and the inputs that drive a step."""
    return [x.reshape(len(x), sizes.tokens, -1) for x in data.values], [u[:-1] for u in data.inputs]


@dataclass(frozen=True, eq=False)
class StepModel:
    network: Network
    scaling: Scaling
    step: float = 1.0  # The time between frames.
    rivals: tuple[Rival, ...] = ()
    spread: Spread | None = None  # None until it is calibrated, and in a model of format 1 or 2.
    split: Split | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "members"}

    @property
    def sizes(self) -> Sizes:
        return self.network.decoder.sizes

    def dynamics(self, frame: tuple[int, ...], rival: Rival | None = None) -> Dynamics:
        with isolated(0), torch.no_grad():
            return Dynamics(*(rival or Rival.of(self.network)), self.scaling, frame)

    @cached_property
    def members(self) -> list[Dynamics]:
        """The kept restart first."""
        return [self.dynamics((self.sizes.outputs,), rival) for rival in (None, *self.rivals)]

    def to_tree(self) -> Tree:
        def rival_tree(rival: Rival) -> Tree:
            architecture = Architecture.of(Network(self.network.encoder, rival.decoder)).to_tree()
            return {"architecture": architecture, "decoder": rival.decoder.state_dict(), "remix": rival.remix}

        return {
            "architecture": Architecture.of(self.network).to_tree(),
            "rules": self.network.decoder.rules,
            "sizes": self.sizes.to_tree(),
            "network": self.network.state_dict(),
            "scaling": self.scaling.to_tree(),
            "step": self.step,
            "rivals": list(map(rival_tree, self.rivals)),
            "spread": self.spread and self.spread.to_tree(),
            "split": self.split and {"count": self.split.recordings, "held_out": self.split.held_out},
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "StepModel":
        def build(own: Tree) -> Network:
            network = Architecture(**own["architecture"]).build(Sizes.from_tree(tree["sizes"]))
            network.decoder.rules = tree["rules"]
            return network

        return cls(
            with_weights(build(tree), tree["network"]),
            Scaling.from_tree(tree["scaling"]),
            tree["step"],
            tuple(
                Rival(with_weights(build(own).decoder, own["decoder"]), own["remix"])
                for own in tree["rivals"]
            ),
            tree["spread"] and Spread.from_tree(tree["spread"]),
            tree["split"] and Split(tree["split"]["count"], tree["split"]["held_out"]),
        )

    def transitions(self, whole: Measurements) -> Transitions:
        """Of complete, even trajectories."""
        steps = self.scaling.transitions(*as_tokens(whole, self.sizes), whole.groups)
        if any((part.abs() > _FARTHEST).any() for part in (steps.states, steps.inputs)):
            raise ValueError("X or inputs lies far outside the fitted data. Are the units the same?")
        return steps

    def read(self, data: Measurements) -> Reading:
        """From the steps whose frames are all known."""
        whole, owner = self._pieces(data)
        steps = self.transitions(whole)
        posterior = self.network.infer(steps)
        squares = (self.network.predict(steps, posterior.mean).mean - steps.targets).square().mean((1, 2))
        place = np.searchsorted(np.unique(data.groups[owner]), data.groups)
        found = (posterior.mean, posterior.std, steps.mean_by_recording(squares[:, None])[:, 0].sqrt())
        return Reading(*(x.double().numpy()[place] for x in found))

    def graphs(self, data: Measurements) -> list[np.ndarray]:
        alone = replace(data, groups=np.arange(len(data)))
        gapless = self._completed(lattice.spread_out(alone, self.step)[0])
        steps = self.transitions(gapless)
        graph = self.network.predict(steps).graph
        assert graph is not None
        return np.split(graph.numpy(), steps.starts[1:].tolist())

    def roll_out(self, start: Start, times: Floats | None) -> Tensor:
        self._check_times(times)
        return roll_out(self.members[0], start)

    def sample(self, start: Start, times: Floats | None, count: int, seed: int) -> Tensor:
        self._check_times(times)
        return self._spread.sample(self.members, start, count, torch.Generator().manual_seed(seed))

    def calibrated(self, train: Measurements, held: Measurements) -> "StepModel":
        """Learns where the data lies, and how far the held-out futures stray from the drawn ones."""
        lag, some = self.scaling.lag, train.select(range(0, len(train), 1 + len(train) // _SURVEYED))
        steps = self.transitions(some.until([_MOST_FRAMES] * len(some)))
        rows = torch.cat([steps.states, F.pad(steps.inputs, (0, steps.states.shape[2] - lag))], 1)
        usual = self.network.infer(steps).std.median(0).values.double().numpy()
        spread = Spread.around(F.pad(rows, (0, 1), value=1.0).flatten(1), self.sizes.outputs, usual)
        # A user may know the parameters from a few steps, or from many. Half of the starts stand for each.
        count = max(2, min(_MOST_NUMBERS // self.sizes.tokens, 16 * len(held)))
        chosen = held.select(np.arange(count) * len(held) // count)
        chosen, lengths = replace(chosen, groups=np.arange(count)), np.array([len(x) for x in chosen.values])
        # The starts favour the early frames, from which a long future is known.
        horizon, room = min(_HORIZON, int(lengths.max()) - lag - 1), (lengths - lag - _FEW_STEPS).clip(0)
        ends = np.minimum(
            lag + _FEW_STEPS + (torch.rand(count).numpy() ** 2 * room).astype(np.intp), lengths - 1
        )
        firsts = np.where(np.arange(count) % 2, ends - lag - _FEW_STEPS, ends - _MOST_FRAMES).clip(0)
        known = chosen.keep([slice(*pair) for pair in zip(firsts, ends, strict=True)])
        whole = chosen.keep([slice(first, end + horizon) for first, end in zip(firsts, ends, strict=True)])
        draws = spread.draw(self.members, self._start(known, whole), _DRAWS)
        futures = [torch.tensor(x[len(seen) :]) for x, seen in zip(whole.values, known.values, strict=True)]
        truth = pad_sequence(futures, batch_first=True, padding_value=torch.nan).numpy()
        return replace(self, spread=spread.calibrated(draws, truth))

    def rates(self, data: Measurements) -> Rates:
        whole, owner = self._pieces(data)
        past, drives, change = cut_windows(*as_tokens(whole, self.sizes), self.scaling.lag)
        read = self.scaling.state_lag
        states = as_differences(past).reshape(len(past), -1, self.scaling.lag)[..., :read]
        owner = np.repeat(owner, [len(x) - self.scaling.lag for x in whole.values])
        rates, inputs = change.reshape(len(past), -1) / self.step, drives[..., read - 1 :][..., ::-1]
        return Rates(rates, states / self.step ** np.arange(read), inputs, None, owner)

    def fill(self, data: Measurements, width: float) -> Band:
        """Measured values are taken as exact, and gaps get the likeliest ones. Only a future gets limits."""
        even, frames = lattice.spread_out(replace(data, groups=np.arange(len(data))), self.step)
        means, stds = [], []
        for first in range(0, len(data), _TRAJECTORIES_AT_ONCE):
            part = even.select(range(first, min(len(data), first + _TRAJECTORIES_AT_ONCE)))
            ends = [np.flatnonzero(~np.isnan(x).all(1))[-1] + 1 for x in part.values]
            known = self._completed(part.until([max(end, self.scaling.lag + 1) for end in ends]))
            for x, (mean, std) in zip(known.values, self._continue(known, part), strict=True):
                means.append(np.vstack([x, mean]))
                stds.append(np.vstack([0 * x, std]))
        return Band(
            *(
                [(x + sign * width * std)[own] for x, std, own in zip(means, stds, frames, strict=True)]
                for sign in (0, -1, 1)
            )
        )

    def _pieces(self, data: Measurements) -> tuple[Measurements, np.ndarray]:
        least = self.scaling.lag + 1
        whole, owner = lattice.pieces(lattice.spread_out(data, self.step)[0], least)
        if not (covered := np.isin(data.groups, data.groups[owner])).all():
            raise ValueError(
                f"X[{covered.argmin()}] has too few time steps without a gap: each needs at least {least}. "
                'Leave it out, or fit with kind="rollout".'
            )
        return whole, owner

    def _completed(self, even: Measurements) -> Measurements:
        """Starts from straight lines, and in turn infers the parameters and the likeliest missing values."""
        lag, usual = self.scaling.lag, self.scaling.states.center[..., 0].ravel()
        if (short := np.array([len(x) <= lag for x in even.values])).any():
            raise ValueError(f"X[{short.argmax()}] has too few time steps: each needs at least {lag + 1}.")
        missing = np.isnan(np.concatenate(even.values))
        filled = replace(even, inputs=[self._held(u) for u in even.inputs])
        if not missing.any():
            return filled
        lines = [pd.DataFrame(x).interpolate(limit_direction="both").to_numpy() for x in even.values]
        filled = replace(filled, values=[np.where(np.isnan(x), usual, x) for x in lines])
        for _ in range(2):
            filled = self._likeliest(filled, torch.tensor(missing))
        return filled

    def _held(self, inputs: Floats) -> Floats:
        if not np.isnan(inputs[:-1]).any():
            return inputs
        held = pd.DataFrame(inputs).ffill().to_numpy()
        return np.where(np.isnan(held), self.scaling.inputs.center[..., 0], held)

    def _likeliest(self, filled: Measurements, missing: Tensor) -> Measurements:
        dynamics, lag, steps = self.members[0], self.scaling.lag, self.transitions(filled)
        frames, inputs = (torch.tensor(np.concatenate(part)) for part in (filled.values, filled.inputs))
        windows = (torch.arange(len(steps)) + lag * steps.recording)[:, None] + torch.arange(lag + 1)
        touched = missing[windows].any((1, 2))
        windows, params = windows[touched], self.network.infer(steps).mean[steps.recording][touched]
        change = torch.zeros_like(frames, requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=_SEARCH_STEPS, line_search_fn="strong_wolfe")

        def moved() -> Tensor:
            return frames + change * missing * dynamics.unit.flatten()

        def objective() -> Tensor:
            window = moved()[windows]
            errors = window[:, -1] - dynamics(window[:, :-1], params, inputs[windows[:, :-1]])
            errors = errors / dynamics.unit.where(dynamics.unit > 0, torch.inf).flatten()
            loss = errors.square().log1p().sum()
            (change.grad,) = torch.autograd.grad(loss, change)
            return loss

        optimizer.step(objective)
        best = moved().detach()
        cuts = np.cumsum([len(x) for x in filled.values])[:-1]
        return replace(filled, values=np.split(best.where(best.isfinite(), frames).numpy(), cuts))

    def _continue(self, known: Measurements, whole: Measurements) -> list[tuple[Floats, Floats]]:
        """The median and the spread of drawn futures."""
        counts = [len(all_rows) - len(x) for all_rows, x in zip(whole.values, known.values, strict=True)]
        if not max(counts):
            return [(x[:0], x[:0]) for x in known.values]
        draws = self._spread.draw(self.members, self._start(known, whole), _DRAWS).numpy()
        summaries = zip(np.median(draws, 0), draws.std(0, ddof=1), counts, strict=True)
        return [(mean[:count], std[:count]) for mean, std, count in summaries]

    def _start(self, known: Measurements, whole: Measurements) -> Start:
        """From the end of each `known` trajectory, under the inputs with which `whole` goes on."""
        lag, posterior = self.scaling.lag, self.network.infer(self.transitions(known))
        drives = [self._held(u)[len(x) - lag : -1] for u, x in zip(whole.inputs, known.values, strict=True)]
        return Start(
            torch.tensor(np.stack([x[-lag:] for x in known.values])),
            posterior.mean.double(),
            pad_sequence(list(map(torch.tensor, drives)), batch_first=True),
            posterior.std.double(),
        )

    @property
    def _spread(self) -> Spread:
        """Without a calibration, the data is taken to fill a ball, and the draws to be right as they are."""
        sizes = self.sizes
        centre = F.pad(
            torch.zeros(sizes.tokens + sizes.inputs, sizes.features * sizes.lag), (0, 1), value=1.0
        )
        return self.spread or Spread(
            centre.view(1, -1).numpy(),
            sizes.known**0.5 + 2,
            np.ones((1, sizes.outputs)),
            np.zeros(sizes.params),
        )

    def _check_times(self, times: Floats | None) -> None:
        if times is not None and not np.allclose(np.diff(times), self.step, rtol=0.02):
            raise ValueError(f"This model takes steps of {self.step:g}, so times must be that far apart.")

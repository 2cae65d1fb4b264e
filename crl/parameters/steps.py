"""The fitted one-step model, as the estimator uses it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from crl.parameters import lattice
from crl.parameters.architecture import Architecture
from crl.parameters.dynamics import Dynamics
from crl.parameters.encoder import Posterior
from crl.parameters.fitted import Band, Rates, Reading
from crl.parameters.measurements import Measurements
from crl.parameters.network import Network
from crl.parameters.rollout import Start, roll_out
from crl.parameters.scaling import Scaling, as_differences, cut_windows
from crl.parameters.transitions import Sizes, Transitions
from crl.storage.encoding import Tree
from crl.validation import Floats

_FARTHEST = 1e6  # In standard deviations of the data that was fitted.
_DRAWS, _WIDEST = 32, 100.0  # A drawn future is held within that many standard deviations.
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

    @property
    def sizes(self) -> Sizes:
        return self.network.decoder.sizes

    def to_tree(self) -> Tree:
        return {
            "architecture": Architecture.of(self.network).to_tree(),
            "rules": self.network.decoder.rules,
            "sizes": self.sizes.to_tree(),
            "network": self.network.state_dict(),
            "scaling": self.scaling.to_tree(),
            "step": self.step,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "StepModel":
        network = Architecture(**tree["architecture"]).build(Sizes.from_tree(tree["sizes"]))
        network.decoder.rules = tree["rules"]
        network.load_state_dict(tree["network"])
        return cls(network.eval(), Scaling.from_tree(tree["scaling"]), tree["step"])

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
        found = (posterior.mean, _std(posterior), steps.mean_by_recording(squares[:, None])[:, 0].sqrt())
        return Reading(*(x.double().numpy()[place] for x in found))

    def graphs(self, data: Measurements) -> list[np.ndarray]:
        alone = replace(data, groups=np.arange(len(data)))
        gapless = self._completed(lattice.spread_out(alone, self.step)[0])
        steps = self.transitions(gapless)
        graph = self.network.predict(steps).graph
        assert graph is not None
        return np.split(graph.numpy(), steps.starts[1:].tolist())

    def roll_out(self, start: Start, times: Floats | None) -> Floats:
        if times is not None and not np.allclose(np.diff(times), self.step, rtol=0.02):
            raise ValueError(f"This model takes steps of {self.step:g}, so times must be that far apart.")
        return roll_out(Dynamics(self.network, self.scaling), start)

    def rates(self, data: Measurements) -> Rates:
        whole, owner = self._pieces(data)
        past, drives, change = cut_windows(*as_tokens(whole, self.sizes), self.scaling.lag)
        states = as_differences(past).reshape(len(past), -1, self.scaling.lag)
        owner = np.repeat(owner, [len(x) - self.scaling.lag for x in whole.values])
        rates = change.reshape(len(past), -1) / self.step
        return Rates(rates, states / self.step ** np.arange(self.scaling.lag), drives[..., -1], None, owner)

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
                'Leave it out, or fit with dynamics="rollout".'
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
        dynamics, lag, steps = (
            Dynamics(self.network, self.scaling),
            self.scaling.lag,
            self.transitions(filled),
        )
        frames, inputs = (torch.tensor(np.concatenate(part)) for part in (filled.values, filled.inputs))
        windows = (torch.arange(len(steps)) + lag * steps.recording)[:, None] + torch.arange(lag + 1)
        touched = missing[windows].any((1, 2))
        windows, params = windows[touched], self.network.infer(steps).mean[steps.recording][touched]
        change = torch.zeros_like(frames, requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=_SEARCH_STEPS, line_search_fn="strong_wolfe")

        def moved() -> Tensor:
            return frames + change * missing * dynamics.unit.flatten()

        def objective() -> Tensor:
            window = moved()[windows].mT.unflatten(1, (self.sizes.tokens, -1))
            expected = dynamics(window[..., :-1], params, inputs[windows[:, :-1]].mT)[0]
            errors = (window[..., -1] - expected) / dynamics.unit.where(dynamics.unit > 0, torch.inf)
            loss = errors.square().log1p().sum()
            (change.grad,) = torch.autograd.grad(loss, change)
            return loss

        optimizer.step(objective)
        best = moved().detach()
        cuts = np.cumsum([len(x) for x in filled.values])[:-1]
        return replace(filled, values=np.split(best.where(best.isfinite(), frames).numpy(), cuts))

    def _continue(self, known: Measurements, whole: Measurements) -> list[tuple[Floats, Floats]]:
        """The median and the spread of futures that draw their parameters and their noise."""
        lag, dynamics = self.scaling.lag, Dynamics(self.network, self.scaling)
        counts = [len(all_rows) - len(x) for all_rows, x in zip(whole.values, known.values, strict=True)]
        if not max(counts):
            return [(x[:0], x[:0]) for x in known.values]
        posterior = self.network.infer(self.transitions(known))
        params = torch.stack([posterior.sample() for _ in range(_DRAWS)]).flatten(0, 1)
        past = torch.tensor(np.stack([x[-lag:].T for x in known.values])).unflatten(
            1, (self.sizes.tokens, -1)
        )
        drives = [self._held(u)[len(x) - lag : -1] for u, x in zip(whole.inputs, known.values, strict=True)]
        inputs = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, drives)), batch_first=True).mT
        past, inputs, summaries = past.repeat(_DRAWS, 1, 1, 1), inputs.repeat(_DRAWS, 1, 1), []
        low, high = (dynamics.center[..., 0] + sign * _WIDEST * dynamics.spread[..., 0] for sign in (-1, 1))
        for t in range(max(counts)):
            mean, noise = dynamics(past, params, inputs[..., t : t + lag])
            shocks = torch.randn_like(mean[: len(mean) // 2])  # In opposite pairs, to steady the median.
            frame = (mean + noise * torch.cat([shocks, -shocks])).nan_to_num().clamp(low, high)
            past = torch.cat([past[..., 1:], frame[..., None]], 3)
            futures = frame.view(_DRAWS, len(known), -1)
            summaries.append(torch.stack([futures.quantile(0.5, 0), futures.std(0)]))
        means, stds = torch.stack(summaries, 2).numpy()
        return [(mean[:count], std[:count]) for mean, std, count in zip(means, stds, counts, strict=True)]


def _std(posterior: Posterior) -> Tensor:
    return posterior.covariance.diagonal(dim1=1, dim2=2).sqrt()

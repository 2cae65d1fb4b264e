"""Between the user's units and the networks'."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from crl.parameters.transitions import Transitions
from crl.storage.encoding import Tree
from crl.validation import Floats

_MOST_STEPS_TO_FIT = 40_000
# In units of a variable's spread. What is left below this is rounding, and is not blown up.
_LEAST_RESIDUAL = 1e-5


def cut_windows(
    states: Sequence[Floats], inputs: Sequence[Floats], lag: int
) -> tuple[Floats, Floats, Floats]:
    """Returns every step's past [step, token, feature, lag], drives [step, input, lag], and change."""
    frames = np.concatenate([sliding_window_view(x, lag + 1, axis=0) for x in states])
    drives = np.concatenate([sliding_window_view(u, lag, axis=0) for u in inputs])
    return frames[..., :-1], drives, frames[..., -1] - frames[..., -2]


def as_differences(past: Floats) -> Floats:
    """The last frame and its successive differences, which are far less alike than the frames themselves."""
    return np.stack([np.diff(past, order)[..., -1] for order in range(past.shape[-1])], -1)


@dataclass(frozen=True)
class Standard:
    center: Floats
    spread: Floats

    @classmethod
    def of(cls, values: Floats) -> "Standard":
        center, spread = values.mean(0), values.std(0)
        varies = spread > 1e-13 * np.abs(center)
        return cls(center, np.where(varies, spread, np.where(center == 0, 1, np.abs(center))))

    def to_tree(self) -> Tree:
        return {"center": self.center, "spread": self.spread}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Standard":
        return cls(tree["center"], tree["spread"])

    def __call__(self, values: Floats) -> Floats:
        return (values - self.center) / self.spread


@dataclass(frozen=True)
class Scaling:
    """The networks predict what a linear map of each token's own past leaves over, in units of its size.

    That takes out inertia, which is most of a step and says nothing of the parameters, and adds no edge.
    """

    lag: int
    states: Standard
    inputs: Standard
    inertia: Floats  # [token, feature * lag + 1, feature]
    unit: Floats  # [token, feature]

    @classmethod
    def fit(cls, states: Sequence[Floats], inputs: Sequence[Floats], lag: int, read: int = 0) -> "Scaling":
        """If only the last `read` frames of the state are to be read, an infinite spread hides the others."""
        past, drives, change = cut_windows(states, inputs, lag)
        past = as_differences(past)
        standard = Standard.of(past)
        standard.spread[..., read or lag :] = np.inf
        spread = standard.spread[..., 0]
        design, change = _with_ones(standard(past).reshape(*past.shape[:2], -1)), change / spread
        rows = np.random.default_rng(0).permutation(len(design))[:_MOST_STEPS_TO_FIT]
        inertia = _least_deviations(design[rows].swapaxes(0, 1), change[rows].swapaxes(0, 1))
        residual = change - np.einsum("skd,kdf->skf", design, inertia)
        unit = np.sqrt(np.mean(residual**2, 0)).clip(_LEAST_RESIDUAL) * spread
        unit *= np.any(change, 0)  # A variable that never changes stays exactly as it is in a rollout.
        return cls(lag, standard, Standard.of(as_differences(drives)), inertia * spread[:, None], unit)

    @property
    def state_lag(self) -> int:
        """The last frames whose state is read."""
        return int(np.isfinite(self.states.spread[0, 0]).sum())

    def to_tree(self) -> Tree:
        return {
            "lag": self.lag,
            "states": self.states.to_tree(),
            "inputs": self.inputs.to_tree(),
            "inertia": self.inertia,
            "unit": self.unit,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Scaling":
        return cls(
            tree["lag"],
            Standard.from_tree(tree["states"]),
            Standard.from_tree(tree["inputs"]),
            tree["inertia"],
            tree["unit"],
        )

    def read(self, past: Floats, drives: Floats) -> tuple[torch.Tensor, torch.Tensor, Floats]:
        """Returns the networks' states and inputs, and the change that inertia gives."""
        states = self.states(as_differences(past)).reshape(*past.shape[:2], -1)
        linear = np.einsum("skd,kdf->skf", _with_ones(states), self.inertia)
        return _tensor(states), _tensor(self.inputs(as_differences(drives))), linear

    def rest(self, inputs: Sequence[Floats]) -> torch.Tensor:
        """[input, lag]: the networks' inputs at a steady 0, or at the mean where 0 is far from the data."""
        rows = np.concatenate(inputs)
        near = (rows.min(0) <= 0.1 * np.ptp(rows, axis=0)) & (rows.max(0) >= -0.1 * np.ptp(rows, axis=0))
        return _tensor(
            self.inputs(as_differences(np.tile(np.where(near, 0, rows.mean(0))[:, None], self.lag)))
        )

    def transitions(
        self, states: Sequence[Floats], inputs: Sequence[Floats], groups: NDArray[np.intp]
    ) -> Transitions:
        order = np.argsort(groups, kind="stable")
        past, drives, change = cut_windows([states[n] for n in order], [inputs[n] for n in order], self.lag)
        return self.steps(past, drives, change, np.bincount(groups, [len(x) - self.lag for x in states]))

    def steps(self, past: Floats, drives: Floats, change: Floats, counts: np.ndarray) -> Transitions:
        """From what `cut_windows` gives, and the steps of each recording."""
        tokens, known, linear = self.read(past, drives)
        targets = np.divide(change - linear, self.unit, out=np.zeros_like(change), where=self.unit > 0)
        return Transitions(tokens, known, _tensor(targets), torch.as_tensor(counts).long())


def _least_deviations(design: Floats, targets: Floats) -> Floats:
    """A median regression for each token and feature, so that rare events leave the other steps at zero."""
    columns = []
    for target in np.split(targets, targets.shape[-1], -1):
        weighted, floor = design, 1e-5 * np.abs(target).mean(1, keepdims=True) + 1e-30
        for _ in range(20):
            solution = np.linalg.pinv(weighted.swapaxes(1, 2) @ design, 1e-12, hermitian=True)
            solution = solution @ (weighted.swapaxes(1, 2) @ target)
            weighted = design / (np.abs(target - design @ solution) + floor)
        columns.append(solution)
    return np.concatenate(columns, -1)


def _with_ones(values: Floats) -> Floats:
    return np.concatenate([values, np.ones_like(values[..., :1])], -1)


def _tensor(values: Floats) -> torch.Tensor:
    return torch.as_tensor(values).float().contiguous()

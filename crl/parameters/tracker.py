"""Identifies systems while they run."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crl.parameters.encoder import REWEIGHTINGS, Encoder, Evidence, Posterior, solve_sums, weigh
from crl.parameters.network import Network
from crl.parameters.scaling import Scaling
from crl.parameters.transitions import Transitions
from crl.training import isolated
from crl.validation import Floats, as_floats

_RECENT = 64  # The steps whose robust weights are still revised. Older ones keep those that they had last.
_FARTHEST = 1e6  # In standard deviations of the data that was fitted.


class Tracker:
    """Takes one transition at a time, of many systems at once. `ParameterVAE.tracker` makes one.

    A transition costs the same however many came before. Without forgetting, the parameters are those that
    `transform` gives for the steps so far: up to rounding for 64 steps, and very nearly after that.

    Attributes
    ----------
    params, std : array, ``[system, n_params]``
        Before the first update they have one row, which is the prior. Unlike that of `transform`, this spread
        does not grow with the misfit.
    """

    def __init__(self, network: Network, scaling: Scaling, frame: tuple[int, ...], forget: float) -> None:
        assert isinstance(network.encoder, Encoder)
        self._network, self._encoder, self._scaling = network, network.encoder, scaling
        self._frame, self._keep, self._started = frame, 1 - forget, False
        self._allocate(1)

    def update(self, history: Any, next_frame: Any, inputs: Any = None, *, dones: Any = None) -> Floats:
        """Returns the new `params`. A refused transition leaves the tracker as it was.

        Parameters
        ----------
        history : ``[system, lag, ...]``
            The frames that the step read. With a lag of 1, that axis may be left out, here and in `inputs`.
        next_frame : ``[system, ...]``
        inputs : ``[system, lag, input]``, optional
            Of the frames in `history`. The axis of a single input may be left out.
        dones : bool ``[system]``, optional
            The systems that were reset within this transition. It is skipped for them, as is one with a NaN.
        """
        steps, usable = self._read(history, next_frame, inputs, dones)
        with isolated(0), torch.no_grad():
            if not self._started:
                self._allocate(len(steps))
                self._started = True
            new, systems = self._encoder(steps), torch.from_numpy(np.flatnonzero(usable))
            slots = self._counts[systems] % _RECENT
            self._shares[systems] *= self._keep
            self._settled[systems] *= self._keep
            oldest = Evidence(*(part[systems, slots] for part in self._recent))
            self._settled[systems] += weigh(oldest, self._shares[systems, slots], self._posterior_of(systems))
            for kept, part in zip(self._recent, new, strict=True):
                kept[systems, slots] = part[systems]
            self._shares[systems, slots] = 1
            self._counts[systems] += 1
            self._solve()
        return self.params

    def reset(self, systems: Any = None) -> None:
        """Forgets all about some systems, given by a mask or by indices. The default is all of them."""
        chosen = torch.from_numpy(
            np.atleast_1d(np.arange(len(self._counts))[... if systems is None else systems])
        )
        with isolated(0), torch.no_grad():
            self._shares[chosen], self._settled[chosen] = 0, 0
            self._solve()

    def _allocate(self, count: int) -> None:
        sizes = self._encoder.sizes
        with isolated(0), torch.no_grad():
            shape = count, _RECENT, sizes.outputs
            self._recent = Evidence(
                torch.zeros(shape),
                torch.ones(shape),
                torch.zeros(count, _RECENT, sizes.params, sizes.outputs),
            )
            self._shares, self._counts = torch.zeros(count, _RECENT), torch.zeros(count, dtype=torch.long)
            self._settled = torch.zeros(count, sizes.params, sizes.params + 1, dtype=torch.float64)
            self._solve()

    def _solve(self) -> None:
        count, posterior = len(self._counts), None
        recent, owners = (
            Evidence(*(part.flatten(0, 1) for part in self._recent)),
            torch.arange(count).repeat_interleave(_RECENT),
        )
        for _ in range(REWEIGHTINGS + 1):
            each = None if posterior is None else self._posterior_of(owners)
            sums = weigh(recent, self._shares.flatten(), each).unflatten(0, (count, -1)).sum(1)
            self._posterior = posterior = solve_sums(self._settled + sums)
        shown = self._network.warped(self._posterior)
        self.params, self.std = shown.mean.double().numpy(), shown.std.double().numpy()

    def _posterior_of(self, systems: Tensor) -> Posterior:
        return Posterior(*(part[systems] for part in self._posterior))

    def _read(self, history: Any, next_frame: Any, inputs: Any, dones: Any) -> tuple[Transitions, np.ndarray]:
        sizes, after = self._encoder.sizes, as_floats(next_frame, "next_frame", missing=True)
        count = (
            len(self._counts) if self._started else max(1, len(after) if after.ndim > len(self._frame) else 1)
        )
        if inputs is None and sizes.inputs:
            raise ValueError(f"The model was fitted with {sizes.inputs} inputs. Pass inputs here as well.")
        given = {
            "history": (as_floats(history, "history", missing=True), (count, sizes.lag, *self._frame)),
            "next_frame": (after, (count, 1, *self._frame)),
            "inputs": (
                np.zeros((count, sizes.lag, 0)) if inputs is None else as_floats(inputs, "inputs", True),
                (count, sizes.lag, sizes.inputs),
            ),
            "dones": (np.zeros(count) if dones is None else as_floats(dones, "dones"), (count,)),
        }
        for name, (array, shape) in given.items():
            if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
                raise ValueError(f"{name} must have shape {list(shape)}, but has {list(array.shape)}.")
        past, after, drives, ended = (array.reshape(shape) for array, shape in given.values())
        frames = np.concatenate([past, after], 1).reshape(count, sizes.lag + 1, sizes.tokens, -1)
        usable = (ended == 0) & ~np.isnan(frames).any((1, 2, 3)) & ~np.isnan(drives).any((1, 2))
        with isolated(0):
            steps = self._scaling.steps(
                np.moveaxis(frames[:, :-1], 1, 3),
                drives.swapaxes(1, 2),
                frames[:, -1] - frames[:, -2],
                np.ones(count),
            )
        if any(
            (part[torch.from_numpy(usable)].abs() > _FARTHEST).any() for part in (steps.states, steps.inputs)
        ):
            raise ValueError("history or inputs lies far outside the fitted data. Are the units the same?")
        return steps, usable

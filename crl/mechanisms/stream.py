"""Follows a recording while it is being made."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crl.mechanisms.evidence import Recording
from crl.mechanisms.filtering import Filter
from crl.mechanisms.fitted import Fitted
from crl.mechanisms.sequences import Sequences
from crl.validation import Floats, as_floats


class Stream:
    """Takes frames as they arrive. `MechanismMoE.stream` makes one, and a later fit does not change it.

    Its weights are those of ``mixing(x, causal=True)``. A frame costs the same however many came before.

    Attributes
    ----------
    regimes : list
        The labels, in the order of the weights.
    n_frames : int
        How many frames it has taken.
    """

    def __init__(
        self, fitted: Fitted, labels: list[Any], active: Sequence[int], jump_rate: float | None
    ) -> None:
        self.regimes, self.n_frames = [labels[n] for n in active], 0
        self._fitted, self._active = fitted.precise(), list(active)
        self._gains = self._fitted.gains()
        self._filter = Filter(fitted.evidence.among(active), 1, jump_rate)
        # Missing frames stand in for those before the first.
        form = fitted.format
        self._rows, self._inputs = (
            np.full((form.lag, np.prod(form.frame)), np.nan),
            np.zeros((1, form.n_inputs)),
        )

    def update(self, x: Any, inputs: Any = None, return_std: bool = False) -> Any:
        """Returns the weights ``[regime]`` of one frame, or ``[time, regime]`` of several.

        Parameters
        ----------
        x : array
            One frame, or ``[time, ...]``. NaN marks a missing value. A refused frame leaves the stream as it
            was.
        inputs : array, optional
            The known drives of the same frames. Each drives the step to the next frame.
        return_std : bool
            Also returns each weight's standard error.
        """
        form = self._fitted.format
        rows, single = form.read_arrivals(x)
        drives = np.concatenate([self._inputs, self._read_inputs(inputs, len(rows))])
        known = np.concatenate([self._rows, rows])
        sequences = Sequences(
            known, np.pad(drives[:-1], ((form.lag, 0), (0, 0)), "edge"), np.array([len(known)])
        )
        forecasts = self._fitted.forecast(sequences, 1, self._gains).among(self._active)
        unseen = min(max(form.lag - self.n_frames, 0), len(rows))
        course = self._filter.update(Recording(forecasts.during(slice(unseen, None)), rows[None], unseen))
        self._rows, self._inputs, self.n_frames = (
            known[-form.lag :].copy(),
            drives[-1:],
            self.n_frames + len(rows),
        )
        weights, std = (part[0] if single else part for part in (course.weights, course.std))
        return (weights, std) if return_std else weights

    def _read_inputs(self, inputs: Any, frames: int) -> Floats:
        count = self._fitted.format.n_inputs
        if inputs is None and count:
            raise ValueError(f"The model was fitted with {count} inputs. Pass inputs here as well.")
        drives = np.zeros(0) if inputs is None else as_floats(inputs, "inputs")
        if drives.size != frames * count or (drives.ndim > 1 and drives.shape != (frames, count)):
            raise ValueError(f"inputs must have shape [{frames}, {count}], but has {list(drives.shape)}.")
        self._fitted.preparation.input_units.remove(drives.reshape(frames, count), "inputs")
        return drives.reshape(frames, count)

"""The steps of all sequences, as windows of lag + 1 frames that are cut when they are needed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.15, 1000


class Batch(NamedTuple):
    frames: Tensor  # [feature, delay, regime, window]. Delay 0 is the frame to predict.
    inputs: Tensor  # [input, regime, window]


class Windows(NamedTuple):
    frames: Tensor  # [frame, feature], one sequence after the other.
    inputs: Tensor  # [frame, input]: what drove the step to that frame.
    lag: int
    jitter: Tensor  # [feature]: the standard deviation within which a frame is known.
    ends: list[Tensor]  # For each regime, the last frames of its windows, in order.

    def cut(self, ends: Tensor) -> Batch:
        """`ends` is [regime, window]."""
        frames = self.frames[ends - torch.arange(self.lag + 1)[:, None, None]]
        return Batch(frames.permute(3, 0, 1, 2), self.inputs[ends].permute(2, 0, 1))

    def draw(self, count: int) -> Batch:
        """As many of each regime, however much of it was recorded."""
        return self._jittered([ends[torch.randint(len(ends), (count,))] for ends in self.ends])

    def spread(self, most: int) -> Batch:
        """Evenly spaced windows of each regime. Those of a short regime repeat."""
        count = min(most, max(map(len, self.ends)))
        return self._jittered([ends[torch.arange(count) * len(ends) // count] for ends in self.ends])

    def _jittered(self, ends: list[Tensor]) -> Batch:
        frames, inputs = self.cut(torch.stack(ends))
        return Batch(frames + self.jitter[:, None, None, None] * torch.randn_like(frames), inputs)


def window_ends(lengths: NDArray[np.intp], lag: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each window's last frame, and its sequence."""
    sequences = np.repeat(np.arange(len(lengths)), lengths - lag)
    return np.arange(len(sequences)) + lag * (sequences + 1), sequences


def split(
    lengths: NDArray[np.intp],
    regimes: NDArray[np.intp],
    groups: NDArray[np.intp],
    lag: int,
    usable: Callable[[NDArray[np.intp]], NDArray[np.bool_]] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The ends of the windows to train on, and of those held out.

    Whole groups are held out. A regime that cannot spare one gives the end of its data. `usable` says of
    the windows' ends which may take part.
    """
    ends, sequences = window_ends(lengths, lag)
    if usable is not None:
        ends, sequences = (part[usable(ends)] for part in (ends, sequences))
    counts = np.zeros((groups.max() + 1, regimes.max() + 1), np.intp)
    np.add.at(counts, (groups, regimes), np.bincount(sequences, minlength=len(lengths)))
    totals = counts.sum(0)
    wanted = np.clip(_HELD_OUT_SHARE * totals, 1, _MOST_HELD_OUT).astype(np.intp)
    taken, held = np.zeros_like(totals), np.zeros(len(counts), bool)
    for group in torch.randperm(len(counts)).tolist():
        if (taken >= wanted).all():
            break
        if counts[group] @ (taken < wanted) and (taken + counts[group] <= totals / 2).all():
            taken, held[group] = taken + counts[group], True

    parts: tuple[list[Tensor], list[Tensor]] = [], []
    for regime, count in enumerate(wanted):
        own = regimes[sequences] == regime
        out = held[groups[sequences[own]]]
        if not out.any():
            out[-count:] = True
        for part, chosen in zip(parts, (~out, out), strict=True):
            part.append(torch.as_tensor(ends[own][chosen]))
    return parts

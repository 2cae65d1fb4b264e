"""Between the user's times and units and the network's."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.signal import find_peaks
from torch import Tensor

from crl.parameters.measurements import Mask, Measurements
from crl.storage.encoding import Tree
from crl.validation import Floats

_KNOTS, _KNOTS_PER_TURN = (16, 64), 6
_MOST_CHANGES = 48  # Of a recording's inputs. Between knots, a held input counts with its mean.
_FARTHEST = 10  # In spans of the fitted time.
_OWN_ORIGINS = 3  # If all times span this many of the longest recording, they are dates, and not ages.
_RARE, _ISOLATED = 0.5, 0.8  # Events fill at most this share of rows, and this share of them stands alone.
_SURVEYED = 50


class Batch(NamedTuple):
    """Leading axes count recordings. The solver steps from knot to knot, whenever the samples were taken."""

    values: Tensor  # [..., variable, time], with 0 for what is missing.
    seen: Tensor  # bool, likewise.
    clock: Tensor  # [..., time]: from 0 to 1, at a pace that spreads the fitted samples evenly.
    knot: Tensor  # [..., time]: the last knot before each sample,
    since: Tensor  # and the time since then.
    steps: Tensor  # [..., knot]: the time to the next.
    drives: Tensor  # [..., knot, input + 1]: what holds until then, and the clock.
    kicks: Tensor  # [..., knot, input]: the events at each.

    def take(self, index: Any) -> "Batch":
        return Batch(*(part[index] for part in self))


@dataclass(frozen=True, eq=False)
class Units:
    offset: Floats  # [variable]: what is added before the logarithm, or NaN on a linear scale.
    center: Floats
    spread: Floats
    origin: float | None  # Of the time. With None, each recording counts from its own first row.
    span: float
    grid: Floats  # The knots that all recordings share, from 0 to 1.
    events: Mask  # [input]
    input_center: Floats
    input_spread: Floats

    @classmethod
    def fit(cls, data: Measurements, logarithmic: Mask) -> "Units":
        rows = np.concatenate(data.values)
        least_positive = np.where(rows > 0, rows, np.inf).min(0)
        offset = np.where(logarithmic, np.where((rows == 0).any(0), least_positive / 2, 0), np.nan)
        center, spread = _moments(_to_scale(rows, offset))

        first, last = (np.array([t[end] for t in data.times]) for end in (0, -1))
        shared = last.max() - first.min() <= _OWN_ORIGINS * (last - first).max()
        since = np.concatenate([t - (first.min() if shared else t[0]) for t in data.times])
        turns = np.median([_turns(_to_scale(x, offset) / spread) for x in data.values[:_SURVEYED]])
        levels = np.linspace(0, 1, int(np.clip(_KNOTS_PER_TURN * turns, *_KNOTS)))
        # Knots go where the samples are.
        place = np.unique(since / since.max(), return_counts=True)
        share = (place[1].cumsum() - place[1] / 2) / len(since)
        grid = np.interp(levels, (share - share[0]) / np.ptp(share), place[0])

        events = _find_events(data.inputs)
        held = np.concatenate([_held(u, events) for u in data.inputs])
        input_center, input_spread = _moments(held)
        sizes = np.abs(np.nan_to_num(held)).max(0, initial=0) / 2
        return cls(
            offset,
            center,
            spread,
            float(first.min()) if shared else None,
            float(since.max()),
            grid,
            events,
            np.where(events, 0, input_center),
            np.where(events, sizes, input_spread),
        )

    def to_tree(self) -> Tree:
        return {
            "offset": self.offset,
            "center": self.center,
            "spread": self.spread,
            "origin": self.origin,
            "span": self.span,
            "grid": self.grid,
            "events": self.events,
            "input_center": self.input_center,
            "input_spread": self.input_spread,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Units":
        return cls(**{field.name: tree[field.name] for field in fields(cls)})

    def standard(self, values: Floats) -> Floats:
        return (_to_scale(values, self.offset) - self.center) / self.spread

    def natural(self, standard: Floats) -> Floats:
        """The inverse of `standard`."""
        values = self.center + self.spread * standard
        powers = (np.exp(values.clip(max=300)) - self.offset).clip(0)
        return np.where(np.isnan(self.offset), values, powers)

    def elapsed(self, times: Floats) -> Floats:
        """In spans. Before the origin, the state waits at its start."""
        return ((times - (times[0] if self.origin is None else self.origin)) / self.span).clip(0)

    def held(self, inputs: Floats) -> Floats:
        """Where a recording never gives an input, it has its usual value."""
        held = _held(inputs, self.events)
        return np.where(np.isnan(held), self.input_center, held)

    def batch(self, data: Measurements) -> Batch:
        recordings = [self._read(*parts) for parts in zip(data.values, data.times, data.inputs, strict=True)]
        values, clock, knot, since, *by_knot = (_stack(list(part)) for part in zip(*recordings, strict=True))
        seen = _stack([np.isfinite(x) for x in data.values])
        return Batch(values.mT, seen.mT, clock, knot, since, *(part.float() for part in by_knot))

    def _read(self, values: Floats, times: Floats, inputs: Floats) -> tuple[np.ndarray, ...]:
        t = self.elapsed(times)
        if t[-1] > _FARTHEST:
            raise ValueError(
                f"The time {times[-1]:g} lies over {_FARTHEST} times as far out as the fitted recordings "
                "went. Are its unit and its origin the same?"
            )
        held = (self.held(inputs) - self.input_center) / self.input_spread
        amounts = np.nan_to_num(inputs) * self.events / self.input_spread
        change = np.abs(np.diff(held, axis=0, prepend=held[:1])).sum(1)
        largest = np.argsort(-change, kind="stable")[: min(_MOST_CHANGES, np.count_nonzero(change))]
        pace = max(self.grid[-1] - self.grid[-2], 1 / len(self.grid))
        shared = np.append(self.grid, np.arange(1 + pace, t[-1] + 2 * pace, pace))
        shared = shared[: np.searchsorted(shared, t[-1], "right") + 1]
        bounds = np.union1d(shared, np.append(t[largest], t[amounts.any(1)]))
        knots, steps = bounds[:-1], np.diff(bounds)

        # Each row's input holds until the next row, and the first one's from the origin on.
        edges = np.concatenate([[0], t[1:], bounds[-1:]])
        integrals = np.cumsum(np.vstack([0 * held[:1], held * np.diff(edges)[:, None]]), 0)
        means = [np.diff(np.interp(bounds, edges, each)) / steps for each in integrals.T]
        knot, kicks = np.searchsorted(knots, t, "right") - 1, np.zeros((len(knots), len(self.events)))
        np.add.at(kicks, knot, amounts)
        drives = np.column_stack([*means, 4 * self._clock(knots).clip(max=1) - 2])
        since = (t - knots[knot]).astype(np.float32)
        return np.nan_to_num(self.standard(values)), self._clock(t), knot, since, steps, drives, kicks

    def _clock(self, t: Floats) -> Floats:
        return np.interp(t, self.grid, np.linspace(0, 1, len(self.grid))) + (t - 1).clip(0)


def _to_scale(values: Floats, offset: Floats) -> Floats:
    if (wrong := values + offset <= 0).any():
        raise ValueError(
            f"X holds {values[wrong][0]:g} in a variable that is modelled on a log scale. Mark such values "
            "as missing, or fit on a linear scale."
        )
    return np.where(np.isnan(offset), values, np.log(values + offset))


def _moments(rows: Floats) -> tuple[Floats, Floats]:
    center, spread = np.nanmean(rows, 0), np.nanstd(rows, 0)
    return center, np.where(spread > 1e-13 * np.abs(center), spread, np.where(center, np.abs(center), 1))


def _turns(standard: Floats) -> int:
    """The most peaks and troughs that any variable has, well above its noise."""
    counts = [0]
    for column in standard.T:
        if len(x := column[np.isfinite(column)]) > 3:
            least = 0.5 + 4 * np.median(np.abs(np.diff(x, 3))) / 3
            counts.append(sum(len(find_peaks(sign * x, prominence=least)[0]) for sign in (1, -1)))
    return max(counts)


def _find_events(inputs: list[Floats]) -> Mask:
    """Inputs such as doses, which are 0 or missing in all but a few rows that stand alone."""
    on = [np.nan_to_num(u) != 0 for u in inputs]
    count, rows = sum(x.sum(0) for x in on), sum(map(len, on))
    alone = count - sum((x[1:] & x[:-1]).sum(0) for x in on)
    return np.asarray((count > 0) & (count <= _RARE * rows) & (alone >= _ISOLATED * count))


def _held(inputs: Floats, events: Mask) -> Floats:
    """The last known value of each input, and the size of the last event."""
    if not events.any() and not np.isnan(inputs).any():
        return inputs
    last = pd.DataFrame(np.where(events & (inputs == 0), np.nan, inputs)).ffill()
    return np.where(events, last.fillna(0), last.bfill())


def _stack(arrays: list[np.ndarray]) -> Tensor:
    """Pads the first axis of each with zeros."""
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(x) for x in arrays], batch_first=True)

"""Recordings as users give them: at any times, and with NaN for what is missing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crl.validation import Floats

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Measurements:
    """Each list has an entry for every trajectory, without padding."""

    values: list[Floats]  # [time, variable], with the features of objects side by side.
    times: list[Floats]  # [time], which never fall.
    inputs: list[Floats]  # [time, input]
    groups: NDArray[np.intp]  # [trajectory]: the recording that it belongs to, counted from 0.
    rows: list[NDArray[np.intp]] | None = None  # Where these were in the user's padded arrays.

    def __len__(self) -> int:
        return len(self.values)

    def select(self, chosen: Iterable[int]) -> "Measurements":
        index = list(chosen)
        values, times, inputs = ([part[n] for n in index] for part in (self.values, self.times, self.inputs))
        return Measurements(values, times, inputs, np.unique(self.groups[index], return_inverse=True)[1])

    def keep(self, rows: Sequence[Any]) -> "Measurements":
        """An index for each trajectory."""
        parts = (self.values, self.times, self.inputs)
        values, times, inputs = ([x[own] for x, own in zip(part, rows, strict=True)] for part in parts)
        return Measurements(values, times, inputs, self.groups)

    def until(self, ends: Iterable[int]) -> "Measurements":
        return self.keep([slice(end) for end in ends])

    def thinned(self, most: int) -> "Measurements":
        """To about so many evenly spread values. Every row in which an input changes stays."""
        rows = []
        for seen, u in zip(self._seen(), self.inputs, strict=True):
            chosen = seen & ((seen.cumsum() - 1) % -(-seen.sum() // most) == 0)
            changes = np.diff(np.nan_to_num(u), axis=0, prepend=np.inf).any(1)
            rows.append(chosen | (changes if changes.sum() <= most else False))
        return self.keep(rows)

    def with_rows(
        self, times: Sequence[Floats], inputs: Sequence[Floats] | None = None
    ) -> tuple["Measurements", list[NDArray[np.intp]]]:
        """Adds rows without values at these times, and says where they went."""
        merged, places = Measurements([], [], [], self.groups), []
        for n, new in enumerate(times):
            x, t, u = self.values[n], self.times[n], self.inputs[n]
            order = np.argsort(np.append(t, new), kind="stable")
            drives = np.full((len(new), u.shape[1]), np.nan) if inputs is None else inputs[n]
            merged.values.append(np.vstack([x, np.full((len(new), x.shape[1]), np.nan)])[order])
            merged.times.append(np.append(t, new)[order])
            merged.inputs.append(np.vstack([u, drives])[order])
            places.append(np.argsort(order)[len(t) :])
        return merged, places

    def hide(self, rows: Iterable[Mask]) -> "Measurements":
        values = [np.where(hidden[:, None], np.nan, x) for x, hidden in zip(self.values, rows, strict=True)]
        return replace(self, values=values)

    def every(self, period: int, phase: int) -> list[Mask]:
        """Of the rows with a value, those whose number leaves this remainder. It spares a lone row."""
        return [seen & (seen.cumsum() % period == phase) & (seen.sum() > 1) for seen in self._seen()]

    def later_halves(self) -> list[Mask]:
        return [seen & (seen.cumsum() > (seen.sum() + 1) // 2) for seen in self._seen()]

    def spread(self) -> Floats:
        """[variable]: the standard deviation, or 1 for a constant."""
        rows = np.ma.masked_invalid(np.concatenate(self.values))
        spread = rows.std(0).filled(0)
        return np.where(spread > 1e-13 * np.abs(rows.mean(0).filled(0)), spread, 1)

    def errors(self, found: Iterable[Floats], rows: Iterable[Mask]) -> Floats:
        """[row, variable]: what `found` misses in these rows. It is NaN where nothing was measured."""
        return np.concatenate([(x - y)[at] for x, y, at in zip(self.values, found, rows, strict=True)])

    def _seen(self) -> list[Mask]:
        return [np.isfinite(x).sum(1) > 0 for x in self.values]


def root_mean_square(errors: Floats) -> float:
    """Of those that are not NaN, or 0."""
    known = errors[~np.isnan(errors)]
    return float(np.sqrt(np.mean(known**2))) if known.size else 0.0

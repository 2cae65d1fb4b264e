"""What a short stretch of signal looks like: where it lies, how much it moves, and in what pattern."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import find_peaks

from crl.validation import Floats

LEAST_SPAN, _USUAL_SPANS, _LONGEST_CYCLE = 6, (32, 48), 512
_LEAST_VARIANCE = 1e-5  # Of a channel's own, so that a signal which stands still has a finite logarithm.
_FARTHEST = 100.0  # Standard deviations. A glitch beyond it would spoil the running sums.
_CLEAR_CYCLE = 0.2  # The autocorrelation at which a peak counts.
_SURVEYED_FRAMES, _SURVEYED_STRETCHES = 4096, 30
_ALL = slice(None)


class Features(NamedTuple):
    """Each is [frame, feature], and NaN for a channel that is missing there."""

    location: Floats  # Each channel's running mean.
    noise: Floats  # The logarithms of the running sizes of its swings, and then of its steps.
    dynamics: Floats  # The last frames, from the oldest on, less that mean and in units of those swings.

    def take(self, frames: slice | np.ndarray) -> "Features":
        return Features(*(part[frames] for part in self))


def describe(
    channels: Floats, span: int, lags: int, causal: bool = False, frames: slice | np.ndarray = _ALL
) -> Features:
    """Of standardised channels [frame, channel], over `span` frames around each frame, or up to it."""
    channels = channels.clip(-_FARTHEST, _FARTHEST)
    steps = np.diff(channels, axis=0, prepend=np.nan)
    mean, square, step = np.split(
        running_mean(np.hstack([channels, channels**2, steps**2]), span, causal), 3, 1
    )
    mean, sizes = mean[frames], np.sqrt(np.hstack([square - mean**2, step])[frames].clip(0) + _LEAST_VARIANCE)
    padded = np.pad(channels, ((lags, 0), (0, 0)), constant_values=np.nan)
    recent = np.lib.stride_tricks.sliding_window_view(padded, lags + 1, 0).transpose(0, 2, 1)[frames]
    scaled = ((recent - mean[:, None]) / sizes[:, None, : mean.shape[1]]).astype(
        float if causal else np.float32
    )
    if (absent := np.isnan(scaled)).any():
        scaled[np.broadcast_to(absent.any(1, keepdims=True), scaled.shape)] = np.nan
    return Features(mean, np.log(sizes), scaled.reshape(len(mean), -1))


def running_mean(values: Floats, span: int, causal: bool = False) -> Floats:
    """Of the values [frame, column] that are there. It is NaN where under a quarter of a span is."""
    known, ahead = ~np.isnan(values), 0 if causal else span // 2
    sums, counts = (
        np.pad(part, ((span - ahead, ahead), (0, 0))).cumsum(0)
        for part in (np.where(known, values, 0), known)
    )
    counts = counts[span:] - counts[:-span]
    return (sums[span:] - sums[:-span]) / np.where(4 * counts >= span, counts, np.nan)


def bridge(values: Floats, longest: int, causal: bool = False) -> Floats:
    """Fills up to `longest` frames from the edge of a gap, by a straight line or else by the last value."""
    if not np.isnan(values).any():
        return values
    table = pd.DataFrame(values)
    return (table.ffill(limit=longest) if causal else table.interpolate(limit=longest)).to_numpy()


def choose_span(stretches: list[list[Floats]]) -> int:
    """About a cycle of the motion, or half of a long one, from each regime's stretches.

    Most must hold two.
    """
    cycle = np.median([cycle for own in stretches if (cycle := _cycle(own))] or [0])
    length = min(_usual_length(own) for own in stretches)
    wanted = np.clip(cycle, _USUAL_SPANS[0], max(_USUAL_SPANS[1], cycle / 2))
    return int(min(wanted, max(length / 2, 2 * LEAST_SPAN), max(length, LEAST_SPAN)))


def _usual_length(stretches: list[Floats]) -> int:
    """That of the stretch in which the median frame lies."""
    lengths = np.sort([len(stretch) for stretch in stretches])
    return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)])


def _cycle(stretches: list[Floats]) -> float:
    """The median lag of the highest peak of the autocorrelation, or 0 if most stretches have none."""
    lags = []
    for stretch in stretches[:: -(-len(stretches) // _SURVEYED_STRETCHES)]:
        table = pd.DataFrame(stretch[:_SURVEYED_FRAMES])
        swings = ((table - table.mean()) / table.std()).fillna(0).to_numpy()
        power = np.abs(np.fft.rfft(swings, 2 * len(swings), axis=0)) ** 2
        covariance = np.fft.irfft(power.sum(1))[: min(len(swings), _LONGEST_CYCLE)]
        correlation = covariance / max(covariance[0], _LEAST_VARIANCE)
        peaks = find_peaks(correlation, _CLEAR_CYCLE, prominence=_CLEAR_CYCLE)[0]
        lags.append(peaks[correlation[peaks].argmax()] if len(peaks) else 0)
    return float(np.median(lags))

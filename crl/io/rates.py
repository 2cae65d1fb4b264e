"""Chooses the rate at which to model the recordings."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crl.io.sampling import Piece, resample, round_rate
from crl.validation import Floats

SLOWER = 1.2  # A recording whose rate is lower by more than this factor would get invented frames.
# A step should move the livelier columns by under half of their spread: above noise, yet predictable.
_LARGEST_STEP, _LIVELY, _LEAST_FRAMES, _PIECES_TO_SURVEY = 0.42, 0.75, 30, 200
_FRAMES_A_CYCLE = 3  # Averaging then leaves over 0.8 of an oscillation's amplitude.
_BAND = 8  # Frequencies. A line in the spectrum is four wide.
_MUCH, _LITTLE, _PEAK = 0.5, 2e-3, 100  # Two shares of a column's variance, and a peak's height.


def choose_rate(pieces: Sequence[Piece], moving: NDArray[np.intp], names: Sequence[str]) -> float:
    """The lowest of the files' rates, divided by as much as leaves the motion smooth and the pieces long.

    `moving` are the values that change, and `names` those of all values and inputs.
    """
    rates = np.array([piece.rate for piece in pieces])
    rate = round_rate(float(np.median(rates[rates < 1.1 * rates.min()])))
    sample = pieces[:: -(-len(pieces) // _PIECES_TO_SURVEY)]
    stride = _smooth_stride([resample(piece, rate).values for piece in sample], moving)
    for piece in sample if stride > 1 or rates.max() > SLOWER * rate else ():
        for name, column in zip(names, piece.values.T, strict=True):
            frequency = _fastest_signal(column) * piece.rate
            if 2 * frequency > rate and piece.rate > SLOWER * rate:
                raise ValueError(
                    f"{pieces[int(rates.argmin())].recording} has {rate:.4g} frames a second, at which the "
                    f"fast changes of {name!r} in {piece.recording} would be lost. Leave the slower "
                    f"recordings out, or accept that with --rate {rate:g}."
                )
            if frequency:
                stride = max(1, min(stride, int(rate / frequency / _FRAMES_A_CYCLE)))
    return rate / stride


def _smooth_stride(survey: list[Floats], moving: NDArray[np.intp]) -> int:
    spread = np.average([[x[:, n].var() for n in moving] for x in survey], 0, [len(x) for x in survey])
    surveyed, spread = moving[spread > 0], spread[spread > 0]  # A column may change only outside the survey.
    stride, length = 1, np.median([len(x) for x in survey])
    while len(surveyed) and (longer := stride + max(1, stride // 4)) <= length / _LEAST_FRAMES:
        steps = [np.diff(x[::longer], axis=0) for x in survey]
        squares = np.sum([np.einsum("tc,tc->c", step, step) for step in steps], 0) / sum(map(len, steps))
        if np.quantile(np.sqrt(squares[surveyed] / spread), _LIVELY) > _LARGEST_STEP:
            break
        stride = longer
    return stride


def _fastest_signal(column: Floats) -> float:
    """The highest frequency, in cycles a frame, at which there is more than noise to lose. Or 0.

    That is where the spectrum rises again after a valley, or else the frequency above which lies much of the
    variance that is left without the trend and the white noise.
    """
    size = len(column)
    if size < 2 * _LEAST_FRAMES or np.ptp(column) <= 1e-14 * abs(column[0]):
        return 0.0
    span = np.ptp(column)
    centred, places = (column - column.mean()) / span, np.linspace(-1, 1, size)
    centred -= places * (places @ centred) / (places @ places)
    if np.ptp(centred) < max(1e-5, 1e-13 * abs(column[0]) / span):  # A ramp, and its rounding.
        return 0.0
    centred *= np.hanning(size)
    power = np.abs(np.fft.rfft(centred)) ** 2
    total, noise = power.sum(), np.median(power) / np.log(2)
    above, count = np.cumsum(power[::-1] - noise)[::-1], np.arange(len(power), 0, -1)
    broad = np.flatnonzero(above - 6 * noise * np.sqrt(count) > _MUCH * total).max(initial=0)
    bands = power[: len(power) // _BAND * _BAND].reshape(-1, _BAND)
    valleys = np.maximum(np.minimum.accumulate(np.median(bands, 1)), noise)
    peak = np.flatnonzero(
        (bands.max(1) > _PEAK * valleys)
        & (bands.sum(1) > _LITTLE * total)
        & (bands.max(1) > _PEAK * np.roll(valleys, 1))
    ).max(initial=0)
    return max(broad, peak and peak * _BAND + bands[peak].argmax()) / size

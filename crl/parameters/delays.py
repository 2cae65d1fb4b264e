"""How late each input acts, and so how far back a step must read the inputs and the state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from crl.parameters.lag import choose_lag, smooth_features
from crl.parameters.scaling import Standard, as_differences, cut_windows
from crl.validation import Floats

_LONGEST_DELAY, _MOST_STEPS, _STEPS_A_FEATURE = 6, 8000, 4
_RIDGE, _LEAST_ERROR = 1e-2, 1e-4
_FREE = 0.02  # The least share of an input that the state must leave open. Else it is only a feedback law.
# These are logarithms of a ratio of errors: by chance, times the steps; for an input that acts at all; and
# for a variable on which it acts later than on the others.
_CHANCE, _ACTS, _ACTS_APART = 5.0, 0.05, 0.5


class Lags(NamedTuple):
    frames: int  # That a step is given.
    states: int  # Of those, the last ones whose state it reads. More would betray the parameters.


def choose_lags(states: Sequence[Floats], inputs: Sequence[Floats]) -> Lags:
    lag = choose_lag(states, inputs)
    delays = _find_delays(states, inputs, lag)
    if not (latest := int(delays.max(initial=0))):
        return Lags(lag, lag)
    # The older frames may have been needed only for their inputs.
    usable = [n for n, x in enumerate(states) if len(x) > latest + 2]
    late = [
        np.take_along_axis(inputs[n], np.arange(latest, len(inputs[n]))[:, None] - delays, 0) for n in usable
    ]
    lag = choose_lag(
        [states[n][latest:] for n in usable],
        [np.hstack([inputs[n][latest:], own]) for n, own in zip(usable, late, strict=True)],
    )
    return Lags(lag if latest < lag else latest + lag, lag)


def _find_delays(states: Sequence[Floats], inputs: Sequence[Floats], lag: int) -> NDArray[np.intp]:
    """[input]: in frames, by where a window of its frames best predicts the step.

    Old inputs help a little even if they do not act, since the state that they led to betrays the parameters.
    So the prediction also knows one more frame of the state, which betrays them better.
    """
    delays, width = np.zeros(inputs[0].shape[1], np.intp), lag + 1
    longest = min(_LONGEST_DELAY + 1 + width, 2 * int(np.median([len(x) for x in states])) // 3)
    if not len(delays) or longest <= width:
        return delays
    usable = [n for n, x in enumerate(states) if len(x) > longest]
    past, drives, change = cut_windows([states[n] for n in usable], [inputs[n] for n in usable], longest)
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(past))[:_MOST_STEPS]
    state = as_differences(past[rows].reshape(len(rows), -1, longest)[..., -width:])
    state, change, drives = (
        Standard.of(x)(x) for x in (state, change[rows].reshape(len(rows), -1), drives[rows, :, ::-1])
    )
    present = smooth_features(state[..., :lag].reshape(len(rows), -1), rng)[
        :, : len(rows) // _STEPS_A_FEATURE
    ]
    free = _residuals(present, drives[..., 0]).var(0) > _FREE
    left = _residuals(
        np.hstack([present, state[..., lag]]), np.hstack([drives.reshape(len(rows), -1), change])
    )
    gram, columns = left.T @ left / len(rows), np.arange(drives[0].size).reshape(drives[0].shape)
    for n in np.flatnonzero(free):
        others = np.delete(columns, n, 0).ravel()
        windows = np.lib.stride_tricks.sliding_window_view(columns[n], width)
        errors = np.log([_errors(gram, np.append(others, own), columns.size) for own in windows])
        chance = _CHANCE / len(rows)
        delays[n] = max(
            _best_window(errors.sum(1), chance * errors.shape[1], _ACTS),
            *(_best_window(own, chance, _ACTS_APART) for own in errors.T),
        )
    return delays.clip(max=_LONGEST_DELAY)


def _best_window(errors: Floats, chance: float, least: float) -> int:
    """Of those that are as good as the best, the oldest, whose newest frame is then the first to act."""
    best = int(errors.argmin())
    while best + 1 < len(errors) and errors[best + 1] < errors.min() + chance:
        best += 1
    return best if errors[best:].max() - errors[best] > least + chance else 0


def _residuals(design: Floats, values: Floats) -> Floats:
    return values - Ridge(_RIDGE).fit(design, values).predict(design).reshape(values.shape)


def _errors(gram: Floats, given: NDArray[np.intp], first: int) -> Floats:
    """The mean squared errors of the columns from `first` on, when they are regressed on those `given`."""
    products = gram[given, first:]
    slopes = np.linalg.solve(gram[np.ix_(given, given)] + 1e-6 * np.eye(len(given)), products)
    return gram.diagonal()[first:] - np.sum(products * slopes, 0) + _LEAST_ERROR

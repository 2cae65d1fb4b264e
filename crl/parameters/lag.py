"""How many frames a step must read."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV

from crl.parameters.scaling import Standard, as_differences, cut_windows
from crl.validation import Floats

_LONGEST = 4
_MOST_STEPS = 8000
_RANDOM_FEATURES = 100
# More history always helps a little, since it betrays the parameters. So a lag falls short only if some
# variable is predictable from more, and this one explains a small part of what more would.
_PREDICTABLE, _ENOUGH = 0.4, 0.3
# History also betrays a parameter that adds a constant to each step. So a lag serves as well if, with such a
# constant for each recording, it leaves at most this multiple of what more history leaves, plus this share.
_AS_GOOD, _NEGLIGIBLE = 1.5, 0.01
_LEAST_RECORDINGS = 20
_LEAST_STEPS_FOR_FOREST = 1000


def choose_lag(states: Sequence[Floats], inputs: Sequence[Floats]) -> int:
    """The least lag that serves every variable."""
    longest = min(_LONGEST, int(np.median([len(x) for x in states])) - 2)
    usable = [n for n, x in enumerate(states) if len(x) > longest]
    past, drives, change = cut_windows([states[n] for n in usable], [inputs[n] for n in usable], longest)
    lengths = [len(states[n]) - longest for n in usable]
    owner, rng = np.repeat(np.arange(len(usable)), lengths), np.random.default_rng(0)
    history = np.concatenate([past.reshape(len(past), -1, longest), drives], 1)
    change = change.reshape(len(past), -1)
    rows = rng.permutation(len(past))[:_MOST_STEPS]
    varies = Standard.of(change[rows])(change[rows]).any(0)
    if longest == 1 or not varies.any():
        return 1
    change, in_order = change[:, varies], np.sort(rows)

    explained = _explained(history[rows], change[rows], None, rng)
    best = explained.max(0)
    serves = (best < _PREDICTABLE) | (explained >= _ENOUGH * best)
    if not serves[0].all():
        few = rng.permutation(len(usable))[: max(_LEAST_RECORDINGS, int(_MOST_STEPS / np.mean(lengths)))]
        rows = rng.permutation(np.flatnonzero(np.isin(owner, few)))[:_MOST_STEPS]
        left = 1 - _explained(history[rows], change[rows], owner[rows], rng)
        serves |= left <= _AS_GOOD * (1 - best) + _NEGLIGIBLE
    for lag, served in enumerate(serves[:-1], 1):
        # Smooth features can miss a strongly nonlinear law, so a forest gives a second opinion.
        known = as_differences(history[in_order, :, -lag:]).reshape(len(in_order), -1)
        if all(_by_forest(known, change[in_order, n]) >= _ENOUGH * best[n] for n in np.flatnonzero(~served)):
            return lag
    return longest


def smooth_features(linear: Floats, rng: np.random.Generator) -> Floats:
    """Standardised columns, and then random smooth functions of them."""
    phases = linear @ rng.normal(0, linear.shape[1] ** -0.5, (linear.shape[1], _RANDOM_FEATURES))
    return np.hstack([linear, 0.2 * np.cos(phases + rng.uniform(0, 2 * np.pi, _RANDOM_FEATURES))])


def _left(design: Floats, change: Floats) -> Floats:
    """[variable]: the leave-one-out error of ridge regression."""
    ridge = RidgeCV([1e-2, 1, 1e2], store_cv_results=True).fit(design, change)
    return ridge.cv_results_.mean(0).reshape(change.shape[1], -1).min(1)


def _by_forest(known: Floats, change: Floats) -> float:
    """R² on the last quarter of the steps, since neighbouring steps would give each other away."""
    split = 3 * len(known) // 4
    if split < _LEAST_STEPS_FOR_FOREST:
        return 0.0
    known, change = Standard.of(known)(known), Standard.of(change)(change)
    forest = ExtraTreesRegressor(20, min_samples_leaf=3, max_features=min(known.shape[1], 16), random_state=0)
    errors = forest.fit(known[:split], change[:split]).predict(known[split:]) - change[split:]
    return 1 - np.mean(errors**2) / max(change[split:].var(), 1e-12)


def _explained(
    history: Floats, change: Floats, owner: NDArray[np.intp] | None, rng: np.random.Generator
) -> Floats:
    """[lag, variable]: leave-one-out R², by ridge regression on the history and smooth functions of it.

    With `owner`, each step's recording, every recording has an intercept of its own.
    """
    history = as_differences(history)
    history, change, shares = Standard.of(history)(history), Standard.of(change)(change), []
    freedom = 1 if owner is None else 1 - len(np.unique(owner)) / len(owner)
    for lag in range(1, history.shape[-1] + 1):
        design = smooth_features(history[..., :lag].reshape(len(history), -1), rng)
        left = _left(_centred(design, owner), _centred(change, owner))
        shares.append(1 - left / freedom if freedom else np.zeros_like(left))
    return np.array(shares)


def _centred(values: Floats, owner: NDArray[np.intp] | None) -> Floats:
    return (
        values if owner is None else values - pd.DataFrame(values).groupby(owner).transform("mean").to_numpy()
    )

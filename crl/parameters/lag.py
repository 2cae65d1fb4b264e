"""How many frames a step must read."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import RidgeCV

from crl.parameters.scaling import Standard, as_differences, cut_windows
from crl.validation import Floats

_LONGEST = 4
_MOST_STEPS = 8000
_RANDOM_FEATURES = 100
# More history always helps a little, since it betrays the parameters. So a lag falls short only if some
# variable is predictable from more, and this one explains a small part of what more would.
_PREDICTABLE, _ENOUGH = 0.4, 0.3


def choose_lag(states: Sequence[Floats], inputs: Sequence[Floats]) -> int:
    """The least lag that serves every variable."""
    longest = min(_LONGEST, int(np.median([len(x) for x in states])) - 2)
    usable = [n for n, x in enumerate(states) if len(x) > longest]
    past, drives, change = cut_windows([states[n] for n in usable], [inputs[n] for n in usable], longest)
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(past))[:_MOST_STEPS]
    history = np.concatenate([past[rows].reshape(len(rows), -1, longest), drives[rows]], 1)
    history, change = as_differences(history), change[rows].reshape(len(rows), -1)
    history, change = Standard.of(history)(history), Standard.of(change)(change)
    if longest == 1 or not change.any():
        return 1
    change = change[:, change.any(0)]

    explained = np.array([_explained(history[..., :lag], change, rng) for lag in range(1, longest + 1)])
    best = explained.max(0)
    serves = ((best < _PREDICTABLE) | (explained >= _ENOUGH * best)).all(1)
    return int(serves.argmax()) + 1 if serves.any() else longest


def _explained(history: Floats, change: Floats, rng: np.random.Generator) -> Floats:
    """Each variable's leave-one-out R², by ridge regression on the history and smooth functions of it."""
    linear = history.reshape(len(history), -1)
    phases = linear @ rng.normal(0, linear.shape[1] ** -0.5, (linear.shape[1], _RANDOM_FEATURES))
    design = np.hstack([linear, 0.2 * np.cos(phases + rng.uniform(0, 2 * np.pi, _RANDOM_FEATURES))])
    ridge = RidgeCV([1e-2, 1, 1e2], store_cv_results=True).fit(design, change)
    return 1 - ridge.cv_results_.mean(0).reshape(change.shape[1], -1).min(1)

"""What a controller's log may hide: resets that nobody marked, and inputs that only follow the state."""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from crl.parameters import lattice
from crl.parameters.lag import smooth_features
from crl.parameters.measurements import Mask, Measurements
from crl.parameters.scaling import Standard, as_differences, cut_windows
from crl.validation import Floats

_MOST_STEPS, _CHUNK, _ROUNDS, _RIDGE = 6000, 20_000, 5, 1e-3
# Typical errors of a smooth prediction, from which a step is a jump. One variable needs twice that.
_UNUSUAL = 8.0
# In a variable's spread: the jump that shows a reset, and the least that counts then.
_FAR, _NEAR = 0.25, 0.05
_MOST_RESETS = 0.1  # The share of the steps. More jumps than that are the dynamics.
_LEAST_RESETS = 3


def find_resets(even: Measurements) -> list[Mask] | None:
    """For each frame, whether a reset follows it. None if there is no reset at all.

    A reset moves most variables at once. A collision or a wrapped angle moves only some, and stays.
    """
    before, after = (np.concatenate([x[rows] for x in even.values]) for rows in (slice(-1), slice(1, None)))
    change, spread = after - before, even.spread()
    moving = change.any(0)
    far = np.abs(change[:, moving]) > _FAR * spread[moving]
    if moving.sum() < 2 or not (far.mean(1) > 0.5).any():
        return None
    known = np.hstack([before, np.concatenate([u[:-1] for u in even.inputs])])
    change = change[:, moving] / spread[moving]
    errors = np.abs(_robust_errors(Standard.of(known)(known), change))
    sizes, usual = np.minimum(errors, np.abs(change)), 1.48 * np.median(errors, 0)
    resets, jumps = (
        np.mean((sizes > _FAR) & (errors > _UNUSUAL * usual), 1) > 0.5,
        ((sizes > _NEAR) & (errors > 2 * _UNUSUAL * usual)).any(1),
    )
    # Some resets land near where they left. If few jumps are of another kind, these are such resets.
    if resets.sum() >= _LEAST_RESETS and jumps.sum() <= 3 * resets.sum():
        resets |= jumps
    if not resets.any() or resets.mean() > _MOST_RESETS:
        return None
    return [
        np.append(own, False) for own in np.split(resets, np.cumsum([len(x) - 1 for x in even.values])[:-1])
    ]


def without_resets(even: Measurements, least: int) -> tuple[Measurements, np.ndarray, int]:
    """The stretches between the resets, the trajectory of each, and how many resets there were."""
    if (resets := find_resets(even)) is not None:
        parts, owner = lattice.cut(even, resets)
        kept = np.flatnonzero([len(x) >= least for x in parts.values])
        if np.isin(even.groups, parts.groups[kept]).all():
            return parts.select(kept), owner[kept], int(sum(map(np.sum, resets)))
    return even, np.arange(len(even)), 0


def feedback(states: list[Floats], inputs: list[Floats], lag: int) -> Floats:
    """[input]: the share of its variance that the frames of its step predict, in other recordings."""
    if not inputs[0].shape[1]:
        return np.zeros(0)
    past, drives, _ = cut_windows(states, inputs, lag)
    rows = slice(None, None, 1 + len(past) // _MOST_STEPS)
    known, wanted = as_differences(past[rows]).reshape(len(past[rows]), -1), drives[rows, :, -1]
    known, wanted, split = Standard.of(known)(known), Standard.of(wanted)(wanted), 3 * len(known) // 4
    design = smooth_features(known, np.random.default_rng(0))
    guesses = [
        part[split:]
        @ np.linalg.solve(
            part[:split].T @ part[:split] + _RIDGE * np.eye(part.shape[1]), part[:split].T @ wanted[:split]
        )
        for part in (np.insert(x, 0, 1, 1) for x in (known, design))
    ]
    left = np.min([np.mean((guess - wanted[split:]) ** 2, 0) for guess in guesses], 0)
    for n in np.flatnonzero((left > 0.01) & (left < 0.6)):  # A law that saturates or switches takes a forest.
        forest = ExtraTreesRegressor(20, random_state=0).fit(known[:split], wanted[:split, n])
        errors = np.sort((forest.predict(known[split:]) - wanted[split:, n]) ** 2)
        # It is unsure at the switch itself.
        left[n] = min(left[n], errors[: int(0.9 * len(errors)) + 1].mean())
    return (1 - left / wanted[split:].var(0).clip(1e-12)).clip(0, 1) * (wanted[split:].var(0) > 1e-12)


def _robust_errors(known: Floats, change: Floats) -> Floats:
    def design(rows: np.ndarray | slice) -> Floats:
        return np.insert(smooth_features(known[rows], np.random.default_rng(0)), 0, 1, 1)

    rows = np.random.default_rng(0).permutation(len(known))[:_MOST_STEPS]
    sample, wanted, weights = design(rows), change[rows], np.ones((len(rows), 1))
    # With few steps, the smooth features could learn the jumps themselves.
    ridge = np.diag(np.where(np.arange(sample.shape[1]) > known.shape[1], _RIDGE + 100 / len(rows), _RIDGE))
    for _ in range(_ROUNDS):
        slopes = np.linalg.solve(sample.T @ (weights * sample) + ridge, sample.T @ (weights * wanted))
        errors = np.abs(wanted - sample @ slopes)
        weights = 1 / (1 + np.mean((errors / (3 * np.median(errors, 0) + 1e-9)) ** 2, 1, keepdims=True))
    chunks = (slice(first, first + _CHUNK) for first in range(0, len(known), _CHUNK))
    return np.concatenate([change[chunk] - design(chunk) @ slopes for chunk in chunks])

"""Weights that can only switch: a hidden Markov model over each regime's likelihood."""

import numpy as np
from scipy.special import softmax

from crl.validation import Floats

_ITERATIONS, _FIRST_STAY = 20, 0.9


def soft_switching(log_likelihood: Floats) -> Floats:
    """From ``[recording, time, regime]`` to each regime's probability, averaged over the recordings."""
    return _baum_welch(log_likelihood)[0].mean(0)


def hard_switching(log_likelihood: Floats) -> Floats:
    """The most probable sequence of regimes for all recordings together, one-hot ``[time, regime]``."""
    shared = log_likelihood.sum(0)
    moves = np.log(_baum_welch(shared[None])[1])
    best, origins = shared[0], []
    for row in shared[1:]:
        scores = best[:, None] + moves
        origins.append(scores.argmax(0))
        best = scores.max(0) + row
    states = [best.argmax()]
    for origin in reversed(origins):
        states.append(origin[states[-1]])
    return np.eye(len(best))[states[::-1]]


def _baum_welch(log_likelihood: Floats) -> tuple[Floats, Floats]:
    """The posterior of the regimes, and the matrix of moves between them that fits best."""
    _, steps, regimes = log_likelihood.shape
    emissions = softmax(log_likelihood, -1)
    moves = prior = _FIRST_STAY * np.eye(regimes) + (1 - _FIRST_STAY) / regimes
    for _ in range(_ITERATIONS):
        past, future = emissions.copy(), np.ones_like(emissions)
        past[:, 0] = _normalised(past[:, 0])
        for t in range(1, steps):
            past[:, t] = _normalised(past[:, t - 1] @ moves * emissions[:, t])
            future[:, -t - 1] = _normalised((future[:, -t] * emissions[:, -t]) @ moves.T)
        before, after = past[:, :-1], (future * emissions)[:, 1:]
        after = after / np.sum(before @ moves * after, -1, keepdims=True)
        moves = _normalised(moves * np.einsum("rti,rtj->ij", before, after) + prior)
    return _normalised(past * future), moves


def _normalised(weights: Floats) -> Floats:
    return weights / weights.sum(-1, keepdims=True)

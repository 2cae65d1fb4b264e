"""A hidden Markov chain whose state lasts until a jump, at which it is drawn afresh."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from crl.validation import Floats

USUAL_RATE = 1e-3  # Jumps a frame, where nothing else is known.
_TINY, _LEAST_RATE = 1e-200, 1e-40  # They keep a state that is ruled out from underflowing.


def posterior(evidence: Floats, rate: float) -> Floats:
    """Each state's probability, from its log-likelihood [step, state] and the jumps a step."""
    likelihood = softmax(np.asarray(evidence, np.float64), 1) + _TINY
    rates = np.full(len(evidence), rate)
    # The chain is reversible, so the backward pass is the forward one on the steps in reverse.
    joint = _ahead(likelihood, rates) * likelihood * _ahead(likelihood[::-1], rates)[::-1]
    return joint / joint.sum(1, keepdims=True)


def foresight(evidence: Floats, rate: float, starts: NDArray[np.bool_]) -> Floats:
    """Each state's probability [step, state] before that step is seen. It begins afresh at the `starts`."""
    return _ahead(softmax(evidence, 1) + _TINY, np.where(np.roll(starts, -1), 1.0, rate))


def _ahead(likelihood: Floats, rates: Floats) -> Floats:
    """The forward pass, with the jumps after each step.

    It runs through all chunks side by side, twice: first from every state, to learn how each chunk begins.
    """
    steps, states = likelihood.shape
    length = math.isqrt(steps // 2) + 1
    spare = -steps % length
    rows = np.pad(likelihood, ((0, spare), (0, 0)), constant_values=1).reshape(-1, length, states)
    rates = np.pad(rates.clip(_LEAST_RATE), (0, spare), "edge").reshape(-1, length, 1)
    transfers, log_sizes = np.tile(np.eye(states), (len(rows), 1, 1)), np.zeros((len(rows), states))
    for t in range(length):
        transfers *= rows[:, t, None]
        log_sizes += np.log(transfers.sum(2))
        transfers = advance(transfers, rates[:, t, None])
    ahead, sizes = np.full_like(rows, 1 / states), softmax(log_sizes, 1)
    for n in range(1, len(rows)):
        belief = ahead[n - 1, 0] * sizes[n - 1] @ transfers[n - 1]
        ahead[n, 0] = belief / belief.sum()
    for t in range(1, length):
        ahead[:, t] = advance(ahead[:, t - 1] * rows[:, t - 1], rates[:, t - 1])
    return ahead.reshape(-1, states)[:steps]


def advance(belief: Floats, rate: Floats | float) -> Floats:
    """From weights [..., state] to the probabilities one step later."""
    return belief * ((1 - rate) / belief.sum(-1, keepdims=True)) + rate / belief.shape[-1]


def rate_of(probabilities: Floats, frames: int) -> float:
    """The jumps a frame of a posterior [step, state]. The usual rate counts as one more observed jump."""
    return (np.count_nonzero(np.diff(probabilities.argmax(1))) + 1) / (frames + 1 / USUAL_RATE)


def block_sums(values: Floats, block: int) -> Floats:
    """Along the first axis. The last block may be shorter."""
    if block == 1:
        return values
    whole = len(values) // block * block
    sums = values[:whole].reshape(-1, block, *values.shape[1:]).sum(1)
    return sums if whole == len(values) else np.concatenate([sums, values[whole:].sum(0, keepdims=True)])

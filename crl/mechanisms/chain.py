"""A hidden Markov chain whose state lasts until a jump, at which it is drawn afresh."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from crl.validation import Floats

USUAL_RATE = 1e-3  # Jumps a frame, where nothing else is known.
_TINY = 1e-200  # Keeps a state that one step rules out from underflowing for good.


def posterior(evidence: Floats, rate: float) -> Floats:
    """Each state's probability, from its log-likelihood [step, state] and the jumps a step."""
    likelihood = softmax(np.asarray(evidence, np.float64), 1) + _TINY
    # The chain is reversible, so the backward pass is the forward one on the steps in reverse.
    both, ahead = np.stack([likelihood, likelihood[::-1]], 1), np.empty((len(evidence), 2, evidence.shape[1]))
    belief = np.ones_like(both[0])
    for t, row in enumerate(both):
        ahead[t] = belief
        belief = advance(belief * row, rate)
    joint = ahead[:, 0] * likelihood * ahead[::-1, 1]
    return joint / joint.sum(1, keepdims=True)


def foresight(evidence: Floats, rate: float, starts: NDArray[np.bool_]) -> Floats:
    """Each state's probability [step, state] before that step is seen. It begins afresh at the `starts`."""
    likelihood, ahead = softmax(evidence, 1) + _TINY, np.full(evidence.shape, 1 / evidence.shape[1])
    for t in np.flatnonzero(~starts):
        ahead[t] = advance(ahead[t - 1] * likelihood[t - 1], rate)
    return ahead


def advance(belief: Floats, rate: float) -> Floats:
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

"""What the recipes share: their settings, their batches, and the figures by which a fit is judged."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata
from torch import Tensor

from crl.parameters import likelihood
from crl.parameters.decoders import Decoder, Prediction
from crl.parameters.transitions import Transitions
from crl.training import Figures
from crl.training.job import Job
from crl.validation import Floats

DECODER_BATCH = 256  # Its steps are drawn singly, so it needs fewer than the encoder.
NLL = "surprise"  # The column of `history_` that holds the negative log-likelihood.


class Settings(NamedTuple):
    max_steps: int
    kl_weight: float
    logit_weight: float


class Outcome(NamedTuple):
    """A restart's result on held-out data. Its cost is `loss + price * paths`."""

    loss: float
    paths: float
    price: float


def decode_sample(
    decoder: Decoder,
    steps: Transitions,
    params: Tensor,
    job: Job,
    warp: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Prediction, Tensor]:
    """The decoder's prediction for a random batch of `steps`, and its targets."""
    rows = steps.random_rows(job.ranks.share(DECODER_BATCH))
    params = params[steps.recording[rows]]
    return decoder(steps.states[rows], steps.inputs[rows], warp(params) if warp else params), steps.targets[
        rows
    ]


def rank_correlations(first: Tensor, second: Tensor) -> Floats:
    """[column of first, column of second]. It is 0 for a constant column."""
    a, b = (rankdata(x.numpy(force=True), axis=0) - (len(x) + 1) / 2 for x in (first, second))
    return a.T @ b / np.outer(*(np.linalg.norm(x, axis=0) for x in (a, b))).clip(1e-12)


def held_out_figures(prediction: Prediction, steps: Transitions) -> Figures:
    squares = (prediction.mean - steps.targets).square()
    nll = likelihood.negative_log_likelihood(
        squares, likelihood.variance(prediction.log_scale, likelihood.floor_for(squares))
    )
    return {
        "error": squares.mean().item(),
        NLL: nll.mean().item(),
        "paths": prediction.path_loss.item(),
    }

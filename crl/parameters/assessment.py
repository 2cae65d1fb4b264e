"""Measures the figures of a diagnosis."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import cross_val_predict
from torch import Tensor

from crl.parameters import likelihood
from crl.parameters.decoding import DECODER_RATE
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.identifiability import Identifiability, agreed_identifiability
from crl.parameters.network import Network
from crl.parameters.outcome import decode_sample, held_out_figures, rank_correlations
from crl.parameters.separation import confirm
from crl.parameters.transitions import Transitions
from crl.training import Trainer
from crl.validation import Floats


def diagnose(
    restarts: Sequence[Network], survey: Transitions, gain: float, stop_reason: str | None
) -> Diagnosis:
    """The first of `restarts` is the one that was kept."""
    kept, sizes = restarts[0], restarts[0].encoder.sizes
    found = [network.infer(survey).mean for network in restarts]
    graphs = [network.predict(survey, params).graph for network, params in zip(restarts, found, strict=True)]
    edges = [
        graph.narrow(2, sizes.tokens, sizes.params).numpy(force=True) for graph in graphs if graph is not None
    ]
    criterion = agreed_identifiability(edges)
    # What only a discarded restart made use of is still unused in the model that was kept.
    unused = ~np.asarray(edges[0].any((0, 1)))
    mixed = criterion.mixed_with & np.outer(~unused, ~unused)
    undecided = criterion.undecided & ~unused
    criterion = Identifiability(~unused & ~undecided & ~mixed.any(1), unused, undecided, mixed)

    criterion = confirm(criterion, kept, survey)

    matches, starts = agreement(found[0], found[1:]), survey.states[survey.starts].flatten(1)
    return Diagnosis(
        criterion,
        gain,
        rank_correlations(*(kept.infer(half).mean for half in survey.halves())).diagonal().copy(),
        start_dependence(starts.numpy(force=True), found[0].numpy(force=True)),
        np.min(matches, 0) if matches else None,
        survey.n_recordings,
        stop_reason,
    )


def measure_gain(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, steps: int
) -> float:
    """Trains a copy of the decoder with all its gates open and no parameters, and compares the errors."""
    blind = copy.deepcopy(network)
    blind.encoder.used.zero_()
    blind.decoder.gate_bias.fill_(math.inf)
    zeros = torch.zeros(max(train.n_recordings, held.n_recordings), network.decoder.sizes.params)

    def loss(_: None) -> Tensor:
        prediction, targets = decode_sample(
            blind.decoder, train, blind.encoder.for_decoder(zeros), trainer.job
        )
        return likelihood.negative_log_likelihood((prediction.mean - targets).square(), torch.ones(())).mean()

    def evaluate() -> dict[str, float]:
        return {"score": held_out_figures(blind.predict(held, zeros), held)["error"]}

    trainer.run("without parameters", blind.decoder, loss, evaluate, steps=steps, rate=DECODER_RATE / 2)
    without = min(evaluate()["score"], held_out_figures(network.predict(held, zeros), held)["error"])
    halves = held.halves()
    error = sum(
        held_out_figures(network.predict(tried, network.infer(seen).mean), tried)["error"] * len(tried)
        for seen, tried in (halves, halves[::-1])
    )
    return 1 - error / len(held) / without if without > 1e-8 and network.encoder.used.any() else 0.0


def agreement(params: Tensor, others: Sequence[Tensor]) -> list[Floats]:
    """For each other fit, the rank correlation of every parameter with its match there."""
    correlations = [np.abs(rank_correlations(params, other)) for other in others]
    return [each[linear_sum_assignment(each, maximize=True)] for each in correlations]


def start_dependence(start: np.ndarray, params: np.ndarray) -> Floats:
    shares = np.zeros(params.shape[1])
    for i, values in enumerate(params.T):
        if values.var() > 0:
            forest = ExtraTreesRegressor(30, min_samples_leaf=3, random_state=0)
            predicted = cross_val_predict(forest, start, values, cv=min(5, len(start)))
            shares[i] = max(0, 1 - np.mean((predicted - values) ** 2) / values.var())
    return shares

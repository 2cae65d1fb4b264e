"""How far to trust a fit, judged without ground truth."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import cross_val_predict
from torch import Tensor

from crl.parameters import likelihood
from crl.parameters.identifiability import Identifiability, agreed_identifiability
from crl.parameters.network import Network
from crl.parameters.recipes import DECODER_RATE, decode_sample, held_out_figures
from crl.parameters.transitions import Transitions
from crl.training import Trainer
from crl.trajectories import Floats

_LEAST_RECORDINGS = 8
_LEAST_GAIN, _LEAST_HALVES, _LEAST_RESTARTS, _MOST_START = 0.01, 0.6, 0.9, 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Figures on a fit. Print it, or read `verdict`, for the same in words.

    Attributes
    ----------
    identifiability : Identifiability
        The graphical criterion, on the edges that are frequent and that all restarts share.
    gain : float
        The share of the held-out squared error that the parameters remove, against the same decoder
        retrained without them. They are taken from one half of a recording, and tried on the other.
    half_agreement : array, ``[parameter]``
        The rank correlation between the values from the first and the second half of each recording.
    start_dependence : array, ``[parameter]``
        The share of a parameter's variance that a recording's first state predicts.
    restart_agreement : array, ``[parameter]``, or None after a single restart
        The lowest rank correlation with the matching parameter of another restart.
    n_recordings : int
        How many recordings the last three rest on: held-out ones if there are enough, and otherwise all.
    stop_reason : str or None
        Why training stopped early, if it did.
    """

    identifiability: Identifiability
    gain: float
    half_agreement: Floats
    start_dependence: Floats
    restart_agreement: Floats | None
    n_recordings: int
    stop_reason: str | None

    @property
    def trusted(self) -> np.ndarray:
        """Bool ``[parameter]``: which parameters pass every check."""
        return np.array([not self._doubts(i) for i in range(len(self.half_agreement))])

    @property
    def verdict(self) -> str:
        lines = [f"Training stopped early: {self.stop_reason}."] if self.stop_reason else []
        if self.gain < _LEAST_GAIN:
            lines.append("Cannot tell: the parameters do not improve predictions on held-out recordings.")
        else:
            lines.append(f"The parameters remove {self.gain:.1%} of the error on held-out recordings.")
        for i in range(len(self.half_agreement)):
            doubts = "; ".join(self._doubts(i))
            lines.append(
                f"parameter {i}: {doubts or 'identifiable, and the same in both halves and all restarts'}."
            )
        lines.append("Each value holds only up to a monotone map: its sign, scale and zero mean nothing.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.verdict

    def _doubts(self, i: int) -> list[str]:
        criterion = self.identifiability.describe().splitlines()[i].partition(": ")[2]
        if self.identifiability.unused[i]:
            return [criterion]
        doubts = [] if self.identifiability.identifiable[i] else [criterion]
        if self.stop_reason or self.gain < _LEAST_GAIN:
            doubts.append("not to be relied on")
        if self.n_recordings < _LEAST_RECORDINGS:
            return [*doubts, f"cannot tell from only {self.n_recordings} recordings"]
        if self.restart_agreement is None:
            doubts.append("cannot tell whether another restart would agree (set n_restarts to 2 or more)")
        elif self.restart_agreement[i] < _LEAST_RESTARTS:
            doubts.append(f"restarts disagree (correlation {self.restart_agreement[i]:.2f})")
        if self.half_agreement[i] < _LEAST_HALVES:
            doubts.append(f"the halves of a recording disagree (correlation {self.half_agreement[i]:.2f})")
        if self.start_dependence[i] > _MOST_START:
            doubts.append(f"the starting state predicts {self.start_dependence[i]:.0%} of it")
        return doubts


def diagnose(
    restarts: Sequence[Network], survey: Transitions, gain: float, stop_reason: str | None
) -> Diagnosis:
    """The first of `restarts` is the one that was kept."""
    encoder, sizes = restarts[0].encoder, restarts[0].encoder.sizes
    found = [network.encoder.infer(survey).mean for network in restarts]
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

    matches = []
    for other in found[1:]:
        correlation = np.abs(_rank_correlations(found[0], other))
        matches.append(correlation[linear_sum_assignment(correlation, maximize=True)])
    return Diagnosis(
        criterion,
        gain,
        _rank_correlations(*(encoder.infer(half).mean for half in survey.halves())).diagonal().copy(),
        _start_dependence(survey, found[0].numpy(force=True)),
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
        prediction, targets = decode_sample(blind.decoder, train, zeros, trainer.job)
        return likelihood.surprise((prediction.mean - targets).square(), torch.ones(())).mean()

    def evaluate() -> dict[str, float]:
        return {"score": held_out_figures(blind.predict(held, zeros), held)["error"]}

    trainer.run("without parameters", blind.decoder, loss, evaluate, steps=steps, rate=DECODER_RATE / 2)
    without = min(evaluate()["score"], held_out_figures(network.predict(held, zeros), held)["error"])
    halves = held.halves()
    error = sum(
        held_out_figures(network.predict(tried, network.encoder.infer(seen).mean), tried)["error"]
        * len(tried)
        for seen, tried in (halves, halves[::-1])
    )
    return 1 - error / len(held) / without if without > 1e-8 and network.encoder.used.any() else 0.0


def _rank_correlations(first: Tensor, second: Tensor) -> Floats:
    """[column of first, column of second]. It is 0 for a constant column."""
    a, b = (rankdata(x.numpy(force=True), axis=0) - (len(x) + 1) / 2 for x in (first, second))
    return a.T @ b / np.outer(*(np.linalg.norm(x, axis=0) for x in (a, b))).clip(1e-12)


def _start_dependence(survey: Transitions, params: np.ndarray) -> Floats:
    start, shares = survey.states[survey.starts].flatten(1).numpy(force=True), np.zeros(params.shape[1])
    for i, values in enumerate(params.T):
        if values.var() > 0:
            forest = ExtraTreesRegressor(30, min_samples_leaf=3, random_state=0)
            predicted = cross_val_predict(forest, start, values, cv=min(5, len(start)))
            shares[i] = max(0, 1 - np.mean((predicted - values) ** 2) / values.var())
    return shares

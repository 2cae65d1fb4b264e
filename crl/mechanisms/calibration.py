"""Completes a trained network: the signatures, how far the experts hold, and the held-out check."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.mechanisms.classifiers import Classifiers
from crl.mechanisms.diagnosis import MODEL, Check
from crl.mechanisms.evidence import MOST_MISFIT, Bias, Evidence, Recording
from crl.mechanisms.fitted import Fitted
from crl.mechanisms.following import follow
from crl.mechanisms.labels import UNLABELLED, Stretches, cut
from crl.mechanisms.mixing import Forecasts, autocorrelation_time, step_discount, step_likelihood
from crl.mechanisms.sequences import Sequences
from crl.mechanisms.signatures import Signatures

_POOR_MISFIT = 8.0  # Is given to experts that the held-out stretches show up.
_WORST_REGIME = 3.0  # The steps for which the noise of any regime, or its size, may last.
_MARGIN = 0.02  # Of accuracy.
_MOST_FRAMES, _MOST_RECORDINGS = 30_000, 4  # Of the check: in all, and for each regime.


class _Trial(NamedTuple):
    """One group's held-out stretches, end to end."""

    recording: Recording
    regimes: NDArray[np.intp]  # [frame]


def measure_bias(pure: Sequence[Forecasts], regimes: int) -> Bias:
    """`pure` holds the regimes in turn, as often as wanted."""
    slopes, precision, counts = np.zeros((regimes, regimes)), np.zeros((regimes, regimes)), np.zeros(regimes)
    for n, part in enumerate(pure):
        weights = part.pure_weights(n)
        information, curvature = (
            term.sum(0, float) for term in step_likelihood(part, weights, np.ones(len(weights)))
        )
        slopes[n % regimes] += information - curvature @ weights[0]
        precision += curvature
        counts[n % regimes] += len(weights)
    return Bias(slopes / counts[:, None], precision / counts.sum())


def measure_misfit(held_out: Sequence[Forecasts]) -> float:
    discounts, lasting = [], []
    for n, part in enumerate(held_out):
        discounts.append(np.log(step_discount(part, part.pure_weights(n))).mean())
        sizes = np.log1p(part.noise(part.pure_weights(n))[0] ** 2)
        lasting.append(np.log(autocorrelation_time(sizes - sizes.mean(1, keepdims=True))))
    misfit = float(np.exp(np.mean(discounts)))
    return max(misfit, _POOR_MISFIT) if np.exp(max(*discounts, *lasting)) > _WORST_REGIME else misfit


def add_signatures(
    fitted: Fitted, stretches: Stretches, groups: NDArray[np.intp], held_out: NDArray[np.bool_]
) -> tuple[Evidence, Check | None]:
    """`held_out` marks the frames that the network did not train on.

    In the end, the signatures see them too.
    """
    sequences, regimes, _ = stretches
    codes, least = np.repeat(regimes, sequences.lengths), fitted.format.lag + 1
    train, test = (cut(sequences, np.where(side, codes, UNLABELLED), least) for side in (~held_out, held_out))
    if len(np.unique(train.regimes)) <= regimes.max():
        return fitted.evidence, None
    signatures = (
        Signatures.fit(train.sequences.split(), train.regimes) if len(fitted.format.frame) == 1 else None
    )
    if signatures is None:
        return fitted.evidence, None
    evidence, check = fitted.evidence._replace(signatures=signatures), None
    if trials := _join(fitted, test, groups[test.sources]):
        found = _predict(evidence, trials)
        truth = np.concatenate([trial.regimes for trial in trials])
        if evidence.misfit < _POOR_MISFIT and np.mean(found != truth) > _MARGIN:
            wary = evidence._replace(misfit=_POOR_MISFIT)
            other = _predict(wary, trials)
            # Once the experts are in doubt, the simpler evidence wins a tie.
            if np.mean(other == truth) - np.mean(found == truth) > _MARGIN * (
                1 if evidence.misfit <= MOST_MISFIT else -1
            ):
                evidence, found = wary, other
        classifiers = Classifiers(signatures.describer, train.sequences.split(), train.regimes)
        answers = [classifiers.predict(np.asarray(trial.recording.rows)[0]) for trial in trials]
        predictions = {MODEL: found} | {
            name: np.concatenate([each[name] for each in answers]) for name in answers[0]
        }
        whole_groups = not set(groups[test.sources]) & set(groups[train.sources])
        check = Check.of(truth, predictions, regimes.max() + 1, whole_groups)
    return evidence._replace(signatures=signatures.refit(sequences.split(), regimes)), check


def _join(fitted: Fitted, test: Stretches, groups: NDArray[np.intp]) -> list[_Trial]:
    chosen = dict.fromkeys(
        group
        for regime in np.unique(test.regimes)
        for group in np.unique(groups[test.regimes == regime])[:_MOST_RECORDINGS]
    )
    lengths, lag, trials = test.sequences.lengths, fitted.format.lag, []
    firsts, kept = np.cumsum(lengths) - lengths, lengths[np.isin(groups, list(chosen))]
    shortened = np.maximum(lag + 1, (lengths * min(1, _MOST_FRAMES / max(kept.sum(), 1))).astype(np.intp))
    for group in chosen:
        own = np.flatnonzero(groups == group)
        frames = np.concatenate([firsts[n] + np.arange(shortened[n]) for n in own])
        rows = test.sequences.rows[frames]
        forecasts = fitted.forecast(Sequences(rows, test.sequences.inputs[frames], np.array([len(rows)])), 1)
        seams = np.concatenate([np.arange(shortened[n]) < lag for n in own])[lag:]
        forecasts.complete[:, seams] = 0
        trials.append(
            _Trial(Recording(forecasts, rows[None], lag), np.repeat(test.regimes[own], shortened[own]))
        )
    return trials


def _predict(evidence: Evidence, trials: list[_Trial]) -> NDArray[np.intp]:
    return np.concatenate([follow(evidence, trial.recording).weights.argmax(1) for trial in trials])

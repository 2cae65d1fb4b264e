"""Stage 2: the regimes' weights along a whole recording, which may rest, drift and jump.

A smooth path with breaks is fitted first. A hidden Markov chain then weighs it, at each frame, against the
pure regimes.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from crl.mechanisms import chain
from crl.mechanisms.evidence import MOST_MISFIT, Evidence, Recording, drift_gain, signature_share
from crl.mechanisms.features import running_mean
from crl.mechanisms.jumps import Steps, find_jumps
from crl.mechanisms.mixing import Clue, moving_average, step_discount, step_likelihood
from crl.mechanisms.smoother import Likelihood, Smoother
from crl.validation import Floats

# Frames are pooled in blocks. These grow with the regimes, so that the cubic cost of a block is quadratic a
# frame.
_REGIMES_A_FRAME, _BLOCKS_A_SPAN = 8, 12
# Rounds of reweighting. A long recording, counted in frames times regimes, gets fewer.
_MOST_ROUNDS, _LEAST_ROUNDS, _WORK, _SETTLED = 12, 2, 400_000, 5e-3
_SEARCHES = 3  # The first rounds, in which jumps and the timescale are searched for.
_FIRST_WIDTH = 4  # Blocks, over which the first path is blurred.
_PLACING = 1.0  # Nats that a jump gains merely by being put at its best place.
_SPANS_OF_A_MOVE = 4
# Of the median weight's variance. The weights share one sum, so the errors of vague ones leak into the
# others.
_LEAST_VARIANCE = 0.7


class Course(NamedTuple):
    """A recording's weights, and what lies behind them. The arrays are [time, regime]."""

    weights: Floats
    std: Floats
    pure: Floats  # The probability of each pure regime. The rest is that of a mixture.
    misfit: float = 1.0  # How many of the experts' steps were worth one.
    trusted: bool = True  # Whether the experts were taken to describe the recording.
    distance: Floats | None = None  # [time], as in `Reading`.


def follow(evidence: Evidence, recording: Recording, jump_rate: float | None = None) -> Course:
    """Relies on the experts alone if they describe this recording, and else on the signatures too."""
    misfit = evidence.misfit
    if evidence.signatures is None or recording.rows is None:
        return _Search(evidence._replace(signatures=None), recording, 1.0).run(jump_rate)
    if misfit <= MOST_MISFIT:
        course = _Search(evidence, recording, 1.0).run(jump_rate)
        if (misfit := course.misfit) <= MOST_MISFIT:
            return course
    return _Search(evidence, recording, (MOST_MISFIT / misfit) ** 2).run(jump_rate)


class _Search:
    """`trust` is the weight of the experts.

    The signatures have the rest, and all where frames are incomplete.
    """

    def __init__(self, evidence: Evidence, recording: Recording, trust: float) -> None:
        self.evidence, self.recording, self.trust = evidence, recording, trust
        self.regimes, signatures = len(evidence.centroids.means), evidence.signatures
        self.block, self.readings = math.ceil(self.regimes / _REGIMES_A_FRAME), []
        if signatures is not None and recording.rows is not None:
            if trust < 1:
                self.block = max(self.block, signatures.span // _BLOCKS_A_SPAN)
            complete = np.pad(recording.forecasts.complete.mean(0), (recording.unseen, 0), "edge")
            cover = np.nan_to_num(running_mean(complete[:, None], signatures.span)[:: self.block, 0], nan=1)
            self.shares, self.span = signature_share(trust, cover), signatures.span / self.block
            if self.shares.any():
                self.readings = [signatures.read(rows, self.block) for rows in recording.rows]

    def run(self, jump_rate: float | None) -> Course:
        pure = sum(self.shares[:, None] * reading.evidence for reading in self.readings)
        experts = self._in_blocks(self.recording.forecasts.log_likelihood().sum(0)) if self.trust == 1 else 0
        first = chain.posterior(np.asarray(pure + experts), chain.USUAL_RATE * self.block)
        rate = chain.rate_of(first, self.recording.frames) if jump_rate is None else jump_rate
        # The switches of `first` include every crossing of a drift, so their rate would invite false breaks.
        break_rate = (chain.USUAL_RATE if jump_rate is None else jump_rate) * self.block
        drift, smoother, breaks, likelihood, by_network, misfit = self._fit_drift(first, break_rate)
        variance, freedom = smoother.variance_and_freedom()
        variance = np.maximum(variance, _LEAST_VARIANCE * np.median(variance, 1, keepdims=True))
        states = np.zeros_like(drift)
        if rate:
            steps, leader = np.arange(len(drift)), drift.argmax(1)
            gain = likelihood.at(drift) - likelihood.at_vertices()[steps, leader]
            if self.readings:
                gain = drift_gain(gain, self._movement(drift, breaks), self.shares / self.span)
            # The path was fitted to the same steps, in as many directions as are off the simplex's walls.
            gain -= self.trust * freedom / 2 * ((drift > 1e-3).sum(1) - 1) / (self.regimes - 1)
            gain[breaks] += math.log(min(rate * self.block, 1))
            pure = pure + by_network
            choices = np.column_stack([pure, pure[steps, leader] + gain])
            states = chain.posterior(choices, min(rate * self.block, 1))[:, :-1]
        drifting = (1 - states.sum(1, keepdims=True)).clip(0)
        weights = states + drifting * drift
        variance += (states + drifting * drift**2 - weights**2).clip(0) + self.trust * self.evidence.error()
        distances = [self._in_frames(reading.distance) for reading in self.readings]
        return Course(
            self._in_frames(weights),
            self._in_frames(np.sqrt(variance)),
            self._in_frames(states),
            misfit,
            self.trust == 1,
            np.mean(distances, 0) if distances else None,
        )

    def _fit_drift(
        self, first: Floats, break_rate: float
    ) -> tuple[Floats, Smoother, Steps, Likelihood, Floats, float]:
        """Each round fits a Gaussian to the likelihood at the weights so far."""
        weights, width = moving_average(first, 2 * _FIRST_WIDTH + 1)[0], float(_FIRST_WIDTH)
        breaks, timescale = np.zeros(0, np.intp), None
        for n in range(
            int(np.clip(_WORK / (self.recording.frames * self.regimes), _LEAST_ROUNDS, _MOST_ROUNDS))
        ):
            likelihood, misfit = self._by_network(weights)
            by_network = likelihood.at_vertices()
            if self.readings:
                self._add_signatures(likelihood, weights)
            if n < _SEARCHES and break_rate:
                breaks = find_jumps(likelihood, weights, width, breaks, _PLACING - math.log(break_rate))
            smoother = Smoother(likelihood, breaks, None if n <= _SEARCHES else timescale, self.trust)
            before, weights = weights, smoother.path()
            width, timescale = smoother.width, smoother.timescale
            if n and np.abs(weights - before).max() < _SETTLED:
                break
        return weights, smoother, breaks, likelihood, by_network, misfit

    def _by_network(self, weights: Floats) -> tuple[Likelihood, float]:
        forecasts, seen = self.recording.forecasts, self._in_frames(weights)[self.recording.unseen :]
        discount = step_discount(forecasts, seen)
        likelihood = Likelihood(
            *map(self._in_blocks, step_likelihood(forecasts, seen, discount / self.trust))
        )
        if self.trust == 1:
            clues = [
                clue.discounted(clue.persistence) for clue in self.evidence.latent_clues(forecasts, seen)
            ]
            likelihood.information[:] += self._in_blocks(
                np.sum([clue.information(seen) for clue in clues], 0)
            )
            _add_precision(
                likelihood, clues, self._in_blocks(np.column_stack([c.counts.sum(0) for c in clues]))
            )
        return likelihood, float(np.exp(np.log(discount).mean()))

    def _add_signatures(self, likelihood: Likelihood, weights: Floats) -> None:
        location, noise = (np.array([reading[n] for reading in self.readings]) for n in (1, 2))
        clues = self.evidence.signature_clues(location, noise, weights, self.shares / self.span)
        likelihood.information[:] += sum(clue.information(weights) for clue in clues)
        _add_precision(likelihood, clues, np.column_stack([clue.counts.sum(0) for clue in clues]))

    def _movement(self, drift: Floats, breaks: Steps) -> Floats:
        """[block]: the weight that changes hands nearby, other than by a jump."""
        moves, reach = (
            np.abs(np.diff(drift, axis=0, prepend=drift[:1])).sum(1) / 2,
            int(_SPANS_OF_A_MOVE * self.span),
        )
        moves[breaks] = 0
        return reach * uniform_filter1d(moves, reach)

    def _in_blocks(self, values: Floats) -> Floats:
        """From the forecasts' steps, which begin later than the frames."""
        before = np.zeros((self.recording.unseen, *values.shape[1:]), values.dtype)
        return chain.block_sums(np.concatenate([before, values]), self.block)

    def _in_frames(self, values: Floats) -> Floats:
        return np.repeat(values, self.block, 0)[: self.recording.frames]


def _add_precision(likelihood: Likelihood, clues: list[Clue], counts: Floats) -> None:
    precision = likelihood.precision
    grams = np.array([(clue.design @ clue.design.T).ravel() for clue in clues], precision.dtype)
    precision += (counts.astype(precision.dtype) @ grams).reshape(precision.shape)

"""The regimes' weights from the past alone, at a constant cost a frame.

The states of a hidden Markov chain are the pure regimes, and mixtures that are fitted to the last frames with
memories of several lengths. Each state is judged by how well it foresaw the new frame.
"""

import math

import numpy as np
from scipy.linalg import helmert

from crl.mechanisms import chain
from crl.mechanisms.evidence import MOST_MISFIT, Evidence, Recording, drift_gain, signature_share
from crl.mechanisms.experts import DEGREES_OF_FREEDOM
from crl.mechanisms.features import Features
from crl.mechanisms.following import Course
from crl.mechanisms.mixing import NEIGHBOURS, Forecasts, step_likelihood
from crl.mechanisms.signatures import TRUST, Signatures
from crl.mechanisms.smoother import Likelihood, project_to_simplex
from crl.mechanisms.traits import Tally
from crl.validation import Floats

_MEMORIES = np.array([3.0, 8, 20, 50, 150])  # Frames.
_MISFIT_MEMORY, _COVER_MEMORY = 200, 30
_LARGEST_POWER = 1e3  # So that a glitch is soon forgotten.
# Signatures count this many times as much as in hindsight, which shortens the delay at a switch.
_HASTE = 2.0
_MOST_GAIN = 1.0  # Nats a span, for a mixture. With more, an offset that is not yet learnt makes it flicker.
_USUAL_RATE = 3e-3  # Above that of hindsight, since a filter must also change between its memories.
_WALLS = (30.0, 1e3, 1e3)  # The stiffness of each pass that holds the weights above 0.


class Filter:
    """It is given a recording in parts of any length, and the answer does not depend on them."""

    def __init__(self, evidence: Evidence, recordings: int, jump_rate: float | None) -> None:
        self.evidence, regimes = evidence, len(evidence.centroids.means)
        self.rate, self.basis = _USUAL_RATE if jump_rate is None else jump_rate, helmert(regimes).T
        self.belief = np.append(np.full(regimes, float(jump_rate != 0)), np.ones(len(_MEMORIES)))
        self.states = np.vstack([np.eye(regimes), np.full((len(_MEMORIES), regimes), 1 / regimes)])
        self.sums = Likelihood(
            np.zeros((len(_MEMORIES), regimes)), np.zeros((len(_MEMORIES), regimes, regimes))
        )
        self.weights, self.frames = self.states[-1].copy(), 0
        self.power, self.log_misfit, self.cover = 1.0, 0.0, 1.0
        self.readers = (
            [_Reader(evidence.signatures) for _ in range(recordings)] if evidence.signatures else []
        )

    def update(self, part: Recording) -> Course:
        readers = self.readers if part.rows is not None else []
        features = [
            reader.describe(rows)
            for reader, rows in zip(readers, () if part.rows is None else part.rows, strict=False)
        ]
        answers, start = [], 0
        while start < part.frames:
            span = readers[0].signatures.span if readers else part.frames + self.frames
            chunk = slice(start, min(start + span - self.frames % span, part.frames))
            current = [each.take(chunk) for each in features]
            readings = [
                np.array(each)
                for each in zip(*(r.read(f) for r, f in zip(readers, current, strict=True)), strict=True)
            ]
            for t in range(chunk.start, chunk.stop):
                forecasts = (
                    part.forecasts.during(slice(t - part.unseen, t - part.unseen + 1))
                    if t >= part.unseen
                    else None
                )
                answers.append(self._step(forecasts, [each[:, t - start, None] for each in readings]))
            self.frames, weights = (
                self.frames + chunk.stop - start,
                np.array([each[0] for each in answers[start:]]),
            )
            for reader, own in zip(readers, current, strict=True):
                reader.learn(own, weights, self.frames % span == 0)
            start = chunk.stop
        weights, std, pure = map(np.array, zip(*answers, strict=True))
        return Course(weights, std, pure)

    def _step(self, forecasts: Forecasts | None, reading: list[Floats]) -> tuple[Floats, ...]:
        regimes, near = len(self.weights), self.weights[None]
        misfit = max(self.evidence.misfit, math.exp(self.log_misfit))
        trust = min(MOST_MISFIT / misfit, 1) ** 2 if reading else 1.0
        scores, terms = np.zeros(len(self.states)), []
        if forecasts is not None:
            self.cover += (forecasts.complete.mean() - self.cover) / _COVER_MEMORY
            discount = self._discount(forecasts) * max(1, self.evidence.misfit / MOST_MISFIT) / trust
            scores += forecasts.log_likelihood_of(self.states)[:, 0].sum(0) / discount
            terms.append(step_likelihood(forecasts, near, np.array([discount])))
        leaders = self.states.argmax(1)
        if reading and (share := float(signature_share(trust, np.array(self.cover)))):
            spans = share / self.readers[0].signatures.span
            clues = self.evidence.signature_clues(reading[1], reading[2], near, spans)
            terms += [clue.likelihood(near) for clue in clues]
            information, precision = (np.add(*parts)[0] for parts in zip(*terms[-2:], strict=True))
            pooled = self.states @ information - np.sum(self.states @ precision * self.states, 1) / 2
            gains = drift_gain(pooled - pooled[leaders], np.zeros(1), spans).clip(max=_MOST_GAIN * spans)
            scores[regimes:] += gains[regimes:]
            scores += _HASTE * share * reading[0].sum(0)[0, leaders]
        if not self.rate:
            scores[:regimes] = -np.inf
        self.belief = chain.advance(self.belief, self.rate or _USUAL_RATE) * np.exp(scores - scores.max())
        self.belief /= self.belief.sum()
        variances = self._remember(terms)
        pure, drifting = self.belief[:regimes], self.belief[regimes:] + 1e-300
        self.weights = self.belief @ self.states
        variance = drifting @ variances / drifting.sum() + (
            self.belief @ self.states**2 - self.weights**2
        ).clip(0)
        return self.weights, np.sqrt(variance), pure

    def _discount(self, forecasts: Forecasts) -> float:
        """How many times larger than Student's t the last steps' noise was, under the best state."""
        if seen := forecasts.complete.mean():
            shift, log_scale = forecasts.shift @ self.states.T, forecasts.log_scale @ self.states.T
            squares = ((forecasts.target[..., None] - shift) * np.exp(-log_scale)) ** 2
            power = np.mean(squares * forecasts.complete[..., None, None], (0, 1, 2)).min() / seen
            power = min(power * (DEGREES_OF_FREEDOM - 2) / DEGREES_OF_FREEDOM, _LARGEST_POWER)
            self.power += (power - self.power) / NEIGHBOURS
            self.log_misfit += (math.log(max(self.power, 1)) - self.log_misfit) / _MISFIT_MEMORY
        return max(self.power, 1)

    def _remember(self, terms: list[Likelihood]) -> Floats:
        """Fits the mixtures anew, and returns their variances [memory, regime]."""
        (information, precision), basis, regimes = self.sums, self.basis, len(self.basis)
        information *= 1 - 1 / _MEMORIES[:, None]
        precision *= 1 - 1 / _MEMORIES[:, None, None]
        for term in terms:
            information += term.information
            precision += term.precision
        strength = precision.trace(0, 1, 2)[:, None] / regimes
        curvature = basis.T @ precision @ basis + (1 + 1e-6 * strength[..., None]) * np.eye(regimes - 1)
        slope, covariance = (information - precision.mean(2)) @ basis, np.linalg.inv(curvature)
        weights = 1 / regimes + (covariance @ slope[..., None])[..., 0] @ basis.T
        for stiffness in _WALLS:
            if not (springs := stiffness * (1 + strength) * (weights < 0)).any():
                break
            pushed = curvature + basis.T * springs[:, None] @ basis
            weights = (
                1 / regimes
                + np.linalg.solve(pushed, (slope - springs @ basis / regimes)[..., None])[..., 0] @ basis.T
            )
        self.states[regimes:] = project_to_simplex(weights)
        return np.sum(basis @ covariance * basis, 2)


class _Reader:
    """Reads one recording's signatures, with offsets that it revises once a span."""

    def __init__(self, signatures: Signatures) -> None:
        self.signatures, self.traits = signatures, (signatures.location, signatures.noise)
        self.recent: Floats | None = None
        self.tallies = [
            trait.tally(trait.scatter.means[:0], np.zeros((0, len(trait.scatter.means))))
            for trait in self.traits
        ]
        self._revise()

    def describe(self, rows: Floats) -> Features:
        known = rows if self.recent is None else np.concatenate([self.recent, rows])
        self.recent = known[-2 * self.signatures.span :].copy()
        return self.signatures.describer(known, causal=True).take(slice(len(known) - len(rows), None))

    def read(self, features: Features) -> tuple[Floats, Floats, Floats]:
        """As the first three fields of `Reading`."""
        terms = zip(TRUST, (*self.scatters, self.signatures.dynamics), features, strict=True)
        evidence = sum(trust * scatter.log_likelihood(part) for trust, scatter, part in terms)
        return (
            np.asarray(evidence) / self.signatures.span,
            features.location - self.offsets[0],
            features.noise - self.offsets[1],
        )

    def learn(self, features: Features, weights: Floats, revise: bool) -> None:
        for n, trait in enumerate(self.traits):
            new = trait.tally(features[n], weights / self.signatures.span)
            self.tallies[n] = Tally(*map(np.add, self.tallies[n], new))
        if revise:
            self._revise()

    def _revise(self) -> None:
        pulls = [trait.pull(tally) for trait, tally in zip(self.traits, self.tallies, strict=True)]
        self.scatters, self.offsets = [pull.scatter for pull in pulls], [pull.mean for pull in pulls]

"""Each regime's location, noise and linear dynamics over a span of frames, and a recording's own offsets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.ndimage import maximum_filter1d, median_filter, minimum_filter1d
from scipy.special import softmax

from crl.mechanisms import chain, claims
from crl.mechanisms.channels import Channels, Describer
from crl.mechanisms.features import LEAST_SPAN, choose_span
from crl.mechanisms.scatter import Scatter, log_density
from crl.mechanisms.traits import Trait
from crl.storage.encoding import Tree
from crl.validation import Floats

# The frames of a span repeat one another. Together they count as this many independent ones.
TRUST = (2.0, 1.5, 12.0)  # For location, noise and dynamics.
_MOST_LAGS, _FRAMES_A_FEATURE = 8, 4
_MOST_SAMPLES, _MOST_STRETCHES = 3000, 500  # Of a regime.
_DYNAMICS_FLOOR = 0.02  # Of a swing's variance. Finer detail belongs to one person.
_LOCATION_SPREAD = 0.2  # The variance of a recording's offset, as a share of that of the running means.
_NOISE_SPREAD = 0.04  # That of its log-sizes, once for each and once for all together.
_ROUNDS, _FIRST_RATE = 3, 1e-4
_NEAR = 2.0  # The distance up to which evidence counts in full.
_BOUTS = 4  # A whole recording counts as this many observations against the prior of its offsets.


class Reading(NamedTuple):
    """What the signatures make of one recording, in blocks of frames."""

    evidence: Floats  # [block, regime]: the log-likelihood of each pure regime.
    location: Floats  # [block, feature], less the recording's offset.
    noise: Floats
    distance: Floats  # [block]: the mean square distance of a feature from the nearest regime.


class Signatures(NamedTuple):
    describer: Describer
    location: Trait
    noise: Trait
    dynamics: Scatter

    @classmethod
    def fit(
        cls, stretches: Sequence[Floats], regimes: NDArray[np.intp], parts: int = 1
    ) -> "Signatures | None":
        """From stretches [frame, column] that stay in one regime each, or None if those are too short.

        `parts` says into how many regimes each will yet be divided.
        """
        lengths = np.array([len(stretch) for stretch in stretches])
        if np.bincount(regimes, lengths >= LEAST_SPAN).min() == 0:
            return None
        channels = Channels.fit(stretches, regimes)
        span = choose_span(
            [[channels(x, 1) for x in _own(stretches, regimes, n)] for n in range(regimes.max() + 1)]
        )
        width, frames = channels(stretches[0][:1], 1).shape[1], np.bincount(regimes, lengths).min() / parts
        lags = int(np.clip(min(frames / (_FRAMES_A_FEATURE * width) - 1, span / 4), 1, _MOST_LAGS))
        return cls._fit_with(Describer(channels, span, lags), stretches, regimes)

    def refit(self, stretches: Sequence[Floats], regimes: NDArray[np.intp]) -> "Signatures":
        """With the same channels, span and lags."""
        return self._fit_with(self.describer, stretches, regimes)

    @classmethod
    def _fit_with(
        cls, describer: Describer, stretches: Sequence[Floats], regimes: NDArray[np.intp]
    ) -> "Signatures":
        own = [_own(stretches, regimes, regime) for regime in range(regimes.max() + 1)]
        location, noise, dynamics = zip(*(describer.sample(each, _MOST_SAMPLES) for each in own), strict=True)
        spread = pd.DataFrame(np.concatenate(location)).var().fillna(1).to_numpy()
        bouts = [max(1, sum(len(stretch) >= describer.span for stretch in each)) for each in own]
        return cls(
            describer,
            Trait.fit(location, bouts, _LOCATION_SPREAD * np.diag(spread + 1e-6)),
            Trait.fit(noise, bouts, _NOISE_SPREAD * (np.eye(2 * len(spread)) + 1)),
            Scatter.fit(dynamics, _DYNAMICS_FLOOR, describer.lags * len(spread)),
        )

    @property
    def span(self) -> int:
        return self.describer.span

    def among(self, regimes: Sequence[int]) -> "Signatures":
        return self._replace(
            location=self.location.among(regimes),
            noise=self.noise.among(regimes),
            dynamics=self.dynamics.among(regimes),
        )

    def read(self, rows: Floats, block: int, tempered: bool = True) -> Reading:
        """Of one recording [frame, column], with offsets that are estimated along with the regimes.

        The dynamics have no offset, so two starts use them alone, one of them faintly. The third uses
        everything, as if there were no offset, and so keeps a posture that differs only in where it lies. The
        most likely outcome is kept. Evidence that is `tempered` counts less far from every regime, and pays
        for the `claims`, so it no longer compares different signatures.
        """
        features = self.describer(rows)
        steps, known, log_volumes = self.dynamics.distances(features.dynamics)
        dynamics = chain.block_sums(log_density(steps, known) - log_volumes, block)
        dynamics *= TRUST[2] / self.span
        middles = np.arange(block // 2, len(rows) + block // 2, block).clip(max=len(rows) - 1)
        parts = features.location[middles], features.noise[middles]
        traits, share = (self.location, self.noise), block / self.span

        def evidence_of(scatters: Sequence[Scatter], every: int = 1) -> Floats:
            terms = zip(TRUST, scatters, parts, strict=False)
            total = sum(trust * scatter.log_likelihood(part[::every]) for trust, scatter, part in terms)
            # Beside a jump, a regime is judged by the span that lies wholly on its side.
            return every * share * maximum_filter1d(total, self.span // (block * every) | 1, axis=0)

        every = max(1, self.span // (2 * block))  # Offsets need no finer steps.
        coarse, outcomes = chain.block_sums(dynamics, every), []
        rate, plain = _FIRST_RATE * block * every, evidence_of([trait.widened for trait in traits], every)
        for weights in (
            softmax(coarse / TRUST[2], 1),
            chain.posterior(coarse, rate),
            chain.posterior(coarse + plain, rate),
        ):
            for _ in range(_ROUNDS):
                spans = every * share * weights
                pulls = [t.pull(t.tally(part[::every], spans)) for t, part in zip(traits, parts, strict=True)]
                weights = chain.posterior(coarse + evidence_of([pull.scatter for pull in pulls], every), rate)
            whole = [pull._replace(share=1.0) for pull in pulls]
            fit = (
                np.sum(spans * (coarse + evidence_of([pull.scatter for pull in whole], every))) / spans.sum()
            )
            outcomes.append((_BOUTS * fit / (every * share) + sum(pull.log_prior for pull in whole), pulls))
        pulls = max(outcomes, key=lambda outcome: outcome[0])[1]
        location, noise = (part - pull.mean for part, pull in zip(parts, pulls, strict=True))
        squares, counts, _ = self.noise.widened.distances(noise)
        more = self.location.widened.distances(location)
        distance = (squares + more[0]).min(1) / (counts + more[1])[:, 0].clip(1)
        distance = minimum_filter1d(distance, self.span // block | 1)
        # Far from every regime, the tails of the densities say little about which is nearest.
        evidence = dynamics + evidence_of([pull.scatter for pull in pulls])
        if tempered:
            evidence /= (distance[:, None] / _NEAR).clip(1)
            within = block_diag(*(trait.scatter.covariances.mean(0) for trait in traits))
            evidence -= claims.penalties(
                evidence, np.hstack([location, noise]), within, 1 / share, chain.USUAL_RATE * block
            )
        usual = median_filter((steps.min(1) / known[:, 0].clip(1))[middles], 2 * self.span // block | 1)
        return Reading(evidence, location, noise, np.maximum(distance, usual))

    def to_tree(self) -> Tree:
        return {
            "channels": self.describer.channels.to_tree(),
            "span": self.span,
            "lags": self.describer.lags,
            "location": self.location.to_tree(),
            "noise": self.noise.to_tree(),
            "dynamics": self.dynamics.to_tree(),
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Signatures":
        describer = Describer(Channels.from_tree(tree["channels"]), tree["span"], tree["lags"])
        location, noise = (Trait.from_tree(tree[name]) for name in ("location", "noise"))
        return cls(describer, location, noise, Scatter.from_tree(tree["dynamics"]))


def _own(stretches: Sequence[Floats], regimes: NDArray[np.intp], regime: int) -> list[Floats]:
    """A regime's stretches, or of very many an even sample, without those that are too short to describe."""
    own = [stretches[n] for n in np.flatnonzero(regimes == regime).tolist()]
    own = [stretch for stretch in own if len(stretch) >= LEAST_SPAN] or own
    return own[:: 1 + len(own) // _MOST_STRETCHES]

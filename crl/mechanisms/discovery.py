"""Finds regimes without labels: clusters of spans, refined as a hidden Markov model of the signatures."""

import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from crl.mechanisms import chain
from crl.mechanisms.features import LEAST_SPAN, running_mean
from crl.mechanisms.labels import Labels, cut
from crl.mechanisms.sequences import Sequences
from crl.mechanisms.signatures import Signatures
from crl.validation import Floats

_PIECE, _MOST_FRAMES = 2048, 60_000  # The starts see pieces from all along the recordings.
_LEAST_SPANS = 2  # A smaller regime is only the frames around the switches.
_ROUNDS, _RATE = 3, 1e-4
_NEIGHBOURS = 5  # Spans, over which the features of the first clusters are averaged.


def discover(sequences: Sequences, count: int, seed: int) -> Labels:
    """The regimes are numbered in the order in which they first appear."""
    recordings = sequences.split()
    pieces = [piece for rows in recordings for piece in np.array_split(rows, max(1, len(rows) // _PIECE))]
    pieces = pieces[:: 1 + len(sequences.rows) // _MOST_FRAMES]
    plain = Signatures.fit(pieces, np.zeros(len(pieces), np.intp), count)
    if plain is None or sum(map(len, pieces)) < 2 * count * plain.span:
        raise ValueError(
            f"X is too short to find {count} regimes without labels. That takes sequences of "
            f"{2 * LEAST_SPAN} frames or more, and a few cycles of each regime."
        )
    sample = recordings if len(sequences.rows) < _MOST_FRAMES else pieces
    outcomes = [_refine(plain, sample, codes, count) for codes in _first_clusters(plain, sample, count, seed)]
    signatures = max(outcomes, key=lambda outcome: outcome[0])[1]
    codes = _assign(signatures, recordings)[0]
    if len(np.unique(codes)) < count:
        raise ValueError(
            f"Cannot find {count} regimes that each last for a while. Lower n_regimes, or label some frames."
        )
    order = np.argsort(np.unique(codes, return_index=True)[1])
    return Labels(np.arange(count), np.argsort(order)[codes])


def _first_clusters(plain: Signatures, sample: list[Floats], count: int, seed: int) -> list[NDArray[np.intp]]:
    """A code for each frame, from several views of the spans."""
    stride, rows = max(1, plain.span // 2), []
    for recording in sample:
        location, noise, dynamics = plain.describer(recording)
        recent = dynamics.reshape(len(recording), -1, location.shape[1])
        products = recent[:, -1, None, :, None] * recent[:, [0, -2, -1], None]
        parts = location, noise, products.reshape(len(recording), -1)
        rows.append([running_mean(part, _NEIGHBOURS * stride)[::stride] for part in parts])
    views = [
        np.nan_to_num(part - np.ma.masked_invalid(part).mean(0).data)
        for part in map(np.concatenate, zip(*rows, strict=True))
    ]
    location, noise, products = (view / max(np.linalg.norm(view), 1e-12) for view in views)
    lengths = np.concatenate(
        [np.diff([*range(0, len(recording), stride), len(recording)]) for recording in sample]
    )
    starts = []
    for view in (
        [location],
        [noise],
        [products],
        [location, noise],
        [noise, products],
        [location, noise, products],
    ):
        # Of too few distinct points.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            clusters = KMeans(count, n_init=3, random_state=seed % 2**32).fit_predict(np.hstack(view))
        starts.append(np.repeat(clusters, lengths).astype(np.intp))
    return starts


def _refine(
    plain: Signatures, sample: list[Floats], codes: NDArray[np.intp], count: int
) -> tuple[float, Signatures]:
    """The likelihood and the signatures of the last round that kept every regime."""
    rows = np.concatenate(sample)
    whole, outcome = Sequences(rows, rows[:, :0], np.array([len(part) for part in sample])), (-np.inf, plain)
    for _ in range(_ROUNDS):
        stretches = cut(whole, codes, LEAST_SPAN)
        if len(np.unique(stretches.regimes)) < count:
            break
        signatures = plain.refit(stretches.sequences.split(), stretches.regimes)
        before, (codes, score) = codes, _assign(signatures, sample)
        if np.bincount(codes, minlength=count).min() >= _LEAST_SPANS * plain.span:
            outcome = score, signatures
        if np.array_equal(before, codes):
            break
    return outcome


def _assign(signatures: Signatures, recordings: list[Floats]) -> tuple[NDArray[np.intp], float]:
    codes, score, block = [], 0.0, max(1, signatures.span // 8)
    for rows in recordings:
        evidence = signatures.read(rows, block, tempered=False).evidence
        best = chain.posterior(evidence, _RATE * block).argmax(1)
        score += evidence[np.arange(len(best)), best].sum() + np.log(_RATE * block) * np.count_nonzero(
            np.diff(best)
        )
        codes.append(np.repeat(best, block)[: len(rows)])
    return np.concatenate(codes), score

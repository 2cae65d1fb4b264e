"""Seven shoulder exercises, from a smartwatch at 50 frames a second (Burns et al., 2018), on new people."""

import hashlib
import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from crl.mechanisms.classifiers import Classifiers
from crl.mechanisms.discovery import discover
from crl.mechanisms.estimator import MechanismMoE
from crl.mechanisms.labels import cut
from crl.mechanisms.sequences import Format
from crl.reproduce.mechanisms import means
from crl.reproduce.runner import Experiment, Figures
from crl.validation import Floats

_FILE, _SHA256 = (
    "seglearn/data/watch_dataset.npy",
    "eb122f23cdf06ef6bd6c6c5312958ec5cf9d038e2e6d457b8081662c75a42537",
)
# The first five people are for training, and the others for the test.
_EXERCISES, _CHANNELS, _TRAINED = 7, 6, 5

Person = tuple[Floats, NDArray[np.intp]]  # One recording, and the exercise of each frame.


def fit_activities(people: int, seed: int, data: Path) -> Figures:
    """With one person to learn from, the seed also chooses that person."""
    everyone = _read(data)
    X, labels = zip(*(everyone[(seed + n) % _TRAINED] for n in range(people)), strict=True)
    model = MechanismMoE(_CHANNELS, seed=seed).fit(X, labels)
    stretches = cut(Format.read_first(X, None, 1)[1], np.concatenate(labels), 1)
    assert model._fitted.evidence.signatures is not None
    baselines = Classifiers(
        model._fitted.evidence.signatures.describer, stretches.sequences.split(), stretches.regimes
    )
    rows, confusion = [], np.zeros((_EXERCISES, _EXERCISES))
    for x, truth in everyone[_TRAINED:]:
        found = {
            "model": model.mixing(x).argmax(1),
            **baselines.predict(x),
            "causal": model.mixing(x, causal=True).argmax(1),
            "no gyroscope": model.mixing(np.where(np.arange(_CHANNELS) < 3, x, np.nan)).argmax(1),
        }
        np.add.at(confusion, (truth, found["model"]), 1)
        switches = np.flatnonzero(np.diff(truth)) + 1
        delay = np.median([np.append(found["causal"][t:] == truth[t], True).argmax() for t in switches])
        rows.append({name: np.mean(own == truth) for name, own in found.items()} | {"causal delay": delay})
    return means(rows) | {"worst regime": np.min(confusion.diagonal() / confusion.sum(1))}


def find_activities(seed: int, data: Path) -> Figures:
    """Finds the exercises of each test person without labels, and names them by the best matching."""
    scores = []
    for x, truth in _read(data)[_TRAINED:]:
        counts = np.zeros((_EXERCISES, _EXERCISES))
        np.add.at(counts, (truth, discover(Format.read_first([x], None, 1)[1], _EXERCISES, seed).codes), 1)
        scores.append(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(x))
    return {"accuracy": float(np.mean(scores)), "worst person": min(scores)}


def _read(data: Path) -> list[Person]:
    """Each person's sets with the right arm, cut in halves and joined in a fixed, shuffled order."""
    content = (data / _FILE).read_bytes()
    if hashlib.sha256(content).hexdigest() != _SHA256:  # It is a pickle, and another one could run any code.
        raise ValueError(
            f"{data / _FILE} is not the file of seglearn 1.2.5. Unpack that release's wheel there."
        )
    table, rng, people = np.load(io.BytesIO(content), allow_pickle=True).item(), np.random.default_rng(0), []
    for subject in np.unique(table["subject"]):
        own = np.flatnonzero((table["subject"] == subject) & (table["side"] == 1))
        halves = [
            (half, table["y"][n]) for n in own for half in np.array_split(np.array(table["X"][n], float), 2)
        ]
        parts, exercises = zip(*(halves[n] for n in rng.permutation(len(halves))), strict=True)
        people.append((np.concatenate(parts), np.repeat(exercises, list(map(len, parts))).astype(np.intp)))
    return people


EXPERIMENTS = {
    "activities": Experiment(fit_activities, [{"people": 1}, {"people": 5}], 5, _FILE),
    "unlabelled-activities": Experiment(find_activities, [{}], 5, _FILE),
}

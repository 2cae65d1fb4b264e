"""The TRACE poster's own model and estimator, tested as the authors' released code tests them."""

from itertools import combinations

import numpy as np
from scipy.spatial.distance import pdist, squareform

from crl import metrics
from crl.mechanisms.assessment import find_centroids
from crl.mechanisms.mixing import by_centroid_window
from crl.reproduce import tasks
from crl.reproduce.mechanisms import fit, follow, recovery
from crl.reproduce.runner import Experiment, Figures
from crl.systems import PATHS, BalancedWindowProcess
from crl.validation import Floats

_RECORDINGS, _LINEAR = 500, ("linear",) * 5
_WINDOW = 11  # The authors' "window of 5" reaches that far to either side.


def fit_poster(seed: int, experts: str) -> Figures:
    """The centroid estimator's figures take on the authors' choices one after the other."""
    plain = tasks.windows(seed)
    model, train = fit(plain, encoder="vae", experts=experts), plain.train()
    balanced = plain._replace(process=BalancedWindowProcess(seed=seed))
    last_frames, last_latents = (
        part[:, -1].reshape(5, -1, 8) for part in (train.observations, train.latents)
    )
    chosen = balanced._replace(active=farthest_apart(last_frames.mean(1)))

    def centroid(task: tasks.Task, window: int = _WINDOW, families: tuple[str, ...] = _LINEAR) -> float:
        scores = [
            metrics.mixing_correlation(
                true, model.mixing(x.observations, None, task.active, "centroid", window=window)
            )
            for x, true in task.recordings(_RECORDINGS, families)
        ]
        return float(np.mean(scores))

    assert chosen.active is not None
    centroids = find_centroids(list(last_latents[chosen.active].astype(float)))
    ceiling = [
        metrics.mixing_correlation(
            true, by_centroid_window(x.latents[:, :, -1].astype(float), centroids, _WINDOW)[0]
        )
        for x, true in chosen.recordings(_RECORDINGS, _LINEAR)
    ]
    found = model.transform(last_frames[chosen.active]).mean(1)
    return recovery(model, plain) | {
        "centroid, 5 steps": centroid(plain, 5),
        "centroid, 11 steps": centroid(plain),
        "centroid, balanced": centroid(balanced),
        "centroid, chosen": centroid(chosen),
        "centroid, true latents": float(np.mean(ceiling)),
        "centroid, all paths": centroid(chosen, families=PATHS),
        "experts, 500": follow(model, plain, _RECORDINGS)["experts"],
        "experts, 1": follow(model, plain)["experts"],
        "sigma_min": model.diagnose().sigma_min,
        "sigma_min, chosen": np.linalg.svd(found[1:] - found[0], compute_uv=False)[-1],
    }


def farthest_apart(means: Floats) -> list[int]:
    """The two regimes whose means lie farthest apart, and the third that is farthest from both."""
    distances = squareform(pdist(means))
    pair = max(combinations(range(len(means)), 2), key=distances.__getitem__)
    return sorted([*pair, int(distances[list(pair)].min(0).argmax())])


_CASES = [{"experts": "independent"}, {"experts": "shared"}]
_PUBLISHED = {"mcc": 0.963, "centroid, chosen": 0.986, "sigma_min": 0.168}

EXPERIMENTS = {"poster": Experiment(fit_poster, _CASES, 2, published=[(_CASES[0], _PUBLISHED)])}

"""MechanismMoE with its defaults, on the TRACE poster's simulations and on ours."""

from typing import Any

import numpy as np

from crl import metrics
from crl.mechanisms.estimator import MechanismMoE
from crl.reproduce import tasks
from crl.reproduce.runner import Experiment, Figures
from crl.reproduce.tasks import Task

ESTIMATORS: dict[str, dict[str, Any]] = {
    "experts": {},
    "centroid": {"method": "centroid"},
    "centroid window": {"method": "centroid", "window": 5},
}
_REACH = 15  # Frames to either side of a true jump, in which the found one is looked for.


def fit_windows(seed: int, windows: int = 40_000, mixing: str = "leaky", impurity: float = 0.0) -> Figures:
    task = tasks.windows(seed, windows, mixing, impurity)
    model = fit(task)
    figures = recovery(model, task)
    for recordings in (500, 1):
        figures |= {f"{name}, {recordings}": value for name, value in follow(model, task, recordings).items()}
    return {**figures, "sigma_min": model.diagnose().sigma_min}


def fit_sparse(seed: int) -> Figures:
    return _fit_and_follow(tasks.sparse(seed))


def fit_jumps(seed: int) -> Figures:
    """`sparse` along a path that both drifts and jumps. Errors and delays are in frames."""
    task, rows = tasks.sparse(seed), []
    model, (path, jumps) = fit(task), tasks.drifts_and_jumps()
    for repeat in range(task.repeats):
        x = task.process.along(path, seed=1000 + repeat).observations[0]
        (found, spread), live = model.mixing(x, return_std=True), model.mixing(x, causal=True)
        moves = np.abs(np.diff(found, axis=0, prepend=found[:1])).sum(1)
        errors = [abs(moves[jump - _REACH : jump + _REACH].argmax() - _REACH) for jump in jumps]
        # The live weights have followed once they are nearer to the new ones than to the old.
        nearer = [
            (live[jump:] - (path[jump] + path[jump - 1]) / 2) @ (path[jump] - path[jump - 1]) > 0
            for jump in jumps
        ]
        rows.append(
            {
                "experts": metrics.mixing_correlation(path, found),
                "no jumps": metrics.mixing_correlation(path, model.mixing(x, jump_rate=0)),
                "only switches": metrics.mixing_correlation(path, model.mixing(x, method="soft_switching")),
                "coverage": np.mean(np.abs(found - path) < 1.96 * spread),
                "jump error": np.mean(errors),
                "jumps within five": np.mean(np.array(errors) <= 5),
                "causal": metrics.mixing_correlation(path, live),
                "causal delay": np.median([row.argmax() for row in nearer]),
            }
        )
    return means(rows)


def fit_cart_pole(seed: int) -> Figures:
    return _fit_and_follow(tasks.cart_pole(seed))


def fit_noisy(seed: int, system: str, noise: str) -> Figures:
    return _fit_and_follow((tasks.sparse if system == "sparse" else tasks.windows)(seed, noise=noise))


def _fit_and_follow(task: Task) -> Figures:
    model = fit(task)
    return recovery(model, task) | follow(model, task)


def fit(task: Task, **settings: Any) -> MechanismMoE:
    train = task.train()
    model = MechanismMoE(task.n_latents, seed=task.seed, **settings)
    return model.fit(train.observations, train.regimes, train.inputs)


def recovery(model: MechanismMoE, task: Task) -> Figures:
    """How well the latents and the regimes' graphs are found."""
    test = task.test()
    true, found = (z.reshape(-1, task.n_latents) for z in (test.latents, model.transform(test.observations)))
    graphs = in_true_order(model.graphs() > 0.5, true, found)
    return {
        "mcc": metrics.pearson_mcc(true, found),
        "f1": metrics.graph_scores(task.process.graphs, graphs).f1,
    }


def in_true_order(graphs: np.ndarray, true: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Renumbers [..., latent, source] by matching the found latents to the true ones."""
    count = true.shape[-1]
    correlations = metrics.correlation_matrix(true.reshape(-1, count), found.reshape(-1, count))
    order = metrics.match_parameters(np.abs(correlations))
    return graphs[..., order, :][..., np.concatenate([order, count + order])]


def follow(model: MechanismMoE, task: Task, recordings: int = 1) -> Figures:
    """Each estimator's correlation with the true weights, and the experts' error and 95% coverage."""
    rows = []
    for test, true in task.recordings(recordings):
        row = {}
        for name, options in ESTIMATORS.items():
            if name == "experts":
                found, spread = model.mixing(test.observations, test.inputs, task.active, return_std=True)
                error = np.abs(found - true)
            else:
                found = model.mixing(test.observations, test.inputs, task.active, **options)
            row[name] = metrics.mixing_correlation(true, found)
        moving = np.ptp(true, axis=0) > 0
        rows.append(
            {**row, "error": error[:, moving].mean(), "coverage": (error < 1.96 * spread)[:, moving].mean()}
        )
    return means(rows)


def means(rows: list[dict[Any, float]]) -> dict[Any, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _poster(mcc: float, correlation: float) -> Figures:
    return {"mcc": mcc, "centroid, 500": correlation}


_SYNTHETIC = [{"mixing": "leaky"}, {"mixing": "smooth"}]
_SIZES = {400: _poster(0.622, 0.688), 4000: _poster(0.752, 0.960), 8000: _poster(0.886, 0.968)}
_IMPURITIES = {0.2: (0.981, 0.126), 0.5: (0.936, 0.049)}

EXPERIMENTS = {
    "synthetic": Experiment(fit_windows, _SYNTHETIC, 5, published=[(_SYNTHETIC[0], _poster(0.963, 0.986))]),
    "sample-efficiency": Experiment(
        fit_windows,
        [{"windows": size} for size in _SIZES],
        3,
        published=[({"windows": size}, figures) for size, figures in _SIZES.items()],
    ),
    "impurity": Experiment(
        fit_windows,
        [{"impurity": share} for share in _IMPURITIES],
        3,
        published=[
            ({"impurity": s}, {"centroid, 500": r, "sigma_min": v}) for s, (r, v) in _IMPURITIES.items()
        ],
    ),
    "sparse": Experiment(fit_sparse, [{}], 5),
    "jumps": Experiment(fit_jumps, [{}], 5),
    "cart-pole": Experiment(fit_cart_pole, [{}], 3, published=[({}, {"mcc": 0.97})]),
    "regime-noise": Experiment(
        fit_noisy, [{"system": s, "noise": n} for s in ("sparse", "synthetic") for n in tasks.NOISES], 1
    ),
}

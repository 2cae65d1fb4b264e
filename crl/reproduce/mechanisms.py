"""The TRACE poster's experiments on simulations, and ours beside them."""

from typing import Any

import numpy as np

from crl import metrics
from crl.mechanisms.estimator import MechanismMoE
from crl.reproduce.runner import Experiment, Figures
from crl.systems import PATHS, CartPole, Process, SparseProcess, WindowProcess, mixing_path

ESTIMATORS: dict[str, dict[str, Any]] = {
    "experts": {},
    "centroid": {"method": "centroid"},
    "centroid window": {"method": "centroid", "window": 5},
    "soft switching": {"method": "soft_switching"},
    "hard switching": {"method": "hard_switching"},
}
_ACTIVE, _TEST_SEED, _REPEATS = [0, 2, 4], 1000, 10


def fit_windows(
    seed: int, windows: int = 40_000, mixing: str = "leaky", encoder: str = "auto", impurity: float = 0.0
) -> Figures:
    process = WindowProcess(mixing=mixing, seed=seed)
    model, figures = _fit(process, windows, seed, impurity, encoder=encoder)
    paths = [mixing_path(family, active=_ACTIVE) for family in PATHS]
    for recordings, repeats in ((500, 1), (1, _REPEATS)):
        scores = _follow(model, process, paths, recordings, repeats, _ACTIVE)
        figures |= {f"{name}, {recordings}": value for name, value in scores.items()}
    return {**figures, "sigma_min": model.diagnose().sigma_min}


def fit_sparse(seed: int) -> Figures:
    process = SparseProcess(seed=seed)
    model, figures = _fit(process, 100, seed)
    return figures | _follow(model, process, [mixing_path(family, 300) for family in PATHS], 1, _REPEATS)


def fit_cart_pole(seed: int) -> Figures:
    model, figures = _fit(CartPole(), 50, seed, n_latents=2)
    return figures | _follow(model, CartPole(), [mixing_path(f, 300, [0, 1, 2], 3) for f in PATHS], 1, 3)


def _fit(
    process: Process, size: int, seed: int, impurity: float = 0.0, n_latents: int = 8, encoder: str = "auto"
) -> tuple[MechanismMoE, Figures]:
    train = process.pure(size, impurity=impurity, seed=seed)
    model = MechanismMoE(n_latents, seed=seed, encoder=encoder)
    model.fit(train.observations, train.regimes, train.inputs)
    test = process.pure(3000 // train.latents.shape[1], seed=_TEST_SEED + seed)
    true, found = (z.reshape(-1, n_latents) for z in (test.latents, model.transform(test.observations)))
    order = metrics.match_parameters(np.abs(metrics.correlation_matrix(true, found)))
    graphs = model.graphs()[:, order][..., np.concatenate([order, n_latents + order])] > 0.5
    return model, {
        "mcc": metrics.pearson_mcc(true, found),
        "f1": metrics.graph_scores(process.graphs, graphs).f1,
    }


def _follow(
    model: MechanismMoE,
    process: Process,
    paths: list[np.ndarray],
    recordings: int,
    repeats: int,
    active: list[int] | None = None,
) -> Figures:
    """Each estimator's correlation with the true weights, and the experts' error and 95% coverage."""
    rows = []
    for n, path in enumerate(paths * repeats):
        test, true = process.along(path, recordings, seed=_TEST_SEED + n), path[:, active or slice(None)]
        row = {}
        for name, options in ESTIMATORS.items():
            if name == "experts":
                found, spread = model.mixing(test.observations, test.inputs, active, return_std=True)
                error = np.abs(found - true)
            else:
                found = model.mixing(test.observations, test.inputs, active, **options)
            row[name] = metrics.mixing_correlation(true, found)
        moving = np.ptp(true, axis=0) > 0
        rows.append(
            {**row, "error": error[:, moving].mean(), "coverage": (error < 1.96 * spread)[:, moving].mean()}
        )
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def _poster(mcc: float, correlation: float) -> Figures:
    return {"mcc": mcc, "centroid, 500": correlation}


_SYNTHETIC = [
    {"mixing": m, "encoder": e} for m, e in (("leaky", "auto"), ("smooth", "auto"), ("leaky", "vae"))
]
_SIZES = {400: _poster(0.622, 0.688), 4000: _poster(0.752, 0.960), 8000: _poster(0.886, 0.968)}
_IMPURITIES = {0.2: (0.981, 0.126), 0.5: (0.936, 0.049)}

EXPERIMENTS = {
    "synthetic": Experiment(fit_windows, _SYNTHETIC, 5, published=[(_SYNTHETIC[2], _poster(0.963, 0.986))]),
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
    "cart-pole": Experiment(fit_cart_pole, [{}], 3, published=[({}, {"mcc": 0.97})]),
}

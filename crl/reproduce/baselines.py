"""What MechanismMoE is held against on the simulations: least squares behind FastICA, and NCTRL."""

from collections.abc import Callable
from functools import partial
from typing import Any

from crl import metrics
from crl.reproduce import tasks
from crl.reproduce.least_squares import LeastSquares, LinearLatents
from crl.reproduce.mechanisms import means
from crl.reproduce.nctrl import NCTRL
from crl.reproduce.runner import Experiment, Figures
from crl.reproduce.tasks import Task

_POOLED = "synthetic, 500 recordings"
_NOISY: dict[str, Callable[..., Task]] = {
    "synthetic": tasks.windows,
    "sparse": tasks.sparse,
    "contacts": tasks.contacts,
}
_TASKS: dict[str, Callable[..., Task]] = {
    **_NOISY,
    _POOLED: tasks.windows,
    "cart-pole": tasks.cart_pole,
    "contacts, leaky": partial(tasks.contacts, mixing="leaky"),
    "synthetic, smooth": partial(tasks.windows, mixing="smooth"),
    **{f"synthetic, {size} windows": partial(tasks.windows, size=size) for size in (400, 4000, 8000)},
    **{f"synthetic, impurity {share}": partial(tasks.windows, impurity=share) for share in (0.2, 0.5)},
    **{
        f"{name}, {noise}": partial(task, noise=noise)
        for name, task in _NOISY.items()
        for noise in tasks.NOISES
    },
}


def fit_least_squares(seed: int, system: str) -> Figures:
    task, recordings = _task(system, seed)
    latents, test = _latents(task), task.test()
    true, found = test.latents.reshape(-1, task.n_latents), latents.transform(test.observations)
    return {
        "mcc": metrics.pearson_mcc(true, found),
        "weights": max(_follow(LeastSquares(latents), task, recordings).values()),
    }


def fit_nctrl(seed: int, system: str) -> Figures:
    task, recordings = _task(system, seed)
    model = NCTRL(_latents(task), seed)
    return {"accuracy": model.accuracy, **_follow(model, task, recordings)}


def _task(system: str, seed: int) -> tuple[Task, int]:
    """Also returns how many recordings follow each path."""
    return _TASKS[system](seed), 500 if system == _POOLED else 1


def _latents(task: Task) -> LinearLatents:
    train = task.train()
    return LinearLatents(train.observations, train.regimes, train.inputs, task.n_latents, task.seed)


def _follow(baseline: LeastSquares | NCTRL, task: Task, recordings: int) -> dict[Any, float]:
    rows = []
    for x, true in task.recordings(recordings):
        found = baseline.mixing(x.observations, x.inputs, task.active)
        rows.append({key: metrics.mixing_correlation(true, weights) for key, weights in found.items()})
    return means(rows)


_SWITCHED = ("synthetic", _POOLED, "sparse", "contacts", "cart-pole")

EXPERIMENTS = {
    "least-squares": Experiment(fit_least_squares, [{"system": name} for name in _TASKS], 3),
    "nctrl": Experiment(fit_nctrl, [{"system": name} for name in _SWITCHED], 3),
}

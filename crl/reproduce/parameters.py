"""The experiments of "Disentangling Dynamical Systems", and ours beside them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from crl.parameters.estimator import ParameterVAE
from crl.reproduce.runner import Case, Experiment, Figures
from crl.reproduce.scoring import score
from crl.systems import simulate

_PAPER_SYSTEMS = ("dual_particle", "local_particle", "springs", "bounce")
_TRAINED, _TESTED, _TEST_SEED = 5000, 5000, 1000
# Steps of the paper's recipe that take SPARTAN about as long as one restart of the default recipe.
_PAPER_STEPS = {"dual_particle": 2000, "local_particle": 2000, "springs": 2000, "bounce": 4500}

# Ounces and circumference in centimetres, from de Silva et al. (2020). The volleyball was not measured.
_BALLS = {
    "Baseball": (5, 22.25),
    "Blue Basketball": (18, 75),
    "Green Basketball": (16, 73.25),
    "Bowling Ball": (81, 67),
    "Golf Ball": (1.62, 13.8),
    "Tennis Ball": (2, 20.75),
    "Whiffle Ball 1": (1, 22.8),
    "Whiffle Ball 2": (1, 22.8),
    "Yellow Whiffle Ball": (1.5, 29),
    "Orange Whiffle Ball": (1.5, 29),
}


def fit_system(system: str, seed: int, spare: int = 0, **settings: Any) -> Figures:
    train, test = simulate(system, _TRAINED, seed=seed), simulate(system, _TESTED, seed=_TEST_SEED + seed)
    model = ParameterVAE(len(train.parameter_names) + spare, seed=seed, **settings)
    model.fit(train.states, train.inputs)
    return {**score(model, test), "error": model.history_["error"].iloc[-1], "used": model.used_.sum()}


def fit_once(system: str, seed: int, recipe: str = "paper", **settings: Any) -> Figures:
    budget = {"max_steps": _PAPER_STEPS[system]} if recipe == "paper" else {}
    return fit_system(system, seed, recipe=recipe, n_restarts=1, **budget, **settings)


def fit_oscillator(seed: int) -> Figures:
    train, test = simulate("oscillator", 15, seed=seed), simulate("oscillator", 200, seed=_TEST_SEED + seed)
    model = ParameterVAE(1, seed=seed).fit(train.states)
    fitted, new = (_rank(model.transform(runs.states)[:, 0], runs.parameters[:, 0]) for runs in (train, test))
    return {"fitted runs": fitted, "new runs": new, "lag": model.lag_, "gain": model.diagnose().gain}


def fit_ball_drops(seed: int, data: Path) -> Figures:
    """Heights only. Drag over weight goes as circumference² / weight, if the balls' shapes were alike."""
    with (data / "ball-drops" / "Ball_drops_data.xls").open("rb") as file:  # Despite its name, XLSX.
        sheets = pd.read_excel(file, sheet_name=None, engine="openpyxl")
    drops = [(ball, drop) for ball, sheet in sheets.items() for _, drop in sheet.groupby("Drop #")]
    model = ParameterVAE(1, seed=seed)
    found = model.fit_transform([drop[["Height (m)"]].to_numpy() for _, drop in drops])[:, 0]
    known = [n for n, (ball, _) in enumerate(drops) if ball in _BALLS]
    weight, circumference = np.transpose([_BALLS[drops[n][0]] for n in known])
    return {
        "against drag": _rank(found[known], circumference**2 / weight),
        "between drops": _rank(found[0::2], found[1::2]),
        "lag": model.lag_,
        "gain": model.diagnose().gain,
        "trusted": model.diagnose().trusted.sum(),
    }


def _rank(a: np.ndarray, b: np.ndarray) -> float:
    return abs(spearmanr(a, b).statistic) if np.ptp(a) > 0 else 0.0


def _comparison() -> Iterator[Case]:
    for system in _PAPER_SYSTEMS:
        for decoder in ("mlp", "transformer", "vcd", "spartan"):
            yield {"system": system, "recipe": "paper", "decoder": decoder}
        yield {"system": system, "recipe": "default", "decoder": "spartan"}


EXPERIMENTS = {
    "parameters": Experiment(
        fit_system, [{"system": s} for s in (*_PAPER_SYSTEMS, "predator_prey", "motor")], 5
    ),
    "spare": Experiment(fit_system, [{"system": s, "spare": 2} for s in _PAPER_SYSTEMS[:3]], 3),
    "oscillator": Experiment(fit_oscillator, [{}], 5),
    "ball-drops": Experiment(fit_ball_drops, [{}], 5, needs="ball-drops/Ball_drops_data.xls"),
    "comparison": Experiment(fit_once, list(_comparison()), 3),
    "logit-ablation": Experiment(
        fit_once, [{"system": "bounce", "decoder": "transformer", "logit_weight": w} for w in (0.0, 1e-3)], 3
    ),
    "kl-ablation": Experiment(
        fit_once,
        [{"system": "dual_particle", "decoder": "mlp", "kl_weight": 10.0**e} for e in range(-6, 0)],
        3,
    ),
}

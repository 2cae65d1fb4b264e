"""The default recipe of ParameterVAE, on simulations and on real recordings."""

from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from crl.parameters.estimator import ParameterVAE
from crl.reproduce.classical import baselines
from crl.reproduce.measured import ball_drops
from crl.reproduce.runner import Experiment, Figures
from crl.reproduce.scoring import TEST_SEED, score, train_and_test
from crl.reproduce.tracking import TrackedVAE
from crl.systems import SYSTEMS, simulate

_TRAINED = 5000
_SYSTEMS = [system for system in SYSTEMS if system != "oscillator"]
_NOISES = {
    "none": {},
    "measurement 1%": {"measurement_noise": 0.01},
    "measurement 5%": {"measurement_noise": 0.05},
    "process 10%": {"process_noise": 0.1},
}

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


def fit_system(system: str, seed: int, noise: str = "none") -> Figures:
    train, test = train_and_test(system, _TRAINED, seed, **_NOISES[noise])
    model = TrackedVAE(len(train.parameter_names), seed=seed, n_restarts=1)
    model.fit(train.states, train.inputs)
    return {
        **score(model, test),
        **model.mcc_by_phase(test),
        "lag": model.lag_,
        **baselines(train, test, seed),
    }


def fit_with_spares(system: str, spare: int, seed: int) -> Figures:
    train, test = train_and_test(system, _TRAINED, seed)
    model = ParameterVAE(len(train.parameter_names) + spare, seed=seed, n_restarts=1)
    return {**score(model.fit(train.states, train.inputs), test), "used": model.used_.sum()}


def fit_oscillator(seed: int) -> Figures:
    train, test = simulate("oscillator", 15, seed=seed), simulate("oscillator", 200, seed=TEST_SEED + seed)
    model = ParameterVAE(1, seed=seed).fit(train.states)
    fitted, new = (_rank(model.transform(runs.states)[:, 0], runs.parameters[:, 0]) for runs in (train, test))
    return {"fitted runs": fitted, "new runs": new, "lag": model.lag_, "gain": model.diagnose().gain}


def fit_ball_drops(seed: int, data: Path) -> Figures:
    """Heights only. Drag over weight goes as circumference² / weight, if the balls' shapes were alike."""
    drops = ball_drops(data)
    model = ParameterVAE(1, seed=seed)
    found = model.fit_transform([drop[["Height (m)"]].to_numpy() for _, drop in drops])[:, 0]
    known = [n for n, (ball, _) in enumerate(drops) if ball in _BALLS]
    weight, circumference = np.transpose([_BALLS[drops[n][0]] for n in known])
    return {
        "against drag": _rank(found[known], circumference**2 / weight),
        "between drops": _rank(found[0::2], found[1::2]),
        "rollouts": model.kind_ == "rollout",
        "gain": model.diagnose().gain,
        "trusted": model.diagnose().trusted.sum(),
    }


def _rank(a: np.ndarray, b: np.ndarray) -> float:
    return abs(spearmanr(a, b).statistic) if np.ptp(a) > 0 else 0.0


EXPERIMENTS = {
    "parameters": Experiment(fit_system, [{"system": system} for system in _SYSTEMS], 1),
    "noise": Experiment(
        fit_system, [{"system": s, "noise": n} for s in _SYSTEMS for n in list(_NOISES)[1:]], 1
    ),
    "spare": Experiment(fit_with_spares, [{"system": system, "spare": 2} for system in _SYSTEMS[:3]], 1),
    "oscillator": Experiment(fit_oscillator, [{}], 5),
    "ball-drops": Experiment(fit_ball_drops, [{}], 5, needs="ball-drops/Ball_drops_data.xls"),
}

"""ParameterVAE on measured curves, beside PCA, and how often its diagnosis is right."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from crl.parameters.arguments import read_first
from crl.parameters.estimator import ParameterVAE
from crl.parameters.measurements import Measurements, root_mean_square
from crl.parameters.pca import fill_by_pca
from crl.reproduce import measured
from crl.reproduce.measured import Curves, random_times
from crl.reproduce.runner import Experiment, Figures
from crl.validation import Floats

_FOLDS, _SUBJECTS = 4, 30
_SIMULATED: dict[str, Callable[[np.random.Generator], Curves]] = {
    "growth": lambda rng: measured.growth(rng, 400, lambda: np.linspace(0, 24, 49)),
    "doses": lambda rng: measured.doses(rng, 80),
}


def fit_real(seed: int, data: Path, name: str) -> Figures:
    return _hold_out(measured.REAL[name](data), seed, _FOLDS, name == "Theoph")


def fit_simulated(seed: int, name: str) -> Figures:
    return _hold_out(_SIMULATED[name](np.random.default_rng(seed)), seed, 1, False)


def _hold_out(curves: Curves, seed: int, folds: int, textbook: bool) -> Figures:
    """Each fold leaves a quarter of the subjects out of the fit. Every point of theirs is hidden once."""
    data = read_first(curves.X, curves.inputs, curves.times, None, None, None)[0]
    errors, covered, rollouts = defaultdict(list), [], 0
    for fold in range(folds):
        left_out = np.arange(len(data)) % _FOLDS == fold
        train, test = (data.select(np.flatnonzero(part)) for part in (~left_out, left_out))
        inputs = curves.inputs and test.inputs
        model = ParameterVAE(curves.n_params, seed=seed)
        model.fit(train.values, inputs=curves.inputs and train.inputs, times=train.times)
        rollouts += model.kind_ == "rollout"
        for rows in (test.every(3, phase) for phase in range(3)):
            shown = test.hide(rows)
            found = {
                "error": model.reconstruct(shown.values, inputs, times=shown.times),
                "PCA": fill_by_pca(train, shown, curves.n_params),
            }
            if textbook:
                found["one compartment"] = list(map(_one_compartment, shown.times, shown.values))
            for method, filled in found.items():
                errors[method].append(test.errors(filled, rows))
        covered += _covered(model, test)
    figures = {method: root_mean_square(np.concatenate(own)) for method, own in errors.items()}
    return {
        **figures,
        "covered": float(np.mean(covered)),
        "rollouts": rollouts / folds,
    }


def _covered(model: ParameterVAE, test: Measurements) -> list[bool]:
    """Whether each value in a recording's later half lies in the 95% band that the earlier half gives."""
    hits = []
    for x, t, u in zip(test.values, test.times, test.inputs, strict=True):
        if (cut := (len(t) + 1) // 2) < len(t):
            known, future = ([u[:cut]], u[cut:]) if u.size else (None, None)
            band = model.forecast([x[:cut]], t[cut:], known, times=[t[:cut]], future_inputs=future)
            hits += ((band.lower[0] <= x[cut:]) & (x[cut:] <= band.upper[0]))[~np.isnan(x[cut:])].tolist()
    return hits


def _one_compartment(t: Floats, x: Floats) -> Floats:
    """First-order absorption and elimination, fitted to one subject within the drug's usual rates."""

    def curve(logs: Floats) -> Floats:
        size, elimination, absorption = np.exp(logs)
        return size * (np.exp(-elimination * t) - np.exp(-absorption * t))[:, None]

    start, bounds = np.log([10, 0.08, 1.5]), ([0, -5, -1.5], [5, -1, 2.5])
    return curve(least_squares(lambda logs: (curve(logs) - x)[~np.isnan(x)], start, bounds=bounds).x)


def _around(rng: np.random.Generator, curve: Callable[[Floats, float], Floats]) -> Curves:
    """With one constant for each subject, which `curve` may ignore."""
    clocks, truth = [random_times(rng, 14, 10) for _ in range(_SUBJECTS)], rng.uniform(0.5, 1.5, _SUBJECTS)
    return Curves([curve(t, k)[:, None] for t, k in zip(clocks, truth, strict=True)], clocks, 1, truth=truth)


def _walk(rng: np.random.Generator, t: Floats) -> Floats:
    return np.cumsum(rng.normal(0, np.diff(t, prepend=0) ** 0.5))


_GOOD: dict[str, Callable[[np.random.Generator], Curves]] = {
    "growth": lambda rng: measured.growth(rng, _SUBJECTS, lambda: random_times(rng, 14, 24))._replace(
        n_params=1
    ),
    "doses": lambda rng: measured.doses(rng, _SUBJECTS),
    "decay": lambda rng: _around(rng, lambda t, k: rng.normal(np.exp(-0.3 * k * t), 0.03)),
    "swings": lambda rng: measured.swings(rng, _SUBJECTS),
}
_BAD: dict[str, Callable[[np.random.Generator], Curves]] = {
    "white noise": lambda rng: _around(rng, lambda t, _: rng.normal(size=len(t))),
    "random walks": lambda rng: _around(rng, lambda t, _: _walk(rng, t)),
    "one curve": lambda rng: _around(rng, lambda t, _: rng.normal(t * np.exp(-t / 2), 0.05)),
    "one oscillator": lambda rng: measured.swings(rng, _SUBJECTS, (1.5, 1.5)),
}


def diagnose(seed: int, name: str) -> Figures:
    """A fit is good if its parameter follows a true constant. In the bad cases no constant differs."""
    curves = (_GOOD | _BAD)[name](np.random.default_rng(seed))
    model = ParameterVAE(curves.n_params, seed=seed)
    found = model.fit_transform(curves.X, inputs=curves.inputs, times=curves.times)[:, 0]
    follows = abs(spearmanr(found, curves.truth).statistic) if name in _GOOD and model.used_[0] else 0.0
    return {"follows": follows, "passed": model.diagnose().good_fit, "gain": model.diagnose().gain}


EXPERIMENTS = {
    "theoph": Experiment(fit_real, [{"name": "Theoph"}], 5, "pharmacokinetics/Theoph.csv"),
    "curves": Experiment(
        fit_real, [{"name": "ChickWeight"}, {"name": "ball drops"}], 5, "chick-weight/ChickWeight.csv"
    ),
    "simulated-curves": Experiment(fit_simulated, [{"name": name} for name in _SIMULATED], 5),
    "diagnosis": Experiment(diagnose, [{"name": name} for name in _GOOD | _BAD], 5),
}

"""Walking turning into running, in the CMU Graphics Lab's motion capture, at 30 frames a second."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import loadmat

from crl.io.formats.acclaim import read_amc, read_asf
from crl.mechanisms.estimator import MechanismMoE
from crl.mechanisms.mixing import moving_average
from crl.metrics import correlation_matrix
from crl.reproduce.mechanisms import ESTIMATORS, means
from crl.reproduce.real import Baselines, PrincipalComponents, best_window, coarsen
from crl.reproduce.runner import Experiment, Figures
from crl.validation import Floats

_STEADY = {
    "walk": ("16_15", "16_16", "16_21", "16_22", "16_47", "16_58", "35_01"),
    "run": ("16_35", "16_36", "16_45", "16_46", "127_06", "127_07", "127_08"),
}
_POSTER_TRIAL, _CHANGING = "127_37", ("16_55", "16_56", "16_57", "16_08", "127_04")
_RUNS_IN_MAT = range(16, 25)
_ACTIVE, _STEP, _SPEED_WINDOW = ["walk", "run"], 4, 9
_BASELINE_WINDOWS = (9, 15, 31, 61)  # The baseline is given the one that scores best.


class _Trial(NamedTuple):
    performer: int
    regime: str
    values: Floats


def fit_gait(seed: int, data: Path) -> Figures:
    """Trains on the steady trials, and correlates the weight of "run" with the hips' speed on the others."""
    model, baseline = _fit(_steady_trials(data), seed)
    scores: dict[str, list[float]] = {}
    for x, speed in _changing_trials(data):
        found = {key: model.mixing(x, active=_ACTIVE, **options) for key, options in ESTIMATORS.items()}
        found |= {str(window): baseline.mixing(x, _ACTIVE, window) for window in _BASELINE_WINDOWS}
        for key, weights in found.items():
            scores.setdefault(key, []).append(correlation_matrix(speed, weights)[0, 1])
    windows = np.array([scores.pop(str(window)) for window in _BASELINE_WINDOWS])
    scores["components"] = [windows[:, 0].max(), *max(windows[:, 1:], key=np.mean)]
    return {f"{key}, {_POSTER_TRIAL}": values[0] for key, values in scores.items()} | {
        f"{key}, five": float(np.mean(values[1:])) for key, values in scores.items()
    }


def fit_gait_baselines(seed: int, data: Path) -> Figures:
    _, regimes, X = zip(*_steady_trials(data), strict=True)
    baselines = Baselines(X, regimes, 8, seed)
    first, *others = (
        {
            key: correlation_matrix(speed, weights)[0, 1]
            for key, weights in baselines.mixing(x, _ACTIVE).items()
        }
        for x, speed in _changing_trials(data)
    )
    scores = {_POSTER_TRIAL: best_window(first), "five": best_window(means(others))}
    figures = {f"{key}, {name}": score for name, row in scores.items() for key, score in row.items()}
    return {"accuracy": baselines.nctrl.accuracy, **figures}


def fit_without(performer: int, seed: int, data: Path) -> Figures:
    """The weight of "run" in the trials of a performer who was left out of training.

    It gives the mean over their steady runs, and the correlation with the hips' speed in their changing
    trials.
    """
    trials = [trial for trial in _steady_trials(data) if trial.performer != 35] + _performer_35(data)
    model, baseline = _fit([trial for trial in trials if trial.performer != performer], seed)
    named = zip((_POSTER_TRIAL, *_CHANGING), _changing_trials(data), strict=True)
    changing = [trial for name, trial in named if name.startswith(f"{performer}_")]
    runs = [trial.values for trial in trials if (trial.performer, trial.regime) == (performer, "run")]
    figures: Figures = {}
    for prefix, mixing in (
        ("", partial(model.mixing, active=_ACTIVE)),
        ("components, ", partial(baseline.mixing, active=_ACTIVE, window=31)),
    ):
        scores = [correlation_matrix(speed, mixing(x))[0, 1] for x, speed in changing]
        own = {
            "speed": np.median(scores),
            "worst speed": min(scores),
            "run": np.mean([mixing(x)[:, 1].mean() for x in runs]),
        }
        figures |= {prefix + name: value for name, value in own.items()}
    return figures


def _fit(trials: list[_Trial], seed: int) -> tuple[MechanismMoE, PrincipalComponents]:
    X, regimes = [trial.values for trial in trials], [trial.regime for trial in trials]
    return MechanismMoE(seed=seed).fit(X, regimes), PrincipalComponents(X, regimes, 8)


def _changing_trials(data: Path) -> Iterator[tuple[Floats, Floats]]:
    """Each with its hips' speed. The poster's comes first."""
    for name in (_POSTER_TRIAL, *_CHANGING):
        recording = read_amc(data / "cmu-mocap" / f"{name}.amc")
        assert recording.position is not None
        x, ground = (coarsen(part, _STEP) for part in (recording.values, recording.position[:, [0, 2]]))
        yield (
            x,
            moving_average(np.linalg.norm(np.gradient(ground, axis=0), axis=1)[:, None], _SPEED_WINDOW)[0],
        )


def _steady_trials(data: Path) -> list[_Trial]:
    return [
        _Trial(
            int(name.split("_")[0]),
            regime,
            coarsen(read_amc(data / "cmu-mocap" / f"{name}.amc").values, _STEP),
        )
        for regime, names in _STEADY.items()
        for name in names
    ]


def _performer_35(data: Path) -> list[_Trial]:
    """The GPmat authors' table of 31 trials, whose columns follow the skeleton's bones."""
    table, skeleton = (
        loadmat(data / "cmu-mocap" / "cmu35WalkJog.mat"),
        read_asf(data / "cmu-mocap" / "35.asf"),
    )
    borders = np.cumsum([len(bone.channels) for bone in skeleton.bones.values()])[:-1]
    trials = []
    for n, frames in enumerate(table["lbls"].T > 0):
        channels = dict(zip(skeleton.bones, np.split(table["Y"][frames], borders, axis=1), strict=True))
        trials.append(_Trial(35, "run" if n in _RUNS_IN_MAT else "walk", skeleton.move(channels, 30).values))
    return trials


EXPERIMENTS = {
    "gait": Experiment(fit_gait, [{}], 5, "cmu-mocap/127_37.amc", [({}, {"centroid, 127_37": 0.917})]),
    "gait-baselines": Experiment(fit_gait_baselines, [{}], 1, "cmu-mocap/127_37.amc"),
    "performers": Experiment(
        fit_without, [{"performer": 16}, {"performer": 127}], 5, needs="cmu-mocap/35.asf"
    ),
}

"""Vehicles turning at a crossroads, in the UAVDT benchmark's tracks, at 6 frames a second."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from crl.io import read_uavdt
from crl.mechanisms.estimator import MechanismMoE
from crl.mechanisms.mixing import moving_average
from crl.metrics import correlation_matrix
from crl.reproduce.mechanisms import ESTIMATORS, means
from crl.reproduce.real import Baselines, PrincipalComponents, best_window, coarsen
from crl.reproduce.runner import Experiment, Figures
from crl.validation import Floats

_FILE, _TURNS = "uavdt/M0701_gt_whole.txt", (56, 57, 63, 73, 81)
_DIRECTIONS = ["right", "down", "left", "up"]
_STEP, _STRETCH, _WINDOW = 5, 12, 7
_LEAST_SPEED, _MOST_ANGLE = 10.0, np.radians(10)  # Of a straight stretch, in pixels a second.
_STANDING = 5.0  # Below this speed a vehicle has no heading, and its frames are not scored.


def fit_vehicles(seed: int, data: Path) -> Figures:
    turns, (groups, regimes, X) = _read(data)
    model, baseline = (
        MechanismMoE(2, seed=seed).fit(X, regimes, groups=groups),
        PrincipalComponents(X, regimes, 2),
    )

    def mixing(x: Floats, ends: list[str]) -> dict[str, Floats]:
        found = {key: model.mixing(x, active=ends, **options) for key, options in ESTIMATORS.items()}
        four = model.mixing(x, active=_DIRECTIONS)[:, [_DIRECTIONS.index(end) for end in ends]]
        return {**found, "components": baseline.mixing(x, ends, _WINDOW), "experts, all four": four}

    return _follow(turns, mixing)


def fit_vehicle_baselines(seed: int, data: Path) -> Figures:
    turns, (_, regimes, X) = _read(data)
    baselines = Baselines(X, regimes, 2, seed)
    return {"accuracy": baselines.nctrl.accuracy, **best_window(_follow(turns, baselines.mixing))}


def _read(data: Path) -> tuple[list[Floats], Iterator[tuple[Any, ...]]]:
    """The turns, and the other tracks' straight stretches as their tracks, directions and values."""
    tracks = {number: coarsen(track.values, _STEP) for number, track in read_uavdt(data / _FILE).items()}
    stretches = [(n, *part) for n, track in tracks.items() if n not in _TURNS for part in _straight(track)]
    return [tracks[number] for number in _TURNS], zip(*stretches, strict=True)


def _follow(
    turns: list[Floats], mixing: Callable[[Floats, list[str]], dict[Any, Floats]]
) -> dict[Any, float]:
    """Correlates the weight of the direction in which a vehicle leaves with its heading."""
    rows = []
    for x in turns:
        velocity = moving_average(x, _WINDOW)[0] @ [1, 1j]
        moving = np.abs(velocity) > _STANDING
        heading = np.unwrap(np.angle(velocity[moving]))
        found = mixing(x, [_DIRECTIONS[_quarter(angle)] for angle in heading[[0, -1]]])
        turned = heading[:, None] * np.sign(heading[-1] - heading[0])
        rows.append({key: correlation_matrix(turned, w[moving])[0, 1] for key, w in found.items()})
    return means(rows)


def _straight(track: Floats) -> Iterator[tuple[str, Floats]]:
    """Stretches of two seconds, both of whose halves run along one axis of the picture."""
    for start in range(0, len(track) - _STRETCH + 1, _STRETCH):
        stretch = track[start : start + _STRETCH]
        halves = coarsen(stretch, _STRETCH // 2) @ [1, 1j]
        quarter = _quarter(np.angle(halves.sum()))
        if np.abs(halves).min() > _LEAST_SPEED and np.abs(np.angle(halves / 1j**quarter)).max() < _MOST_ANGLE:
            yield _DIRECTIONS[quarter], stretch


def _quarter(angle: float) -> int:
    return round(angle / (np.pi / 2)) % 4


# The published figures are for one turn.
EXPERIMENTS = {
    "vehicles": Experiment(fit_vehicles, [{}], 5, _FILE, [({}, {"centroid": 0.96})]),
    "vehicle-baselines": Experiment(fit_vehicle_baselines, [{}], 1, _FILE, [({}, {"nctrl": 0.24})]),
}

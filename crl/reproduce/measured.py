"""Measured curves to test the rollout model on: real ones, and simulations like them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from crl.validation import Floats


class Curves(NamedTuple):
    X: list[Floats]  # [time, 1]
    times: list[Floats]
    n_params: int
    inputs: list[Floats] | None = None
    truth: Floats | None = None  # Of the constant that moves the curves most.


def _table(path: Path, subject: str, column: str) -> Curves:
    parts = [rows for _, rows in pd.read_csv(path).groupby(subject)]
    return Curves([p[[column]].to_numpy(float) for p in parts], [p["Time"].to_numpy(float) for p in parts], 3)


def ball_drops(data: Path) -> list[tuple[str, pd.DataFrame]]:
    with (data / "ball-drops" / "Ball_drops_data.xls").open("rb") as file:  # Despite its name, XLSX.
        sheets = pd.read_excel(file, sheet_name=None, engine="openpyxl")
    return [(ball, drop) for ball, sheet in sheets.items() for _, drop in sheet.groupby("Drop #")]


def _heights(data: Path) -> Curves:
    drops = [drop for _, drop in ball_drops(data)]
    times = [drop["Time (s)"].to_numpy(float) for drop in drops]
    return Curves([drop[["Height (m)"]].to_numpy(float) for drop in drops], [t - t[0] for t in times], 2)


REAL: dict[str, Callable[[Path], Curves]] = {
    "Theoph": lambda data: _table(data / "pharmacokinetics" / "Theoph.csv", "Subject", "conc"),
    "ChickWeight": lambda data: _table(data / "chick-weight" / "ChickWeight.csv", "Chick", "weight"),
    "ball drops": _heights,
}


def growth(rng: np.random.Generator, count: int, times: Callable[[], Floats]) -> Curves:
    """Logistic growth in wells that differ in their yield, rate and lag, read with 1.5% noise."""
    size, rate, lag = rng.uniform([0.4, 0.55, 2], [1.4, 1.3, 8], (count, 3)).T
    clocks = [times() for _ in range(count)]
    curves = [0.05 + size[n] / (1 + np.exp(2 - rate[n] * (t - lag[n]))) for n, t in enumerate(clocks)]
    X = [(x * rng.normal(1, 0.015, len(x)) + rng.normal(0, 0.005, len(x)))[:, None] for x in curves]
    return Curves(X, clocks, 3, truth=size)


def doses(rng: np.random.Generator, count: int) -> Curves:
    """A drug taken three times, in amounts and at times of each subject's own, and measured with 5% noise."""
    elimination, volume = rng.lognormal([-1.8, 0], [0.35, 0.3], (count, 2)).T
    curves = Curves([], [], 2, inputs := list[Floats](), elimination * volume)
    for k, v in zip(elimination, volume, strict=True):
        given, amounts = np.append(0, rng.uniform(6, 30, 2)), rng.choice([50.0, 100, 150], 3)
        sampled = rng.uniform(0.2, 40, 14)
        since, order = (sampled[:, None] - given).clip(0), np.argsort(np.append(given, sampled))
        level = (np.exp(-k * since) - np.exp(-1.2 * since)) @ amounts / v * rng.normal(1, 0.05, 14)
        curves.X.append(np.append([np.nan] * 3, level)[order, None])
        curves.times.append(np.append(given, sampled)[order])
        inputs.append(np.append(amounts, np.zeros(14))[order, None])
    return curves


def swings(rng: np.random.Generator, count: int, rates: tuple[float, float] = (1, 2)) -> Curves:
    """A damped oscillator's position, from random starts and at random times. Its speed is hidden."""
    rate, clocks = rng.uniform(*rates, count), [random_times(rng, 24, 7) for _ in range(count)]
    waves = [rng.normal(size=2) @ [np.cos(w * t), np.sin(w * t)] for w, t in zip(rate, clocks, strict=True)]
    X = [rng.normal(np.exp(-0.1 * t) * x, 0.05)[:, None] for t, x in zip(clocks, waves, strict=True)]
    return Curves(X, clocks, 1, truth=rate)


def random_times(rng: np.random.Generator, count: int, end: float) -> Floats:
    return np.append(0, np.sort(rng.uniform(0, end, count - 1)))

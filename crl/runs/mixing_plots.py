"""The pictures of a MechanismMoE's report."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from crl import plots
from crl.io import Dataset
from crl.mechanisms.estimator import MechanismMoE
from crl.runs.figures import Picture, new_figure, short, to_picture

_MOST_POINTS, _MOST_SIGNALS = 3000, 8
_MOST_LATENTS, _MOST_REGIMES, _MOST_CORNERS = 12, 16, 5  # Larger pictures cannot be read on a page.
_COLOURS = [colormaps["tab20"](n) for n in (*range(0, 20, 2), *range(1, 20, 2))]


def path(rows: pd.DataFrame, regimes: list[str], unit: str, data: Dataset, recording: str) -> Picture:
    """The weights, with the signals under them."""
    rows, labels = rows.iloc[:: 1 + len(rows) // _MOST_POINTS], list(map(short, regimes))
    corners = 2 < len(regimes) <= _MOST_CORNERS
    figure = new_figure(9, max(4.6, 2.2 + 0.22 * len(regimes)))
    mosaic: Any = [["weights"] * 2 + ["simplex"] * corners, ["signals"] * 2 + ["simplex"] * corners]
    axes = figure.subplot_mosaic(mosaic)
    weights, spreads = (rows[[regime + end for regime in regimes]].to_numpy() for end in ("", "_std"))
    axes["weights"].set_prop_cycle(color=_COLOURS)
    plots.plot_mixing(weights, spreads, labels, rows["outside"], axes["weights"], times=rows["time"])
    axes["weights"].set(xlabel="")
    _signals(axes["signals"], data, recording)
    axes["signals"].set(xlabel=f"time ({unit})", xlim=axes["weights"].get_xlim())
    if corners:
        plots.plot_simplex(weights, labels, axes["simplex"])
    return to_picture(figure)


def graphs(model: MechanismMoE) -> Picture | None:
    count, latents, sources = model.graphs().shape
    if latents > _MOST_LATENTS or count > _MOST_REGIMES:
        return None
    figure = new_figure(3.5 + 0.25 * sources, 1.2 + count * (0.5 + 0.22 * latents))
    plots.plot_regime_graphs(model, figure.subplots(count, sharex=True))
    return to_picture(figure)


def _signals(ax: Axes, data: Dataset, recording: str) -> None:
    """A lane for each column, or for an even choice of many. Each spans its lowest to its highest value."""
    pieces = [piece for piece in data._pieces if piece.recording == recording]
    shown = np.unique(np.linspace(0, len(data.columns) - 1, _MOST_SIGNALS).round().astype(int))
    table = pd.DataFrame(np.concatenate([piece.values[:, shown] for piece in pieces]))
    low, span = table.min().to_numpy(), (table.max() - table.min()).replace(0, 1).to_numpy()
    for piece in pieces:
        lanes = 0.9 * ((piece.values[:, shown] - low) / span - 0.5) - np.arange(len(shown))
        ax.plot(piece.times, lanes, color="0.25", linewidth=0.5)
    ax.set_yticks(-np.arange(len(shown)), [short(data.columns[n]).replace("$", r"\$") for n in shown])

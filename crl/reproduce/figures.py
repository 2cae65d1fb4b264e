"""The paper's figures 3, 5, 17 and 18, drawn from our results. Each dot in 3, 17 and 18 is one seed."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from crl.plots import plot_parameters
from crl.storage.atomic import replacing
from crl.systems import Simulation
from crl.validation import Floats

DECODERS = {"mlp": "MLP", "transformer": "Transformer", "vcd": "VCD", "spartan": "SPARTAN"}
SYSTEM_OF_MAPS = "dual_particle"
_POINTS_IN_MAP = 300
_MCC_RANGE = (0, 1.03)


def keep_map(folder: Path, decoder: str, test: Simulation, found: Floats) -> None:
    """Saves true parameters beside the found ones that match them, for figure 5."""
    names = [*test.parameter_names, *(f"found {name}" for name in test.parameter_names)]
    table = pd.DataFrame(np.c_[test.parameters, found][:_POINTS_IN_MAP], columns=names)
    with replacing(folder / f"map-{decoder}.csv") as draft:
        table.to_csv(draft, index=False, float_format="%.3g")


def comparison(results: pd.DataFrame, folder: Path) -> None:
    systems = results.groupby("system")
    figure = Figure((3.2 * len(systems), 4.6), layout="constrained")
    axes = figure.subplots(2, len(systems), sharex=True, sharey="row", height_ratios=[2, 1], squeeze=False)
    for (system, part), (top, bottom) in zip(systems, axes.T, strict=True):
        for ax, column in ((top, "mcc"), (bottom, "error")):
            _dots(ax, {label: part.loc[part["decoder"] == name, column] for name, label in DECODERS.items()})
        top.set(title=str(system).replace("_", " "), ylabel="MCC", ylim=_MCC_RANGE)
        bottom.set(ylabel="held-out error", yscale="log")
        top.label_outer(), bottom.label_outer()
    _save(figure, folder / "comparison.png")

    maps = {label: path for name, label in DECODERS.items() if (path := folder / f"map-{name}.csv").exists()}
    if maps:
        figure = Figure((3.4 * len(maps), 3.6), layout="constrained")
        panels = np.ravel(figure.subfigures(1, len(maps), squeeze=False))
        for panel, (label, path) in zip(panels, maps.items(), strict=True):
            _map(panel, label, pd.read_csv(path))
        _save(figure, folder / "maps.png")


def logit_ablation(results: pd.DataFrame, folder: Path) -> None:
    cases = results.groupby(["system", "decoder"])
    figure = Figure((3.2 * len(cases), 3), layout="constrained")
    for ax, (_, part) in zip(figure.subplots(1, len(cases), squeeze=False)[0], cases, strict=True):
        weighted, (system, decoder) = part["logit_weight"] > 0, part[["system", "decoder"]].iloc[0]
        _dots(ax, {"no logit loss": part.loc[~weighted, "mcc"], "logit loss": part.loc[weighted, "mcc"]})
        ax.set(title=f"{DECODERS[decoder]} on {system}", ylabel="MCC", ylim=_MCC_RANGE)
    _save(figure, folder / "logit-ablation.png")


def kl_ablation(results: pd.DataFrame, folder: Path) -> None:
    figure = Figure((4.5, 3), layout="constrained")
    ax = figure.subplots()
    ax.plot(results.groupby("kl_weight")["mcc"].mean())
    ax.scatter(results["kl_weight"], results["mcc"], s=16)
    ax.set(xscale="log", xlabel="weight of the KL divergence", ylabel="MCC", ylim=_MCC_RANGE)
    _save(figure, folder / "kl-ablation.png")


def _dots(ax: Axes, groups: dict[str, pd.Series]) -> None:
    """With a bar at each median."""
    for place, values in enumerate(groups.values()):
        if len(values):
            ax.scatter(
                place + 0.08 * (np.arange(len(values)) - (len(values) - 1) / 2), values, 16, f"C{place}"
            )
            ax.hlines(values.median(), place - 0.3, place + 0.3, f"C{place}")
    ax.set_xticks(range(len(groups)), list(groups), fontsize="small")
    ax.set_xlim(-0.5, len(groups) - 0.5)


def _map(panel: SubFigure, title: str, table: pd.DataFrame) -> None:
    true, found = np.split(table.to_numpy(), 2, axis=1)
    count = true.shape[1]
    for ax in plot_parameters(true, found, list(table.columns[:count]), panel.subplots(count, count)).flat:
        ax.set(xticks=[], yticks=[])
    panel.suptitle(title)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=90)

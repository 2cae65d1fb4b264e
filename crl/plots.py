"""Pictures of a fit. Each function draws into the given axes, or into a new figure, and returns them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from crl.trajectories import as_floats

if TYPE_CHECKING:
    from crl.parameters.estimator import ParameterVAE

__all__ = ["plot_graph", "plot_interventions", "plot_parameters", "plot_training"]

_Names = Sequence[str] | None
_PANELS = {"error": "held-out squared error", "paths": "paths in a step", "multiplier": "multiplier λ"}


def plot_parameters(true: ArrayLike, found: ArrayLike, names: _Names = None, axes: Any = None) -> np.ndarray:
    """Every true parameter (rows) against every found one (columns). Success is one clean curve a row."""
    true, found = as_floats(true, "true"), as_floats(found, "found")
    if true.ndim != 2 or found.ndim != 2 or len(true) != len(found):
        raise ValueError(
            f"true and found must be [trajectory, parameter], got {true.shape} and {found.shape}."
        )
    labels = _labels(names, true.shape[1], "true")
    axes = _grid(axes, true.shape[1], found.shape[1], (1.9, 1.9), sharex="col", sharey="row")
    for (row, column), ax in np.ndenumerate(axes):
        ax.scatter(found[:, column], true[:, row], s=max(3, 300 / len(true)), alpha=0.5, linewidths=0)
        ax.set(xlabel=f"parameter {column}", ylabel=labels[row])
        ax.label_outer()
    return axes


def plot_graph(
    graphs: ArrayLike, rows: _Names = None, columns: _Names = None, ax: Axes | None = None
) -> Axes:
    """The share of states that have each edge, from graphs ``[..., token, column]``."""
    graphs = np.asarray(graphs)
    if graphs.ndim < 2 or graphs.size == 0:
        raise ValueError(f"graphs must have shape [..., token, column], got {list(graphs.shape)}.")
    share = graphs.reshape(-1, *graphs.shape[-2:]).mean(0)
    n_rows, n_columns = share.shape
    ax = ax or _grid(None, 1, 1, (2.5 + 0.45 * n_columns, 1.8 + 0.45 * n_rows))[0, 0]
    image = ax.imshow(share, cmap="Blues", vmin=0, vmax=1)
    ax.set_yticks(range(n_rows), _labels(rows, n_rows, "token"))
    ax.set_xticks(
        range(n_columns),
        _labels(columns, n_columns, "column"),
        rotation=45,
        ha="right",
        rotation_mode="anchor",
    )
    ax.set(xlabel="depends on", ylabel="the next value of")
    if n_columns > n_rows:
        ax.axvline(n_rows - 0.5, color="black", linewidth=1)
    ax.figure.colorbar(image, ax=ax, label="share of states", shrink=0.8)
    return ax


def plot_interventions(
    model: "ParameterVAE",
    x0: ArrayLike,
    steps: int,
    inputs: ArrayLike | None = None,
    names: _Names = None,
    axes: Any = None,
) -> np.ndarray:
    """Rollouts from one start ``[lag, ...]``, with one parameter (column) varied and the rest at 0.

    Each token has a row. Of an object it shows the first feature.
    """
    values, n_params = np.linspace(-1.5, 1.5, 5), len(model.used_)
    params = (np.eye(n_params)[:, None] * values[:, None]).reshape(-1, n_params)
    frames = model.rollout(x0, params, steps, inputs)
    curves = frames.reshape(n_params, len(values), steps, frames.shape[2], -1)[..., 0]
    labels = _labels(names, curves.shape[3], "token")
    axes = _grid(axes, len(labels), n_params, (2.8, 1.4), sharex=True, sharey="row")
    for (token, parameter), ax in np.ndenumerate(axes):
        for value, curve in zip(values, curves[parameter, :, :, token], strict=True):
            color = colormaps["viridis"](0.45 + 0.3 * value)
            ax.plot(range(1, steps + 1), curve, color=color, label=f"{value:+.2f}")
        ax.set(xlabel="step", ylabel=labels[token], title="" if token else f"varying parameter {parameter}")
        ax.label_outer()
    axes[0, -1].legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes


def plot_training(model: "ParameterVAE", axes: Any = None) -> np.ndarray:
    """The held-out error, the path count and the multiplier, through the phases of training."""
    history = model.history_.reindex(columns=["phase", "step", *_PANELS])
    axes = _grid(axes, len(_PANELS), 1, (7, 2), sharex=True)[:, 0]
    for ax, (column, label) in zip(axes, _PANELS.items(), strict=True):
        for phase, part in history.groupby("phase", sort=False):
            ax.plot(part["step"], part[column], label=phase)
        logarithmic = column != "paths" and (history[column] > 0).any()
        ax.set(ylabel=label, yscale="log" if logarithmic else "linear")
    axes[0].legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    axes[-1].set_xlabel("step")
    return axes


def _grid(axes: Any, rows: int, columns: int, cell: tuple[float, float], **sharing: Any) -> np.ndarray:
    if axes is None:
        from matplotlib import pyplot  # Only a caller without axes needs a window system.

        size = (cell[0] * columns + 0.6, cell[1] * rows + 0.5)
        axes = pyplot.subplots(rows, columns, figsize=size, layout="constrained", **sharing)[1]
    if np.size(axes) != rows * columns:
        raise ValueError(f"This plot needs {rows} × {columns} axes, got {np.size(axes)}.")
    return np.reshape(axes, (rows, columns))


def _labels(names: _Names, count: int, stem: str) -> list[str]:
    if names is None:
        return [f"{stem} {n}" for n in range(count)]
    if len(names) != count:
        raise ValueError(f"Got {len(names)} names, where {count} are needed.")
    return [str(name).replace("$", r"\$") for name in names]  # Matplotlib reads $...$ as a formula.

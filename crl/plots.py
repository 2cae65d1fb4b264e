"""Pictures of a fit. Each function draws into the given axes, or into a new figure, and returns them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from crl.validation import as_floats

if TYPE_CHECKING:
    from crl.mechanisms.estimator import MechanismMoE
    from crl.parameters.estimator import ParameterVAE

__all__ = [
    "plot_graph",
    "plot_interventions",
    "plot_mixing",
    "plot_parameters",
    "plot_regime_graphs",
    "plot_simplex",
    "plot_training",
]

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
    *,
    times: ArrayLike | None = None,
) -> np.ndarray:
    """Rollouts from one start ``[lag, ...]``, with one parameter (column) varied and the rest at 0.

    Each token has a row. Of an object it shows the first feature. `times` are as in `rollout`.
    """
    values, n_params = np.linspace(-1.5, 1.5, 5), len(model.used_)
    params = (np.eye(n_params)[:, None] * values[:, None]).reshape(-1, n_params)
    frames = model.rollout(x0, params, steps, inputs, times=times)
    across = np.arange(1, steps + 1) if times is None else np.asarray(times)[-steps:]
    curves = frames.reshape(n_params, len(values), steps, frames.shape[2], -1)[..., 0]
    labels = _labels(names, curves.shape[3], "token")
    axes = _grid(axes, len(labels), n_params, (2.8, 1.4), sharex=True, sharey="row")
    for (token, parameter), ax in np.ndenumerate(axes):
        for value, curve in zip(values, curves[parameter, :, :, token], strict=True):
            color = colormaps["viridis"](0.45 + 0.3 * value)
            ax.plot(across, curve, color=color, label=f"{value:+.2f}")
        ax.set(xlabel="step" if times is None else "time", ylabel=labels[token])
        ax.set_title("" if token else f"varying parameter {parameter}")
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


def plot_mixing(
    weights: ArrayLike,
    std: ArrayLike | None = None,
    names: _Names = None,
    outside: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    times: ArrayLike | None = None,
) -> Axes:
    """Each regime's weight over time, with its 95% band. The frames that are `outside` are grey."""
    weights = _check_weights(weights)
    steps, labels = np.arange(len(weights), dtype=np.float64), _labels(names, weights.shape[1], "regime")
    for name, values in (("std", std), ("outside", outside), ("times", times)):
        shape = weights.shape if name == "std" else steps.shape
        if values is not None and np.shape(values) != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(np.shape(values))}.")
    ax = ax or _grid(None, 1, 1, (7, 2.8))[0, 0]
    steps = steps if times is None else as_floats(times, "times")
    handles: list[Artist] = [*ax.plot(steps, weights)]
    if std is not None:
        low, high = (np.clip(weights + sign * 1.96 * as_floats(std, "std"), 0, 1) for sign in (-1, 1))
        for n, line in enumerate(ax.lines[-len(labels) :]):
            ax.fill_between(steps, low[:, n], high[:, n], color=line.get_color(), alpha=0.2, linewidth=0)
    if outside is not None and np.any(outside):
        half = np.median(np.diff(steps)) / 2 if len(steps) > 1 else 0.5
        edges, marked = np.add.outer(steps, [-half, half]).ravel(), np.repeat(outside, 2).tolist()
        handles.append(ax.fill_between(edges, -0.03, 1.03, marked, color="0.88", linewidth=0, zorder=0))
        labels.append("outside")
    ax.set(xlabel="frame" if times is None else "time", ylabel="weight", ylim=(-0.03, 1.03), xmargin=0)
    ax.legend(handles, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def plot_simplex(weights: ArrayLike, names: _Names = None, ax: Axes | None = None) -> Axes:
    """The path between corners that stand for the regimes. With more than three, it is a projection."""
    weights = _check_weights(weights)
    count = weights.shape[1]
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    corners = -np.column_stack([np.sin(angles), np.cos(angles)])
    ax = ax or _grid(None, 1, 1, (4.2, 3.4))[0, 0]
    ax.fill(*corners.T, facecolor="none", edgecolor="0.6")
    across, up = (weights @ corners).T
    ax.plot(across, up, color="0.6", linewidth=0.8)
    points = ax.scatter(across, up, c=np.arange(len(weights)), s=14, zorder=3)
    for (x, y), label in zip(1.18 * corners, _labels(names, count, "regime"), strict=True):
        ax.text(x, y, label, ha="center", va="center")
    ax.set(aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.3, 1.3))
    ax.set_axis_off()
    ax.figure.colorbar(points, ax=ax, label="frame", shrink=0.6)
    return ax


def plot_regime_graphs(model: "MechanismMoE", axes: Any = None) -> np.ndarray:
    """Each regime's edge probabilities. An edge that not all regimes have is ringed."""
    graphs = model.graphs()
    count, latents, sources = graphs.shape
    axes = _grid(axes, count, 1, (2 + 0.25 * sources, 0.4 + 0.22 * latents), sharex=True)[:, 0]
    named = model.latent_names_
    names = _labels(named or list(map(str, range(latents))), latents, "")
    own = (graphs > 0.5) & ~(graphs > 0.5).all(0)
    for ax, graph, ringed, label in zip(
        axes, graphs, own, _labels(list(model.regimes_), count, ""), strict=True
    ):
        image = ax.imshow(graph, cmap="Blues", vmin=0, vmax=1)
        ax.scatter(*np.nonzero(ringed.T), s=50, facecolors="none", edgecolors="tab:orange", linewidths=1.5)
        for border in range(latents, sources, latents):
            ax.axvline(border - 0.5, color="black", linewidth=1)
        ax.set(title=label, ylabel="" if named else "latent", yticks=range(latents), yticklabels=names)
    axes[-1].set_xticks(range(sources), names * (sources // latents), rotation=90 if named else 0)
    axes[-1].set_xlabel(f"depends on{'' if named else ' latent'}, by delay 1 to {sources // latents}")
    axes[0].figure.colorbar(image, ax=axes, label="edge probability", shrink=0.5)
    return axes


def _check_weights(weights: ArrayLike) -> np.ndarray:
    array = as_floats(weights, "weights")
    if array.ndim != 2 or len(array) == 0 or array.shape[1] < 2:
        raise ValueError(f"weights must have shape [time, regime], got {list(array.shape)}.")
    return array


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

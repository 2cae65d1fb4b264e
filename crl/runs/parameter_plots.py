"""The pictures in a ParameterVAE's report. Each comes with its caption, or is None with the reason."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from crl import plots
from crl.io import Dataset
from crl.io.plan import Role
from crl.io.vocabulary import seconds_in
from crl.parameters.curves.model import CurveModel
from crl.parameters.estimator import ParameterVAE
from crl.parameters.fitted import Fitted
from crl.parameters.measurements import Measurements
from crl.runs.figures import Picture, new_figure, short, to_picture
from crl.validation import Floats

Shown = tuple[Picture | None, str]

_MOST_PANELS, _PANELS_ACROSS, _MOST_VARIABLES, _MOST_ROWS_DRAWN = 12, 4, 3, 300
_MOST_TOKENS_DRAWN, _MOST_COVARIATES, _MOST_LEVELS = 30, 6, 12
_MOST_TOKENS_VARIED, _MOST_PARAMETERS_VARIED = 8, 6  # A larger grid of interventions cannot be read.
_SMOOTH_POINTS, _STEPS_VARIED = 120, 40


class Panel(NamedTuple):
    title: str
    model: Fitted
    data: Measurements  # One trajectory.
    first_time: float  # The recording's times are this, plus `pace` times those of `data`.
    pace: float

    def clock(self, times: Floats, axis: "Axis") -> Floats:
        return (self.first_time + self.pace * times) / axis.seconds


class Axis(NamedTuple):
    """The names of a dataset's columns, with their units."""

    time: str
    seconds: float  # In the unit of the time column.
    columns: list[str]

    @classmethod
    def of(cls, data: Dataset) -> "Axis":
        def label(name: str) -> str:
            unit = data.plan.units.get(name, "")
            return _plain(name if unit in name else f"{name} [{unit}]")

        clocks, columns = data.plan.names(Role.TIME), list(map(label, data.columns))
        if not clocks:
            return cls("time [s]" if data.plan.layout.timed else "row", 1.0, columns)
        unit = seconds_in(data.plan.units.get(clocks[0], "")) or seconds_in(clocks[0])
        return cls(label(clocks[0]), unit or 1.0, columns)


def fits(panels: Sequence[Panel], axis: Axis, smooth: bool, held_out: bool) -> Shown:
    """`smooth` is for the rollout model, which has a curve between the measurements."""
    count = min(_MOST_VARIABLES, len(axis.columns))
    panels = panels[: _MOST_PANELS if count == 1 else _PANELS_ACROSS]
    across = min(_PANELS_ACROSS, len(panels))
    down = -(-len(panels) // across) * count
    figure = new_figure(0.5 + 2.2 * across, 0.4 + 1.7 * down)
    axes = figure.subplots(down, across, squeeze=False, sharey="row" if count > 1 else True)
    for n, panel in enumerate(panels):
        data = panel.data.until([_MOST_ROWS_DRAWN * (10 if smooth else 1)])
        t, x, hidden = data.times[0], data.values[0], data.every(3, 0)
        shown = data.hide(hidden)
        if smooth:
            shown = shown.with_rows([np.linspace(t[0], t[-1], _SMOOTH_POINTS)])[0]
        (mean,), (lower,), (upper,) = panel.model.fill(shown, 1.96)
        at, dense = panel.clock(t, axis), panel.clock(shown.times[0], axis)
        for column in range(count):
            ax = axes[n // across * count + column, n % across]
            ax.fill_between(dense, lower[:, column], upper[:, column], color="C0", alpha=0.2, linewidth=0)
            ax.plot(dense, mean[:, column], color="C0", linewidth=1.2)
            size = 16 if len(t) < 40 else 6
            ax.scatter(at[~hidden[0]], x[~hidden[0], column], size, "0.2", linewidths=0, zorder=3)
            ax.scatter(at[hidden[0]], x[hidden[0], column], size, "white", edgecolors="C3", zorder=3)
            ax.set_title("" if column else _plain(panel.title), fontsize="small")
            ax.set(ylabel="" if n % across else axis.columns[column])
    for ax in axes.ravel()[len(panels) * count :]:
        ax.remove()
    figure.supxlabel(axis.time, fontsize="medium")
    whose = "Recordings that were held out of the fit" if held_out else "The recordings, and the fit"
    band = ", and the band should hold 95% of them" if smooth else ""
    more = f" These are the first {count} of the columns." * (len(axis.columns) > count)
    return to_picture(
        figure
    ), f"{whose}. The model saw the filled dots. The open ones were hidden{band}.{more}"


def effects(model: ParameterVAE, panel: Panel, axis: Axis, tokens: Sequence[str]) -> Shown:
    """From the start of one trajectory, with its inputs."""
    if (
        len(tokens) > _MOST_TOKENS_VARIED
        or model.n_params_ > _MOST_PARAMETERS_VARIED
        or not model.used_.any()
    ):
        return (
            None,
            "What each parameter does is not drawn, since there are no parameters or too many panels.",
        )
    data, times = panel.data, panel.data.times[0]
    x0 = model._model.fill(data, 0).mean[0][: model.lag_].reshape(-1, *model._schema.frame)
    if smooth := isinstance(model._model, CurveModel):
        data, added = data.with_rows([model._model.times_to_draw(times)])
        data = data if model._model.sizes.inputs else data.keep(added)
    steps = len(data.times[0]) - model.lag_
    steps = steps if smooth else min(_STEPS_VARIED, steps)
    inputs = data.inputs[0] if data.inputs[0].size else None
    figure = new_figure(
        min(9.5, 1.5 + 2.7 * model.n_params_), 0.8 + (2 if len(tokens) == 1 else 1.3) * len(tokens)
    )
    axes = figure.subplots(len(tokens), model.n_params_, sharex=True, sharey="row", squeeze=False)
    try:
        plots.plot_interventions(
            model, x0, steps, inputs, None, axes, times=data.times[0][: model.lag_ + steps]
        )
    except ValueError:
        return None, "The model's own predictions blow up over many steps, so none is drawn."
    at = panel.clock(data.times[0][model.lag_ :][:steps], axis)
    for (row, column), ax in np.ndenumerate(axes):
        for line in ax.lines:
            line.set_xdata(at)
        ax.relim()
        ax.autoscale_view()
        ax.set(xlabel=axis.time, ylabel=axis.columns[row * len(axis.columns) // len(tokens)])
        ax.set_title(ax.get_title() + " (unused)" * (not row and not model.used_[column]))
        ax.label_outer()
    return to_picture(figure), "What raising each parameter does, from dark to light, with the others at 0."


def covariates(table: pd.DataFrame, parameters: list[str], names: list[str]) -> Iterator[Shown]:
    names = [name for name in names if table[name].nunique() > 1]
    names = [
        n for n in names if table[n].nunique() <= _MOST_LEVELS or pd.api.types.is_numeric_dtype(table[n])
    ]
    names, parameters = names[:_MOST_COVARIATES], parameters[:_MOST_PARAMETERS_VARIED]
    if not names or not parameters:
        return
    figure = new_figure(min(9.5, 0.8 + 2.6 * len(names)), 0.6 + 1.8 * len(parameters))
    axes = figure.subplots(len(parameters), len(names), sharex="col", sharey="row", squeeze=False)
    for (row, column), ax in np.ndenumerate(axes):
        _against(ax, table[names[column]], table[parameters[row]])
        ax.set(xlabel=_plain(names[column]), ylabel=parameters[row].replace("_", " "))
        ax.label_outer()
    yield (
        to_picture(figure),
        "The parameters against what else is known of each recording. The fit did not use that.",
    )


def details(model: ParameterVAE, data: Dataset, values: Floats, graphs: np.ndarray) -> Iterator[Shown]:
    names, tokens = [f"parameter {n}" for n in range(values.shape[1])], data.token_names
    figure = new_figure(min(9, 3 * len(names)), 2.2)
    for ax, column, name in zip(np.ravel(figure.subplots(1, len(names))), values.T, names, strict=True):
        ax.hist(column, min(30, 5 + len(column) // 5))
        ax.set(xlabel=name)
    figure.axes[0].set(ylabel="recordings")
    yield to_picture(figure), "How the recordings spread over each parameter."

    acted_on = graphs[:, :, len(tokens) : len(tokens) + len(names)].mean((0, 2))
    shown = np.sort(np.argsort(-acted_on, kind="stable")[:_MOST_TOKENS_DRAWN])
    rows, others = [short(tokens[n]) for n in shown], np.arange(len(tokens), graphs.shape[2])
    columns = [*rows, *names, *map(short, data.input_names)]
    if len(tokens) > 1 or data.input_names:
        figure = new_figure(min(9.5, 3.5 + 0.45 * len(columns)), min(9, 2 + 0.45 * len(rows)))
        plots.plot_graph(graphs[:, shown][..., [*shown, *others]], rows, columns, figure.subplots())
        part = f" These are the {len(shown)} on which the parameters act most." * (len(shown) < len(tokens))
        yield to_picture(figure), f"What each variable's next value depends on.{part}"
    if len(model.history_) and model.kind_ == "one_step":
        figure = new_figure(7.5, 5.5)
        plots.plot_training(model, figure.subplots(3, sharex=True))
        yield (
            to_picture(figure),
            "The training. An error of 1 is that of a linear extrapolation of each variable.",
        )


def _against(ax: Axes, known: pd.Series, values: pd.Series) -> None:
    known, values = known[known.notna()], values[known.notna()]
    if pd.api.types.is_numeric_dtype(known):
        ax.scatter(known, values, 14, alpha=0.7, linewidths=0)
        return
    codes, levels = pd.factorize(known.astype(str), sort=True)
    ax.scatter(
        codes + np.random.default_rng(0).uniform(-0.15, 0.15, len(codes)), values, 14, alpha=0.7, linewidths=0
    )
    ax.set_xticks(range(len(levels)), list(map(_plain, levels)), rotation=30, ha="right")


def _plain(name: str) -> str:
    return short(name).replace("$", r"\$")  # Matplotlib reads $...$ as a formula.

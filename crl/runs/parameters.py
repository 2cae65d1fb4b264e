"""A fitted ParameterVAE's table and report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from crl import plots
from crl.io import Dataset
from crl.io.names import listed
from crl.parameters.diagnosis import (
    LEAST_HALF_AGREEMENT,
    LEAST_RESTART_AGREEMENT,
    MOST_START_DEPENDENCE,
    Diagnosis,
)
from crl.parameters.estimator import ParameterVAE
from crl.runs.answer import Answer
from crl.runs.figures import Picture, new_figure, short, to_picture
from crl.runs.folder import PARAMETERS
from crl.runs.page import Page

_ROWS_SHOWN, _MOST_TOKENS_DRAWN, _STEPS_SURVEYED = 12, 30, 20_000
_MOST_TOKENS_VARIED, _MOST_PARAMETERS_VARIED = 8, 6  # A larger grid of interventions cannot be read.
_OFTEN = 0.02  # The share of steps from which an edge is named.


def answer(model: ParameterVAE, data: Dataset) -> Answer:
    X, inputs, groups = data.X, data.inputs, data.groups
    values, spreads = model.transform(X, inputs, return_std=True, groups=groups)
    names = [f"parameter_{n}" for n in range(values.shape[1])]
    table = pd.DataFrame(
        np.hstack([values, spreads]).round(6), columns=[*names, *(f"{n}_std" for n in names)]
    )
    table.insert(0, "recording", groups)
    table = table.drop_duplicates("recording")

    count = 1 + int(np.sum(np.cumsum([len(x) for x in X]) < _STEPS_SURVEYED))
    graphs = np.concatenate(list(model.local_graphs(X[:count], inputs and inputs[:count])))
    tokens = list(data.token_names)
    diagnosis = model.diagnose()
    headline, findings = _headline(diagnosis), _findings(diagnosis, graphs.mean(0), tokens)

    page = Page(
        "parameters.html",
        headline=headline,
        trusted=bool(diagnosis.trusted[model.used_].all() and model.used_.any()),
        findings=findings,
        table_file=PARAMETERS,
        names=[name.replace("_", " ") for name in names],
        n_rows=len(table),
        rows=[
            (recording, np.reshape(numbers, (2, -1)).T)
            for recording, *numbers in table.head(_ROWS_SHOWN).itertuples(index=False)
        ],
        diagnosis=diagnosis,
        least_restart_agreement=LEAST_RESTART_AGREEMENT,
        least_half_agreement=LEAST_HALF_AGREEMENT,
        most_start_dependence=MOST_START_DEPENDENCE,
        plots=list(_draw(model, data, table[names].to_numpy(), graphs, tokens)),
    )
    return Answer(PARAMETERS, table, page, [headline, *findings])


def _headline(diagnosis: Diagnosis) -> str:
    used, trusted = int((~diagnosis.identifiability.unused).sum()), int(diagnosis.trusted.sum())
    if not used:
        return "The fit found no constant that differs between these recordings and helps to predict them."
    found = f"The fit found {used} hidden constant{'s' * (used > 1)} that var{'y' if used > 1 else 'ies'}"
    checks = {
        used: "Each passes" if used > 1 else "It passes",
        0: "None passes" if used > 1 else "It does not pass",
    }
    return f"{found} between the recordings. {checks.get(trusted, f'{trusted} of them passed')} every check."


def _findings(diagnosis: Diagnosis, shares: np.ndarray, tokens: list[str]) -> list[str]:
    lines = []
    for n, unused in enumerate(diagnosis.identifiability.unused):
        own = shares[:, len(tokens) + n]
        places = [
            tokens[t] + ("" if own[t] > 0.95 else f" (in {own[t]:.0%} of the steps)")
            for t in np.argsort(-own, kind="stable")
            if own[t] >= _OFTEN
        ]
        where = f"acts on {listed(places, 6)}" if places else "acts only in rare steps"
        doubts = diagnosis.describe_doubts(n)
        text = "was not needed" if unused else f"{where}. Take care: {doubts}" if doubts else where
        lines.append(f"Parameter {n} {text}.")
    return lines


def _draw(
    model: ParameterVAE, data: Dataset, values: np.ndarray, graphs: np.ndarray, tokens: list[str]
) -> Iterator[tuple[Picture | None, str]]:
    """Each picture with its caption, or None with the reason."""
    names = [f"parameter {n}" for n in range(values.shape[1])]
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
    figure = new_figure(min(9.5, 3.5 + 0.45 * len(columns)), min(9, 2 + 0.45 * len(rows)))
    plots.plot_graph(graphs[:, shown][..., [*shown, *others]], rows, columns, figure.subplots())
    part = (
        "" if len(shown) == len(tokens) else f" These are the {len(shown)} on which the parameters act most."
    )
    yield to_picture(figure), f"What each variable's next value depends on.{part}"

    if len(tokens) <= _MOST_TOKENS_VARIED and len(names) <= _MOST_PARAMETERS_VARIED:
        x, inputs = data.X[0], data.inputs
        figure = new_figure(min(9.5, 1 + 2.8 * len(names)), 0.6 + 1.3 * len(tokens))
        axes = figure.subplots(len(tokens), len(names), sharex=True, sharey="row")
        try:
            steps = min(40, len(x) - model.lag_)
            plots.plot_interventions(model, x[: model.lag_], steps, inputs[0] if inputs else None, rows, axes)
            yield (
                to_picture(figure),
                "What the model expects from the first recording's start, as one parameter varies.",
            )
        except ValueError:
            yield None, "The model's own predictions blow up over many steps, so none is drawn."
    if len(model.history_):
        figure = new_figure(7.5, 5.5)
        plots.plot_training(model, figure.subplots(3, sharex=True))
        yield (
            to_picture(figure),
            "The training. An error of 1 is that of a linear extrapolation of each variable.",
        )

"""A fitted ParameterVAE's table and report."""

import numpy as np
import pandas as pd

from crl import plots
from crl.io import Dataset
from crl.io.names import listed
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.estimator import ParameterVAE
from crl.runs.answer import Answer
from crl.runs.folder import PARAMETERS
from crl.runs.page import Page, new_figure, short

_ROWS_SHOWN, _MOST_TOKENS_DRAWN, _STEPS_SURVEYED = 12, 30, 20_000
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
    tokens = [name for name, _ in data._layout.objects] or list(data.columns)
    diagnosis = model.diagnose()
    headline, findings = _headline(diagnosis), _findings(diagnosis, graphs.mean(0), tokens)

    page = Page("What differs between the recordings")
    page.heading("The answer")
    page.verdict(headline, bool(diagnosis.trusted[model.used_].all() and model.used_.any()))
    page.items(findings)
    page.paragraph(
        "The values rank the recordings, and have no units: each is a rising or falling function of the "
        "constant behind it. To name one, plot it against what you know of each recording. A spread near 1 "
        f"means that a recording does not show it. All {len(table):,} rows are in {PARAMETERS}."
    )
    page.table(
        ["recording", *(name.replace("_", " ") for name in names)],
        (
            [row[0], *(f"{v:+.2f} ± {s:.2f}" for v, s in zip(*np.split(np.array(row[1:]), 2), strict=True))]
            for row in table.head(_ROWS_SHOWN).itertuples(index=False)
        ),
    )
    _explain_trust(page, diagnosis)
    page.heading("Plots")
    _draw(page, model, data, table[names].to_numpy(), graphs, tokens)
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
        doubts = "; ".join(diagnosis._doubts(n))
        text = "was not needed" if unused else f"{where}. Take care: {doubts}" if doubts else where
        lines.append(f"Parameter {n} {text}.")
    return lines


def _explain_trust(page: Page, diagnosis: Diagnosis) -> None:
    page.heading("How far to trust it")
    page.paragraph(" ".join(diagnosis.verdict.splitlines()[: 1 + bool(diagnosis.stop_reason)]))
    verdicts = [line.partition(": ")[2] for line in diagnosis.identifiability.describe().splitlines()]
    restarts = diagnosis.restart_agreement
    page.table(
        ["parameter", "from the graph", "restarts agree", "halves agree", "explained by the start"],
        (
            [
                str(n),
                verdict,
                "one restart" if restarts is None else f"{restarts[n]:.2f}",
                f"{diagnosis.half_agreement[n]:.2f}",
                f"{diagnosis.start_dependence[n]:.0%}",
            ]
            for n, verdict in enumerate(verdicts)
        ),
    )
    page.items(
        [
            "From the graph: a parameter is identifiable if no other acts everywhere that it does.",
            "Restarts agree: its rank correlation between independent fits. It should be above 0.9.",
            "Halves agree: that between the two halves of each recording. It should be above 0.6.",
            "Explained by the start: above 50%, it may only describe how a recording began.",
            f"The last three rest on {diagnosis.n_recordings:,} of the recordings that the fit was given.",
        ]
    )


def _draw(
    page: Page, model: ParameterVAE, data: Dataset, values: np.ndarray, graphs: np.ndarray, tokens: list[str]
) -> None:
    names = [f"parameter {n}" for n in range(values.shape[1])]
    figure = new_figure(min(9, 3 * len(names)), 2.2)
    for ax, column, name in zip(np.ravel(figure.subplots(1, len(names))), values.T, names, strict=True):
        ax.hist(column, min(30, 5 + len(column) // 5))
        ax.set(xlabel=name)
    figure.axes[0].set(ylabel="recordings")
    page.figure(figure, "How the recordings spread over each parameter.")

    acted_on = graphs[:, :, len(tokens) : len(tokens) + len(names)].mean((0, 2))
    shown = np.sort(np.argsort(-acted_on, kind="stable")[:_MOST_TOKENS_DRAWN])
    rows, others = [short(tokens[n]) for n in shown], np.arange(len(tokens), graphs.shape[2])
    columns = [*rows, *names, *map(short, data._layout.inputs)]
    figure = new_figure(min(9.5, 3.5 + 0.45 * len(columns)), min(9, 2 + 0.45 * len(rows)))
    plots.plot_graph(graphs[:, shown][..., [*shown, *others]], rows, columns, figure.subplots())
    part = (
        "" if len(shown) == len(tokens) else f" These are the {len(shown)} on which the parameters act most."
    )
    page.figure(figure, f"What each variable's next value depends on.{part}")

    if len(tokens) <= 8 and len(names) <= 6:
        x, inputs = data.X[0], data.inputs
        figure = new_figure(min(9.5, 1 + 2.8 * len(names)), 0.6 + 1.3 * len(tokens))
        axes = figure.subplots(len(tokens), len(names), sharex=True, sharey="row")
        try:
            steps = min(40, len(x) - model.lag_)
            plots.plot_interventions(model, x[: model.lag_], steps, inputs[0] if inputs else None, rows, axes)
            page.figure(
                figure, "What the model expects from the first recording's start, as one parameter varies."
            )
        except ValueError:
            page.paragraph("The model's own predictions blow up over many steps, so none is drawn.")
    if len(model.history_):
        figure = new_figure(7.5, 5.5)
        plots.plot_training(model, figure.subplots(3, sharex=True))
        page.figure(figure, "The training. An error of 1 is that of a linear extrapolation of each variable.")

"""A fitted ParameterVAE's table and report."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch.distributed as dist

from crl.io import Dataset
from crl.io.names import listed
from crl.parameters.arguments import Schema, read_first
from crl.parameters.diagnosis import (
    LEAST_HALF_AGREEMENT,
    LEAST_RESTART_AGREEMENT,
    MOST_START_DEPENDENCE,
    Diagnosis,
)
from crl.parameters.equations import find_equations
from crl.parameters.estimator import ParameterVAE
from crl.parameters.measurements import Measurements
from crl.parameters.trust import Fold
from crl.runs import parameter_plots as draw
from crl.runs.answer import Answer
from crl.runs.folder import PARAMETERS
from crl.runs.page import Page

_ROWS_SHOWN, _STEPS_SURVEYED, _MOST_EQUATIONS, _TERMS = 12, 20_000, 16, 5
_OFTEN = 0.02  # The share of steps from which an edge is named.
_USUALLY_OUTSIDE = 0.05  # The share of the fitted recordings that may be outside in a good fit.


def fit(
    model: ParameterVAE, even: Dataset | None, recorded: Dataset | None, obstacle: str, checkpoint: Path
) -> tuple[Dataset, list[Fold]]:
    """Also returns the view of the data that the fit took."""

    def read(data: Dataset | None, as_recorded: bool) -> Measurements | None:
        if data is None:
            return None
        times = data.times if as_recorded else _even_times(data, 1 / (data.plan.layout.rate or 1))
        measurements, schema = read_first(
            data.X, data.inputs, times, data.groups, data.token_names, data.input_names
        )
        schemas.append(schema)
        return measurements

    if even and recorded and even.plan.layout.modelled != recorded.plan.layout.modelled:
        recorded, obstacle = None, "resampling leaves out a column"
    schemas: list[Schema] = []
    views = read(recorded, True), read(even, False)
    folds = model._fit(*views, obstacle, schemas[0], checkpoint, dist.is_initialized())
    taken = recorded if model.kind_ == "rollout" else even
    assert taken is not None
    return taken, folds


def answer(model: ParameterVAE, data: Dataset, folds: Sequence[Fold] = ()) -> Answer:
    """Without `folds`, the recordings are new to the model."""
    with model._predicting():
        return _answer(model, data, folds)


def _answer(model: ParameterVAE, data: Dataset, folds: Sequence[Fold]) -> Answer:
    smooth, fitted, diagnosis = model.kind_ == "rollout", model._model, model.diagnose()
    times = data.times if smooth else _even_times(data, fitted.step)
    X = [x.reshape(len(x), *model._schema.frame) for x in data.X]
    read = model._read(X, data.inputs, times, data.groups)
    table, names, described = _table(model, data, read)

    count = 1 + int(np.sum(np.cumsum([len(x) for x in X]) < _STEPS_SURVEYED))
    graphs = np.concatenate(fitted.graphs(read.select(range(min(count, len(read))))))
    axis, tokens, outside = draw.Axis.of(data), list(data.token_names), table["recording"][table["outside"]]
    pace = 1.0 if smooth else 1 / (data.plan.layout.rate or 1) / fitted.step
    groups, starts = data.groups, [0.0 if smooth else t[0] for t in data.times]

    def panel(n: int, by: Fold | None = None) -> draw.Panel:
        title = groups[n] + " (outside)" * (groups[n] in set(outside))
        return draw.Panel(title, by.model if by else fitted, read.select([n]), starts[n], pace)

    held_out = sorted((n, place) for place, fold in enumerate(folds) for n in fold.places)[:_ROWS_SHOWN]
    # Of new recordings, those that fit worst come first.
    worst = [groups.index(name) for name in table.nlargest(_ROWS_SHOWN, "misfit")["recording"]]
    panels = [panel(n, folds[place]) for n, place in held_out] or list(map(panel, worst))
    longest = max(range(min(count, len(read))), key=lambda n: times[n][-1] - times[n][0])
    used = [name for name, use in zip(names, model.used_, strict=True) if use]
    schema = Schema((len(data.columns),), len(data.input_names), list(data.columns), list(data.input_names))
    equations = (
        find_equations(fitted, read, schema, _TERMS, axis.seconds / pace)
        if len(data.columns) <= _MOST_EQUATIONS
        else []
    )

    trusted = diagnosis.good_fit and bool(diagnosis.trusted[model.used_].all())
    trusted &= len(outside) <= (_USUALLY_OUTSIDE * len(table) if folds else 0)
    headline = " ".join(filter(None, [_outside(outside, len(table)), _headline(diagnosis)]))
    findings = [
        *filter(None, [diagnosis.describe_errors(data.columns)]),
        *_findings(diagnosis, graphs.mean(0), tokens),
    ]
    shown = table.head(_ROWS_SHOWN)
    page = Page(
        "parameters.html",
        headline=headline,
        trusted=trusted,
        findings=findings,
        fits=draw.fits(panels, axis, smooth, bool(folds)),
        effects=[draw.effects(model, panel(longest), axis, tokens), *draw.covariates(table, used, described)],
        equations=equations,
        time_name=axis.time,
        smooth=smooth,
        table_file=PARAMETERS,
        names=[name.replace("_", " ") for name in names],
        n_rows=len(table),
        rows=[
            (
                row["recording"],
                [(row[name], row[f"{name}_std"]) for name in names],
                row["misfit"],
                row["outside"],
            )
            for _, row in shown.iterrows()
        ],
        diagnosis=diagnosis,
        least_restart_agreement=LEAST_RESTART_AGREEMENT,
        least_half_agreement=LEAST_HALF_AGREEMENT,
        most_start_dependence=MOST_START_DEPENDENCE[model.kind_],
        plots=list(draw.details(model, data, table[names].to_numpy(), graphs)),
    )
    return Answer(PARAMETERS, table, page, [headline, *diagnosis.describe_choice(), *findings])


def _even_times(data: Dataset, step: float) -> list[np.ndarray]:
    return [step * np.arange(len(t)) for t in data.times]


def _table(
    model: ParameterVAE, data: Dataset, read: Measurements
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Also returns the columns of the parameters, and those of the labels and covariates."""
    (values, spreads, misfit), outside = model._norms.judge(model._model.read(read), read)
    names = model.get_feature_names_out().tolist()
    table = pd.DataFrame(
        np.hstack([values, spreads]).round(6), columns=[*names, *(f"{n}_std" for n in names)]
    )
    table = table.assign(recording=data.groups, misfit=misfit.round(3), outside=outside)
    # The pieces of one share their values.
    table = table.groupby("recording", sort=False).max().reset_index()
    known = data.labels.rename(columns=lambda name: f"{name} (given)" if name in table else name)
    return table.join(known, "recording"), names, list(known)


def _outside(recordings: pd.Series, total: int) -> str:
    if not len(recordings):
        return ""
    return (
        f"Do not rely on the values of {len(recordings):,} of the {total:,} recordings, which are unlike "
        f"those that the model describes: {listed(recordings.tolist(), 6)}."
    )


def _headline(diagnosis: Diagnosis) -> str:
    used, trusted = int((~diagnosis.identifiability.unused).sum()), int(diagnosis.trusted.sum())
    if not used:
        return "The fit found no constant that differs between these recordings and helps to predict them."
    found = f"{used} hidden constants that vary" if used > 1 else "a hidden constant that varies"
    found += " between the recordings"
    if not trusted:
        return f"Do not trust this fit. It found {found}, but no parameter passes every check."
    if trusted == used:
        return f"The fit can be trusted. It found {found}, and each parameter passes every check."
    passing = listed([f"parameter {n}" for n in np.flatnonzero(diagnosis.trusted)], 8)
    return f"The fit can be trusted in part. It found {found}, of which you can rely on {passing}."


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

"""A fitted MechanismMoE's table and report."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from crl import plots
from crl.io import Dataset
from crl.io.sampling import Piece
from crl.mechanisms.estimator import MechanismMoE
from crl.runs.answer import Answer
from crl.runs.figures import Picture, new_figure, short, to_picture
from crl.runs.folder import MIXING
from crl.runs.page import Page

_DESCRIBED, _DRAWN, _MOST_CHANGES = 30, 12, 5
_LEADING = 0.6  # A regime takes the lead at this weight, so that a wobble about a half is no change.
_MUCH_OUTSIDE = 0.2
_MOST_LATENTS_DRAWN, _MOST_REGIMES_DRAWN = 12, 8  # Larger graphs cannot be read on a page.


def header(regimes: list[str]) -> list[str]:
    return ["recording", "frame", "time", *regimes, *(f"{name}_std" for name in regimes), "outside"]


def answer(model: MechanismMoE, data: Dataset, regimes: list[str]) -> Answer:
    table = pd.concat([_follow(model, piece, len(data.columns), regimes) for piece in data._pieces])
    unit = "s" if data.rate else "rows"
    recordings = list(table.groupby("recording", sort=False))
    findings = [f"{name}: {_describe_path(rows, regimes, unit)}" for name, rows in recordings[:_DESCRIBED]]
    doubts = model._diagnosis.warnings
    if (outside := table["outside"].mean()) > _MUCH_OUTSIDE:
        doubts.append(
            f"{outside:.0%} of the frames are unlike any mixture of the regimes that were recorded."
        )
    headline = (
        " ".join(doubts) or "The regimes can be told apart, and most frames resemble a mixture of them."
    )

    page = Page(
        "mixing.html",
        headline=headline,
        trusted=not doubts,
        findings=findings,
        table_file=MIXING,
        paths=[(name, _draw_path(rows, regimes, unit)) for name, rows in recordings[:_DRAWN]],
        diagnosis=model._diagnosis,
        held_out_loss=_held_out_loss(model),
        graphs=_draw_graphs(model),
    )
    return Answer(MIXING, table, page, [headline, *findings])


def _follow(model: MechanismMoE, piece: Piece, columns: int, regimes: list[str]) -> pd.DataFrame:
    """A row for each of the input's rows, whatever the model's rate."""
    x, inputs = (
        piece.values[:, :columns],
        piece.values[:, columns:] if piece.values.shape[1] > columns else None,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The report says the same.
        outside = model.diagnose(x, inputs).outside
    assert outside is not None
    parts = np.column_stack([*model.mixing(x, inputs, regimes, return_std=True), outside])
    *numbers, flags = (np.interp(piece.frame_times, piece.times, part).round(8) + 0.0 for part in parts.T)
    cells = [piece.recording, piece.frames, piece.frame_times.round(9), *numbers, flags >= 0.5]
    return pd.DataFrame(dict(zip(header(regimes), cells, strict=True)))


def _describe_path(rows: pd.DataFrame, regimes: list[str], unit: str) -> str:
    inside = rows[~rows["outside"]]
    if len(inside) < 0.1 * len(rows):
        return "nearly all of it is unlike the regimes, so its weights mean little."
    changes = list(_changes(inside[regimes].to_numpy(), inside["time"].to_numpy()))
    if not changes:
        story = "a blend throughout, in which no regime leads"
    elif len(changes) == 1:
        leader = regimes[changes[0][0]]
        story = f"{leader} leads, with a mean weight of {inside[leader].mean():.2f}"
    else:
        later = [f"to {regimes[n]} at {time:.1f} {unit}" for n, time in changes[1 : 1 + _MOST_CHANGES]]
        more = f", and {len(changes) - 1 - len(later)} more times" if len(changes) > 1 + len(later) else ""
        story = f"starts as {regimes[changes[0][0]]}, and turns {', '.join(later)}{more}"
    unlike = rows["outside"].mean()
    return story + (f". {unlike:.0%} of it is unlike the regimes." if unlike >= 0.01 else ".")


def _changes(weights: np.ndarray, times: np.ndarray) -> Iterator[tuple[int, float]]:
    """Each regime that takes the lead, and when it drew level."""
    leader, top = -1, weights.argmax(1)
    since = np.maximum.accumulate(np.where(np.diff(top, prepend=-1) != 0, np.arange(len(top)), 0))
    for row in np.flatnonzero(weights.max(1) >= _LEADING):
        if top[row] != leader:
            leader = int(top[row])
            yield leader, times[since[row]]


def _draw_path(rows: pd.DataFrame, regimes: list[str], unit: str) -> Picture:
    figure, labels = new_figure(9, 2.6), list(map(short, regimes))
    widths = [2, 1] if len(regimes) > 2 else [1]
    axes = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0]
    weights, spreads = (rows[[regime + end for regime in regimes]].to_numpy() for end in ("", "_std"))
    plots.plot_mixing(weights, spreads, labels, rows["outside"], axes[0], times=rows["time"])
    axes[0].set(xlabel=f"time ({unit})")
    if len(regimes) > 2:
        plots.plot_simplex(weights, labels, axes[1])
    return to_picture(figure)


def _draw_graphs(model: MechanismMoE) -> Picture | None:
    count, latents, sources = model.graphs().shape
    if latents > _MOST_LATENTS_DRAWN or count > _MOST_REGIMES_DRAWN:
        return None
    figure = new_figure(3 + 0.25 * sources, 0.6 + count * (0.5 + 0.22 * latents))
    plots.plot_regime_graphs(model, figure.subplots(count, sharex=True))
    return to_picture(figure)


def _held_out_loss(model: MechanismMoE) -> str:
    if (loss := model._diagnosis.held_out_loss) is not None:
        return f"{loss:.3g}"
    # An older file has only the history, which lacks the weights that the last phase began with and may keep.
    scores = model.history_.reindex(columns=["phase", "score"]).query("phase == 'polish'")["score"]
    return f"at most {scores.min():.3g}" if len(scores) else "not recorded"

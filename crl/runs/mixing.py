"""A fitted MechanismMoE's tables and report."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from crl.io import Dataset
from crl.io.notes import Kind
from crl.io.sampling import Piece
from crl.mechanisms import segments
from crl.mechanisms.estimator import MechanismMoE
from crl.runs import mixing_plots
from crl.runs.answer import Answer
from crl.runs.folder import MIXING, SEGMENTS
from crl.runs.page import Page

_DESCRIBED, _DRAWN, _MOST_CHANGES, _LISTED_SEGMENTS = 30, 12, 5, 40
_LEADING = 0.6  # A regime takes the lead at this weight, so that a wobble about a half is no change.
_MUCH_OUTSIDE = 0.2


class Manner(NamedTuple):
    """The arguments of `MechanismMoE.mixing` that a command can set."""

    causal: bool = False
    jump_rate: float | str = "auto"


def header(regimes: list[str]) -> list[str]:
    return ["recording", "frame", "time", *regimes, *(f"{name}_std" for name in regimes), "outside"]


def answer(model: MechanismMoE, data: Dataset, regimes: list[str], manner: Manner) -> Answer:
    followed = [_follow(model, piece, len(data.columns), regimes, manner) for piece in data._pieces]
    table, stretches = (pd.concat(parts) for parts in zip(*followed, strict=True))
    unit = "s" if data.rate else "rows"
    recordings = list(table.groupby("recording", sort=False))
    findings = [f"{name}: {_describe_path(rows, regimes, unit)}" for name, rows in recordings[:_DESCRIBED]]
    doubts, check = model._diagnosis.warnings, model._diagnosis.check
    if (outside := table["outside"].mean()) > _MUCH_OUTSIDE:
        doubts.append(
            f"{outside:.0%} of the frames are unlike any mixture of the regimes that were recorded."
        )
    if data.plan.counts.get(Kind.ABSENT_COLUMNS, 0) > _MUCH_OUTSIDE * len(table):
        doubts.append("Some columns are missing for long, so the weights rest on the others. See the notes.")
    headline = (
        " ".join(doubts) or "The regimes can be told apart, and most frames resemble a mixture of them."
    )

    page = Page(
        "mixing.html",
        headline=headline,
        trusted=not doubts,
        findings=findings,
        table_file=MIXING,
        segments_file=SEGMENTS,
        paths=[
            (name, mixing_plots.path(rows, regimes, unit, data, name)) for name, rows in recordings[:_DRAWN]
        ],
        segments=stretches.head(_LISTED_SEGMENTS).to_dict("records"),
        n_segments=len(stretches),
        unit=unit,
        causal=manner.causal,
        diagnosis=model._diagnosis,
        regimes=model.regimes_.tolist(),
        discovered=model.n_regimes is not None,
        held_out_loss=_held_out_loss(model),
        graphs=mixing_plots.graphs(model),
        edges=_named_edges(model),
    )
    checked = [check.describe()] if check else []
    return Answer(MIXING, table, page, [headline, *checked, *findings], ((SEGMENTS, stretches),))


def _follow(
    model: MechanismMoE, piece: Piece, columns: int, regimes: list[str], manner: Manner
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each of the input's rows, whatever the model's rate, and one for each segment."""
    inputs = piece.values[:, columns:] if piece.values.shape[1] > columns else None
    recording, known = (
        model._fitted.read_path(piece.values[:, :columns], inputs, manner.causal)[0],
        list(map(str, model.regimes_)),
    )
    chosen = [known.index(name) for name in regimes]
    # Following all regimes once serves both the weights and the frames that are outside.
    order = sorted(chosen)
    course = model._follow(recording, order, *manner)
    outside = model._outside(
        recording, order, course if len(order) == len(known) and manner == Manner() else None
    )
    places = [order.index(n) for n in chosen]
    parts = np.column_stack([course.weights[:, places], course.std[:, places], outside])
    if manner.causal:  # A row gets the last frame that was complete by then.
        ready = piece.times + (piece.times[0] - piece.frame_times[0])
        latest = np.searchsorted(ready, piece.frame_times + 1e-3 / piece.rate) - 1
        blank = np.concatenate([np.full(len(chosen), 1 / len(chosen)), np.full(len(chosen), 0.5), [0]])
        *numbers, flags = np.vstack([parts, blank])[latest].T.round(8) + 0.0
    else:
        *numbers, flags = (np.interp(piece.frame_times, piece.times, part).round(8) + 0.0 for part in parts.T)
    cells = [piece.recording, piece.frames, piece.frame_times.round(9), *numbers, flags >= 0.5]
    found = segments.tabulate(course, [known[n] for n in order])
    return pd.DataFrame(dict(zip(header(regimes), cells, strict=True))), _in_rows(found, piece, outside)


def _in_rows(found: pd.DataFrame, piece: Piece, outside: np.ndarray) -> pd.DataFrame:
    """From the model's frames to the input's times and rows. A segment ends where the next one starts."""
    starts = np.searchsorted(piece.frame_times, piece.times[found["start"]] - 0.499 / piece.rate).clip(
        max=len(piece.frames) - 1
    )
    starts[0] = 0
    times = np.append(
        piece.frame_times[starts], piece.frame_times[-1] + np.median(np.diff(piece.frame_times))
    ).round(9)
    frames = np.append(piece.frames[starts], piece.frames[-1] + np.sign(piece.frames[-1] - piece.frames[0]))
    shares = np.add.reduceat(outside * 1.0, found["start"]) / (found["end"] - found["start"])
    found = found.assign(start=times[:-1], end=times[1:], confidence=found["confidence"].round(4))
    found.insert(0, "recording", piece.recording)
    return found.assign(start_frame=frames[:-1], end_frame=frames[1:], outside=shares > 0.5).fillna(
        {"from": "", "to": ""}
    )


def _named_edges(model: MechanismMoE) -> list[tuple[str, list[str]]]:
    """For each regime, what each column depends on besides its own past."""
    if (names := model.latent_names_) is None:
        return []
    graphs = (model.graphs() > 0.5).reshape(len(model.regimes_), len(names), -1, len(names)).any(2)
    return [
        (
            str(regime),
            [
                f"{target} depends on {', '.join(np.array(names)[row])}"
                for target, row in zip(names, graph, strict=True)
                if row.any()
            ],
        )
        for regime, graph in zip(model.regimes_, graphs & ~np.eye(len(names), dtype=bool), strict=True)
    ]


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


def _held_out_loss(model: MechanismMoE) -> str:
    if (loss := model._diagnosis.held_out_loss) is not None:
        return f"{loss:.3g}"
    # An older file has only the history, which lacks the weights that the last phase began with and may keep.
    scores = model.history_.reindex(columns=["phase", "score"]).query("phase == 'polish'")["score"]
    return f"at most {scores.min():.3g}" if len(scores) else "not recorded"

"""A whole fit, from labelled stretches to a fitted model and its diagnosis."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from crl.mechanisms.assessment import diagnose, find_centroids
from crl.mechanisms.calibration import add_signatures, measure_bias, measure_misfit
from crl.mechanisms.design import Design
from crl.mechanisms.diagnosis import Diagnosis
from crl.mechanisms.evidence import MOST_MISFIT, Evidence
from crl.mechanisms.fitted import Fitted
from crl.mechanisms.fitting import Fitter
from crl.mechanisms.front import Units
from crl.mechanisms.labels import Stretches
from crl.mechanisms.mixing import Forecasts
from crl.mechanisms.model import Preparation, encode, forecast
from crl.mechanisms.outliers import NormalRange
from crl.mechanisms.preprocessing import fit_preprocessor
from crl.mechanisms.sequences import Format, Sequences
from crl.mechanisms.windows import Windows, split, window_ends
from crl.training import Trainer

LEAST_WINDOWS = 20
_LEAST_COMPLETE = 0.25  # The share of a regime's windows below which the network is shown filled gaps.
_SURVEY, _LEAST_SURVEYED, _MOST_SURVEYED = 250_000, 200, 10_000  # Every expert sees windows of every regime.


class Task(NamedTuple):
    format: Format
    design: Design
    kind: str  # Of the encoder.
    latents: int
    restarts: int
    steps: int


def for_the_network(stretches: Stretches, lag: int) -> Sequences:
    """The network learns from the complete windows. Where those are too few, the gaps are filled for it."""
    sequences, regimes, _ = stretches
    if not (absent := np.isnan(sequences.rows)).any():
        return sequences
    if absent.all(0).any():
        raise ValueError(
            f"Column {absent.all(0).argmax()} of X has no value in any labelled frame. Leave it out."
        )
    ends, owners = window_ends(sequences.lengths, lag)
    complete = np.bincount(regimes[owners], _complete(np.asarray(absent.any(1)), ends, lag))
    if (complete >= np.maximum(LEAST_WINDOWS, _LEAST_COMPLETE * np.bincount(regimes[owners]))).all():
        return sequences
    # Guessed values are drawn, since a column that stood still would seem certain to the network.
    rows = np.concatenate(
        [pd.DataFrame(x).interpolate(limit=2, limit_area="inside") for x in sequences.split()]
    )
    drawn = np.random.default_rng(0).normal(np.nanmean(rows, 0), np.nanstd(rows, 0), rows.shape)
    return sequences._replace(rows=np.where(np.isnan(rows), drawn, rows))


def train(
    task: Task,
    sequences: Sequences,
    regimes: NDArray[np.intp],
    groups: NDArray[np.intp],
    labels: list[Any],
    trainer: Trainer,
) -> tuple[Fitted, Diagnosis, NDArray[np.bool_]]:
    """The network's part, on the device. Also marks the frames that were held out."""
    form, lag, absent = task.format, task.format.lag, np.asarray(np.isnan(sequences.rows).any(1))
    rows = sequences.rows[~absent] if absent.any() else sequences.rows
    preprocessor = fit_preprocessor(rows, form.frame, task.latents, task.kind, trainer, 2 * task.steps)
    preparation = Preparation(preprocessor, Units.fit(sequences.inputs), lag)
    windows, lost = preparation(sequences, "X")
    sides = split(sequences.lengths, regimes, groups, lag, lambda ends: _complete(absent, ends, lag))
    seen, unseen = (windows._replace(ends=ends) for ends in sides)
    first_share = len(regimes) / (sequences.lengths - lag).sum()
    network = Fitter(seen, unseen, first_share, task.steps, task.kind, task.design).fit(
        task.latents, task.restarts, trainer
    )

    def survey(part: Windows) -> list[Forecasts]:
        most = int(np.clip(_SURVEY / len(labels) ** 2, _LEAST_SURVEYED, _MOST_SURVEYED))
        return [forecast(network, part, lost, ends[None, :most]) for ends in part.ends]

    centroids = find_centroids([encode(network, seen.frames[ends]) for ends in seen.ends])
    trained, held_out = survey(seen), survey(unseen)
    step_sizes = find_centroids([part.log_step_size[0] for part in trained])
    evidence = Evidence(
        centroids,
        step_sizes,
        None,
        measure_misfit(held_out),
        measure_bias([*trained, *held_out], len(labels)),
    )
    if preprocessor.compressor is not None:
        preprocessor.compressor.cpu()
    normal_range = NormalRange.fit([*trained, *held_out], centroids)
    fitted = Fitted(form, task.design, preparation, network.cpu(), evidence, normal_range)
    diagnosis = diagnose(held_out, centroids, labels, trainer.stop_reason, trainer.best_score)
    return fitted, diagnosis, _held_out_frames(len(absent), seen, unseen)


def finish(
    fitted: Fitted,
    diagnosis: Diagnosis,
    stretches: Stretches,
    groups: NDArray[np.intp],
    held_out: NDArray[np.bool_],
    labels: list[Any],
) -> tuple[Fitted, Diagnosis]:
    """The rest, on the CPU."""
    evidence, check = add_signatures(fitted, stretches, groups, held_out)
    trusted = evidence.signatures is None or evidence.misfit <= MOST_MISFIT
    alike = diagnosis.alike if trusted or check is None else check.confused(labels)
    diagnosis = replace(diagnosis, check=check, experts_hold=trusted, alike=alike, regimes=labels)
    return fitted._replace(evidence=evidence), diagnosis


def _complete(absent: NDArray[np.bool_], ends: NDArray[np.intp], lag: int) -> NDArray[np.bool_]:
    return ~absent[ends - np.arange(lag + 1)[:, None]].any(0)


def _held_out_frames(count: int, seen: Windows, unseen: Windows) -> NDArray[np.bool_]:
    """A frame that ends no window goes with the next one that does."""
    side = np.full(count, np.nan)
    for windows, value in ((seen, 0), (unseen, 1)):
        side[torch.cat(windows.ends).numpy(force=True)] = value
    return pd.Series(side).bfill().ffill().to_numpy() > 0

"""One fit of the model of curves, and its diagnosis.

The first members see all recordings. Then comes one for each fold of a cross-validation, and last another
for each fold that has no parameters, which shows what those add.
"""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl.parameters import lattice
from crl.parameters.assessment import start_dependence
from crl.parameters.curves import training
from crl.parameters.curves.axes import principal_axes
from crl.parameters.curves.evidence import Belief, Ensemble, weigh
from crl.parameters.curves.model import CurveModel
from crl.parameters.curves.units import Batch, Units
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.identifiability import identifiability
from crl.parameters.measurements import Mask, Measurements
from crl.parameters.outcome import rank_correlations
from crl.parameters.transitions import Sizes
from crl.parameters.trust import Fold
from crl.training import Trainer
from crl.validation import Floats

MOST_VARIABLES = 32
_FOLDS = 4
_MOST_TRAINED, _MOST_SURVEYED = 1000, 160  # Recordings. So few weights gain nothing from more.
_MOST_SAMPLES = 200  # Of a recording, in training.


class CurveFit(NamedTuple):
    model: CurveModel
    folds: list[Fold]
    history: list[dict[str, float | str]]
    diagnosis: Diagnosis


def fit_curves(
    data: Measurements,
    sizes: Sizes,
    rules: Tensor | None,
    logarithmic: Mask,
    n_restarts: int,
    max_steps: int,
    trainer: Trainer,
) -> CurveFit:
    units, step = Units.fit(data, logarithmic), lattice.usual_step(data)
    order = torch.randperm(len(data))[:_MOST_TRAINED].numpy()
    sample = data.select(order).thinned(_MOST_SAMPLES)
    batch, fold = units.batch(sample), torch.randperm(int(sample.groups.max()) + 1)[sample.groups] % _FOLDS
    whole_fits, folded = max(1, n_restarts - 1), fold != torch.arange(_FOLDS)[:, None]
    shown = torch.cat([torch.ones(whole_fits, len(sample), dtype=torch.bool), folded, folded])
    ensemble, real = Ensemble(sizes, len(shown), rules), slice(0, whole_fits + _FOLDS)
    ensemble.rollouts.free[real.stop :, : sizes.params] = 0
    training.train(ensemble, batch, shown, trainer, max_steps)
    ensemble.eval()

    surveyed = [(fold == n).nonzero()[: _MOST_SURVEYED // _FOLDS, 0] for n in range(_FOLDS)]
    survey, index = sample.select(torch.cat(surveyed).tolist()), torch.cat(surveyed)
    whole, held = batch.take(index[None]), [batch.take(own[None]) for own in surveyed]
    # Flexible noise can stand in for a parameter, so what those add is measured without it.
    blind, loss = (
        _cross_validate(_with_plain_noise(ensemble), held, first, 1, max_steps)
        for first in (real.stop, whole_fits)
    )
    _cross_validate(ensemble, held, whole_fits, 2, max_steps)
    gain = -math.expm1(min(1.0, 2 * (loss - blind) / whole.seen.sum().item()))

    evidence, members, found = ensemble.infer(whole, real), [], []
    for n in range(real.stop):
        belief = Belief(*(part[n : n + 1] for part in evidence.belief))
        axes = principal_axes(ensemble, n, whole, belief)
        members.append(CurveModel(units, ensemble, axes, n, slice(n, n + 1), step))
        found.append(axes.report(belief.mean[0, :, : sizes.params].numpy(), np.eye(sizes.params)[None])[0])
    kept = int(evidence.loss[:whole_fits].sum(1).argmin())
    model = replace(members[kept], members=real)

    halves = (model.read(survey.hide(survey.every(2, phase))).params for phase in (0, 1))
    first = whole.values[0].gather(2, whole.seen[0].int().argmax(2, keepdim=True))[..., 0].numpy()
    others = [_agreement(found[kept], params) for n, params in enumerate(found) if n != kept]
    diagnosis = Diagnosis(
        identifiability(model.graph()[:, sizes.tokens : sizes.tokens + sizes.params]),
        gain if model.axes.used.any() else 0.0,
        rank_correlations(*map(torch.tensor, halves)).diagonal().copy(),
        start_dependence(first, found[kept]),
        np.median(others, 0),
        int(survey.groups.max()) + 1,
        trainer.stop_reason,
        "rollout",
    )
    folds = [
        Fold(members[whole_fits + n], sample.select(np.flatnonzero(fold != n)), data.select(own), own)
        for n, own in enumerate(order[each.numpy()] for each in surveyed)
    ]
    return CurveFit(model, folds, trainer.history, diagnosis)


def _agreement(params: Floats, others: Floats) -> Floats:
    """With the best blend of another member's parameters, since axes of like effect may have turned."""
    design = np.column_stack([others, np.ones(len(others))])
    blends = design @ np.linalg.lstsq(design, params, rcond=None)[0]
    return rank_correlations(torch.tensor(params), torch.tensor(blends)).diagonal()


def _with_plain_noise(ensemble: Ensemble) -> Ensemble:
    other = copy.deepcopy(ensemble)
    other.noise.plain = True
    return other


def _cross_validate(ensemble: Ensemble, held: list[Batch], first: int, rounds: int, max_steps: int) -> float:
    """Fits the noise to what the members from `first` on miss in their folds, and returns their loss."""
    for _ in range(rounds):  # The posteriors depend on the noise.
        parts = [(ensemble.search(batch, slice(n, n + 1)), batch) for n, batch in enumerate(held, first)]
        training.fit_noise(ensemble.noise, parts, max_steps)
    with torch.no_grad():
        return sum(weigh(ensemble.noise, *part).loss.sum().item() for part in parts)

"""A whole fit: which kind of model, how many parameters, and what held-out recordings say of the result."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl.parameters import choice, fitting, lattice, logs
from crl.parameters.architecture import Architecture
from crl.parameters.curves.fitting import MOST_VARIABLES, CurveFit, fit_curves
from crl.parameters.curves.model import CurveModel
from crl.parameters.delays import Lags, choose_lags
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.encoder import Encoder
from crl.parameters.measurements import Mask, Measurements
from crl.parameters.network import Network
from crl.parameters.outcome import Settings
from crl.parameters.refining import refine
from crl.parameters.scaling import Scaling
from crl.parameters.steps import StepModel, as_tokens
from crl.parameters.transitions import Sizes
from crl.parameters.trust import Fold, Norms, compare_with_pca, find_norms
from crl.training import Trainer, isolated
from crl.training.job import Job

FRAMES_FOR_ANY_LAG = 6
_FIRST_SIZE, _LARGEST_SIZE = 3, 8
_WORTH_A_PARAMETER = 0.05  # The share of the held-out error that one more must remove,
_NEGLIGIBLE = 0.002  # and the share of the error without any.
_MOST_SURVEYED = 500


class Problem(NamedTuple):
    recorded: Measurements | None  # None if rollouts are out of the question,
    even: Measurements | None  # and if the one-step model is. Its trajectories are complete.
    reason: str  # Why one of them is.
    sizes: Sizes  # With a lag of 0, or no parameters, if that is to be chosen.
    rules: Callable[[Sizes], Tensor | None]
    logarithmic: Mask
    architecture: Architecture
    recipe: str
    n_restarts: int
    settings: Settings
    seed: int
    find_resets: bool
    state_lag: int = 0  # As in `Lags`, once that is known.


class Solution(NamedTuple):
    model: StepModel | CurveModel
    history: list[dict[str, float | str]]
    diagnosis: Diagnosis
    folds: list[Fold]


def solve(problem: Problem, job: Job) -> tuple[Solution, Norms]:
    data = problem.even or problem.recorded
    assert data is not None
    owner, resets = np.arange(len(data)), 0
    if problem.even is not None:
        if problem.find_resets:
            even, owner, resets = logs.without_resets(
                problem.even, problem.sizes.lag + 2 if problem.sizes.lag else FRAMES_FOR_ANY_LAG
            )
            problem = (
                problem._replace(even=even, recorded=None, reason="the recordings hold resets")
                if resets
                else problem
            )
        problem, kept = _with_lags(problem)
        owner = owner[kept]
    largest = min(_LARGEST_SIZE, int(data.groups.max()) - 1)
    first = problem.sizes.params or min(_FIRST_SIZE, largest)
    problem, tried = _choose_dynamics(problem, first, job)

    def fit(count: int) -> Solution:
        if problem.even is not None:
            return _fit_steps(problem, problem.even, count, job)
        model, folds, history, diagnosis = (
            tried if tried and count == first else _fit_curves(problem, count, job)
        )
        return Solution(model, history, diagnosis, folds)

    best = fit(problem.sizes.params or 1)
    for count in () if problem.sizes.params else range(2, largest + 1):
        more = fit(count)
        gained = more.diagnosis.gain - best.diagnosis.gain
        needed = max(_NEGLIGIBLE, _WORTH_A_PARAMETER * (1 - best.diagnosis.gain))
        if gained < needed or more.diagnosis.identifiability.unused.any():
            break
        best = more

    best = best._replace(diagnosis=replace(best.diagnosis, reason=problem.reason, resets=resets))
    best, norms = _measure(best, problem.seed)
    folds = [fold._replace(places=np.unique(owner[fold.places])) for fold in best.folds]
    return best._replace(folds=folds) if problem.even is not None else best, norms


def _with_lags(problem: Problem) -> tuple[Problem, np.ndarray]:
    """Also says which trajectories stay. One that is too short may go if its recording has another."""
    even, given = problem.even, problem.sizes.lag
    assert even is not None
    lags = Lags(given, given) if given else choose_lags(*as_tokens(even, problem.sizes))
    lengths = np.array([len(x) for x in even.values])
    kept = np.flatnonzero(lengths >= lags.frames + 2)
    if not (covered := np.isin(even.groups, even.groups[kept])).all():
        n = covered.argmin()
        raise ValueError(
            f"X[{n}] has too few time steps: {lengths[n]}, where each needs at least {lags.frames + 2}."
        )
    return problem._replace(
        even=even.select(kept), sizes=problem.sizes._replace(lag=lags.frames), state_lag=lags.states
    ), kept


def continue_with(
    model: StepModel,
    diagnosis: Diagnosis,
    even: Measurements,
    find_resets: bool,
    steps: int,
    seed: int,
    job: Job,
) -> tuple[Solution, Norms]:
    """The checks of what the parameters mean stay as they were, since that does not change."""
    resets, trainer = 0, Trainer("", job)
    if find_resets:
        even, _, resets = logs.without_resets(even, model.sizes.lag + 2)
    model = refine(model, even, steps, trainer)
    diagnosis = replace(diagnosis, resets=resets, stop_reason=trainer.stop_reason)
    return _measure(Solution(model, trainer.history, diagnosis, [_fold(model, even)]), seed)


def _measure(best: Solution, seed: int) -> tuple[Solution, Norms]:
    """What the held-out recordings say of it."""
    with isolated(seed), torch.no_grad():
        train, feedback = best.folds[0].train, None
        if isinstance(best.model, StepModel):
            model = best.model.calibrated(train, best.folds[0].held)
            best = best._replace(model=model, folds=[best.folds[0]._replace(model=model)])
            feedback = logs.feedback(*as_tokens(train, model.sizes), model.sizes.lag)
        params = [
            best.model.read(part.select(range(min(len(part), _MOST_SURVEYED)))).params
            for part in (train, best.folds[0].held)
        ]
        norms = find_norms(best.folds, np.concatenate(params))
        error, pca_error = compare_with_pca(best.folds)
    diagnosis = replace(best.diagnosis, error=error, pca_error=pca_error, feedback=feedback)
    return best._replace(diagnosis=diagnosis), norms


def _choose_dynamics(problem: Problem, count: int, job: Job) -> tuple[Problem, CurveFit | None]:
    """Leaves one view of the data. Trying the other one draws none of the fit's random numbers."""
    if problem.recorded is None or problem.even is None:
        return problem, None
    if len(problem.recorded) > problem.recorded.groups.max() + 1:
        return problem._replace(recorded=None, reason="the trajectories are windows of longer ones"), None
    if choice.is_steered(problem.even):
        return problem._replace(
            recorded=None, reason="an input changes at most steps, as a controller's does"
        ), None
    with isolated(problem.seed):
        sizes = problem.sizes._replace(params=count)
        to_beat, reason = choice.try_one_step(
            problem.even, sizes, problem.state_lag, problem.settings.max_steps
        )
    if to_beat is not None:
        tried = _fit_curves(problem, count, job)
        with torch.no_grad():
            better, reason = choice.prefers_rollouts(tried.folds, problem.recorded, to_beat)
        if better:
            return problem._replace(even=None, reason=reason), tried
    return problem._replace(recorded=None, reason=reason), None


def _fit_curves(problem: Problem, count: int, job: Job) -> CurveFit:
    """On the CPU, and alike on every rank: the networks are tiny, and LAPACK solves for the noise."""
    assert problem.recorded is not None
    if problem.sizes.outputs > MOST_VARIABLES:
        raise ValueError(
            f"Rollouts are needed, since {problem.reason}. They take at most {MOST_VARIABLES} variables, "
            f"and X has {problem.sizes.outputs}. Choose fewer, or resample the recordings with crl.io.read."
        )
    with isolated(problem.seed):
        sizes, trainer = problem.sizes._replace(lag=1, params=count), Trainer("", job.alone())
        options = problem.logarithmic, problem.n_restarts, problem.settings.max_steps
        return fit_curves(problem.recorded, sizes, problem.rules(sizes), *options, trainer)


def _fit_steps(problem: Problem, even: Measurements, count: int, job: Job) -> Solution:
    sizes = problem.sizes._replace(params=count)
    states, drives = as_tokens(even, sizes)
    scaling = Scaling.fit(states, drives, sizes.lag, problem.state_lag)

    def build() -> Network:
        network = problem.architecture.build(sizes)
        rules = problem.rules(sizes)
        network.decoder.rules = None if rules is None else rules.to(torch.get_default_device())
        if isinstance(network.encoder, Encoder) and sizes.inputs:
            network.encoder.rest = scaling.rest(drives)
        return network

    steps = scaling.transitions(states, drives, even.groups)
    result = fitting.fit(steps, build, problem.recipe, problem.n_restarts, problem.settings, job)
    vars(result.network.encoder).pop("rest", None)  # It would stay on the device.
    model = StepModel(
        result.network.cpu(), scaling, lattice.usual_step(even), result.rivals, split=result.split
    )
    return Solution(model, result.history, result.diagnosis, [_fold(model, even)])


def _fold(model: StepModel, even: Measurements) -> Fold:
    assert model.split is not None
    held = np.isin(even.groups, model.split.held_out)
    return Fold(
        model, even.select(np.flatnonzero(~held)), even.select(np.flatnonzero(held)), np.flatnonzero(held)
    )

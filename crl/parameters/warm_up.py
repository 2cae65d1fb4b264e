"""Fits the encoder on its own, by its marginal likelihood, and then aligns it."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from crl.parameters import likelihood
from crl.parameters.align import sparsest_remix
from crl.parameters.contacts import has_rare_events
from crl.parameters.encoder import Encoder, expected_error, pool
from crl.parameters.recentring import Recentring, moments
from crl.parameters.sampler import Sampler
from crl.parameters.separation import split_by_input
from crl.parameters.transitions import Transitions
from crl.training import Figures, Trainer, constant
from crl.training.job import Job

_RATE = 3e-3  # It stays constant through the search, so the deep network must be stable at it.
# The bilinear fit has few weights, so it takes a high rate, and is cheap enough to try several times.
_ATTEMPTS, _BILINEAR_STEPS, _BILINEAR_RATE = 4, 300, 7e-3
_LINEAR_STEPS = 600  # At most. The phase only has to settle each slope's sign.
_LEAST_SHARPENING_STEPS = 1000  # Recentring moves a little each step, however short the search was.
_NEGLIGIBLE_ERROR = 0.1  # Errors below this no longer prolong the search.
# A direction is idle if, under that much noise, the data would leave this share of its prior variance.
_IDLE_VARIANCE = 0.9
# The search persists if this much error is left, and exploring brought it under that share of what it was.
_LARGE_ERROR, _PROGRESS = 0.2, 0.95
_FLOOR_RATE = 0.02  # The floor follows about 50 batches, since a rare event is missing from most.
_SHARPENING_POWER = 0.5  # Of the β-NLL. Nearer to the plain likelihood, the precise steps count for more.
_LEAST_SCORES, _LEAST_IMPROVEMENT = 6, 0.05  # Fewer scores, or a smaller fall in log error, may be noise.
_MOST_STEPS_TO_SURVEY = 40_000  # Their slopes are all held in memory at once.


def warm_up(encoder: Encoder, train: Transitions, held: Transitions, trainer: Trainer, max_steps: int) -> int:
    """Returns the number of steps that it took, which is a measure of how hard the system is."""
    objective = _Objective(encoder, train, held, trainer.job)
    loss, evaluate, recentring = objective.loss, objective.evaluate, objective.recentring
    sharpen = partial(loss, sharpening=True)

    def search(phase: str, nonlinear: str, steps: int, **options: Any) -> int:
        fit, score = partial(loss, nonlinear=nonlinear), partial(evaluate, nonlinear, by_error=True)
        return trainer.run(phase, encoder, fit, score, steps=min(steps, max_steps), **options)

    # Among rare events, a parameter that is free to roam often settles on noise, and its object goes without.
    one_each = has_rare_events(train) and encoder.sizes.params >= encoder.sizes.tokens
    with encoder.confined() if one_each else nullcontext():
        # A slope that is linear in the state cannot take a different sign in each region of it. Starting
        # there keeps a parameter from coming out multiplied by the sign of a variable that seldom crosses 0.
        # That fit is quick but has local optima, so it is tried several times.
        attempts = []
        for _ in range(_ATTEMPTS):
            encoder.reset_linear_part()
            encoder.floor.fill_(likelihood.FLOOR_SHARE)  # Of the error of an untrained encoder, which is 1.
            search("bilinear", "nothing", _BILINEAR_STEPS, rate=_BILINEAR_RATE)
            with torch.no_grad():
                attempts.append((evaluate("nothing")["error"], copy.deepcopy(encoder.state_dict())))
        encoder.load_state_dict(min(attempts, key=lambda attempt: attempt[0])[1])
        until_stalled = {"rate": _RATE, "schedule": constant, "finished": _stalled}
        search("linear slopes", "mean", _LINEAR_STEPS, **until_stalled)
        encoder.straighten_slopes()
        before = torch.no_grad()(evaluate)()["error"]
        explored = search("explore", "all", max_steps, **until_stalled)
    # Rare events are learnt in spurts, with plateaus between them. Mere noise gives no first spurt.
    if _LARGE_ERROR < torch.no_grad()(evaluate)()["error"] < _PROGRESS * before:
        explored += search("persist", "all", max_steps, rate=_RATE, schedule=constant)
    steps = max(explored // 2, min(_LEAST_SHARPENING_STEPS, max_steps))
    trainer.run("sharpen", encoder, sharpen, evaluate, steps=steps, rate=_RATE, loss_state=recentring)

    survey = train.select(torch.arange(max(2, int((train.starts < _MOST_STEPS_TO_SURVEY).sum()))))
    recentring.reset()
    _drop_idle_parameters(encoder, survey)
    if encoder.used.any() and not encoder.used.all():
        trainer.run(
            "refit", encoder, sharpen, evaluate, steps=steps // 2, rate=_RATE / 2, loss_state=recentring
        )
    _align(encoder, survey)
    return explored + steps


def refine_encoder(
    encoder: Encoder, train: Transitions, held: Transitions, trainer: Trainer, steps: int
) -> None:
    """Goes on from the present weights, and leaves the parameters' coordinates alone."""
    objective = _Objective(encoder, train, held, trainer.job)
    trainer.run("refine encoder", encoder, objective.loss, objective.evaluate, steps=steps, rate=_RATE / 2)


class _Objective:
    def __init__(self, encoder: Encoder, train: Transitions, held: Transitions, job: Job) -> None:
        self.encoder, self.held, self.ranks, self.recentring = encoder, held, job.ranks, Recentring(encoder)
        self.sampler = Sampler(train, job.ranks.share(encoder.steps_per_batch), encoder.steps_per_recording)

    def loss(self, _: None, nonlinear: str = "all", sharpening: bool = False) -> Tensor:
        # Any earlier, recentring would shrink the slopes that have yet to find their parameter.
        if sharpening:
            self.recentring.apply()
        batch = self.sampler.draw()
        evidence = self.encoder(batch, nonlinear)
        with torch.no_grad():  # As in expectation-maximisation, the posterior is held fixed.
            posterior = pool(evidence, batch, reweightings=1)
        squares = expected_error(evidence, posterior, batch)
        if sharpening:
            self.recentring.moments.copy_(self.ranks.mean(moments(posterior)))
        self.encoder.floor.lerp_(self.ranks.mean(likelihood.floor_for(squares, batch.present)), _FLOOR_RATE)
        nll = likelihood.negative_log_likelihood(squares, evidence.variance)
        return likelihood.balanced_mean(
            nll, evidence.variance, _SHARPENING_POWER if sharpening else 1, batch.present
        )

    def evaluate(self, nonlinear: str = "all", by_error: bool = False) -> Figures:
        evidence = self.encoder(self.held, nonlinear)
        posterior = pool(evidence, self.held, reweightings=1)
        squares = expected_error(evidence, posterior, self.held)
        bound = likelihood.negative_log_likelihood(squares, evidence.variance).mean()
        bound += posterior.divergence() * self.held.n_recordings / squares.numel()
        error = squares.mean().item()
        return {"error": error, "score": math.log(error + _NEGLIGIBLE_ERROR**2) if by_error else bound.item()}


def _stalled(scores: Sequence[float]) -> bool:
    """Whether the second half of the phase lowered the held-out error by less than 5%."""
    split = len(scores) // 2
    return len(scores) >= _LEAST_SCORES and min(scores[split:]) > min(scores[:split]) - _LEAST_IMPROVEMENT


@torch.no_grad()
def _drop_idle_parameters(encoder: Encoder, survey: Transitions) -> None:
    evidence = encoder(survey)
    evidence = evidence._replace(variance=evidence.variance.clamp(min=_NEGLIGIBLE_ERROR**2))
    covariance = pool(evidence, survey).covariance.mean(0)
    if covariance.isfinite().all():
        left, directions = torch.linalg.eigh(covariance)
        encoder.remix(directions.T)
        encoder.used.copy_(left < _IDLE_VARIANCE)


@torch.no_grad()
def _align(encoder: Encoder, survey: Transitions) -> None:
    """Ends with parameters of unit variance, in the order of their effect."""
    count, sizes = int(encoder.used.sum()), encoder.sizes
    slopes = encoder(survey).slopes
    if count == 0 or not slopes.isfinite().all():
        return
    remix = torch.eye(sizes.params)
    remix[:count, :count] = sparsest_remix(split_by_input(encoder, survey)[:, :count])
    posterior, inverse = encoder.infer(survey), remix.inverse()
    covariance = posterior.mean.T.cov(correction=0) + posterior.covariance.mean(0)
    remix *= (inverse.T @ covariance @ inverse).diag().sqrt()[:, None]
    effect = (remix @ slopes).square().mean((0, 2))
    encoder.remix(remix[effect.argsort(descending=True, stable=True)], posterior.mean.mean(0))

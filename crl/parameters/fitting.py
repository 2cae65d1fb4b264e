"""One fit: the held-out split, the restarts, and the choice between them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from crl.parameters import untangling
from crl.parameters.assessment import diagnose, measure_gain
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.network import Network
from crl.parameters.outcome import Outcome, Settings
from crl.parameters.paper import paper_recipe, simple_steps
from crl.parameters.recipes import default_recipe
from crl.parameters.rivals import Rival, find_rivals
from crl.parameters.transitions import Transitions
from crl.training import Trainer
from crl.training.job import Job

RECIPES = {"default": default_recipe, "paper": paper_recipe}

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 500  # Recordings. More would hardly steady the figures.
_STEPS_TO_EVALUATE = 6000  # So that an evaluation costs only a few training steps.
_ENOUGH_TO_DIAGNOSE = 30  # Held-out recordings. With fewer, the diagnosis takes all, to steady its ranks.


class Split(NamedTuple):
    recordings: int
    held_out: list[int]


class Fit(NamedTuple):
    network: Network
    history: list[dict[str, float | str]]
    diagnosis: Diagnosis
    split: Split
    rivals: tuple[Rival, ...]


def expected_steps(recipe: str, n_restarts: int, max_steps: int) -> int:
    """On a typical system. The default recipe takes up to twice as many where events are rare."""
    if recipe == "paper":
        phases, joint = [simple_steps(max_steps), max_steps, max_steps], 0
    else:
        phases, joint = [*[300] * 4, 400, 1200, 1000, 1500], untangling.expected_steps(max_steps)
    return round(sum(min(steps, max_steps) for steps in phases) * (n_restarts + 1 / 8)) + joint


def fit(
    steps: Transitions,
    build: Callable[[], Network],
    recipe: str,
    n_restarts: int,
    settings: Settings,
    job: Job,
) -> Fit:
    order = torch.randperm(steps.n_recordings)
    n_held = max(1, min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(order))))
    train, held = steps.select(order[n_held:]), steps.select(order[:n_held])
    validation = validation_of(held)

    networks = [build() for _ in range(n_restarts)]
    trainers = [Trainer(f"Restart {n + 1} of {n_restarts}: ", job) for n in range(n_restarts)]
    outcomes = [
        RECIPES[recipe](network, train, validation, trainer, settings)
        for network, trainer in zip(networks, trainers, strict=True)
    ]
    if recipe == "default":
        # Most systems gain nothing from it, so the others get it only while it is kept.
        for n in _rank(outcomes, trainers):
            networks[n], outcomes[n] = untangling.untangle(
                networks[n], outcomes[n], train, validation, trainers[n], settings
            )
            if networks[n].warp is None:
                break
    ranking, stopped = _rank(outcomes, trainers), [trainer.stop_reason is not None for trainer in trainers]
    network, trainer = networks[ranking[0]], trainers[ranking[0]]

    gain = measure_gain(network, train, held, Trainer("Diagnosis: ", job), max(1, trainer.steps // 8))
    finished = [networks[n] for n in ranking[: max(1, stopped.count(False))]]
    survey = held if n_held >= _ENOUGH_TO_DIAGNOSE else steps
    diagnosis = diagnose(finished, survey, gain, trainer.stop_reason)
    split = Split(len(order), order[:n_held].tolist())
    return Fit(network, trainer.history, diagnosis, split, find_rivals(finished, survey, validation))


def validation_of(held: Transitions) -> Transitions:
    """The part that is scored again and again while training."""
    part = held.thin(torch.arange(min(held.n_recordings, _STEPS_TO_EVALUATE // 8)), _STEPS_TO_EVALUATE // 4)
    return part.select((part.starts < _STEPS_TO_EVALUATE).nonzero()[:, 0])


def _rank(outcomes: list[Outcome], trainers: list[Trainer]) -> list[int]:
    """The restarts from best to worst. Those that diverged come last."""
    loss, paths, price = np.transpose(outcomes)
    stopped = [trainer.stop_reason is not None for trainer in trainers]
    return np.lexsort([loss + price.mean() * paths, stopped]).tolist()

"""The experiments of "Disentangling Dynamical Systems", with the paper's recipe and its plain encoders."""

from pathlib import Path
from typing import Any

import numpy as np

from crl.metrics import match_parameters, r2_matrix
from crl.reproduce import figures
from crl.reproduce.runner import Experiment, Figures
from crl.reproduce.scoring import score, train_and_test
from crl.reproduce.tracking import TrackedVAE
from crl.systems import Simulation

_TRAINED = 20_000  # With fewer, a plain encoder learns the trajectories by heart.
_STEPS = {"dual_particle": 1500, "local_particle": 10_000, "springs": 3000, "bounce": 4000}
_MOST_STEPS_FOR_BASELINES = 4000
_GOOD_MCC, _STEPS_WHEN_TIMED = 0.9, 3000


def fit(system: str, seed: int, folder: Path, decoder: str = "spartan", **settings: Any) -> Figures:
    steps = _STEPS[system] if decoder == "spartan" else min(_STEPS[system], _MOST_STEPS_FOR_BASELINES)
    model, test = _fit(system, seed, "auto", steps, decoder=decoder, **settings)
    if (system, seed, settings) == (figures.SYSTEM_OF_MAPS, 0, {}):
        found = model.transform(test.states)
        figures.keep_map(folder, decoder, test, found[:, match_parameters(r2_matrix(test.parameters, found))])
    return {**score(model, test), **_held(model, test), **model.history_[["error", "paths"]].iloc[-1]}


def time_to_separate(system: str, backend: str, seed: int) -> Figures:
    model, test = _fit(system, seed, backend, _STEPS_WHEN_TIMED)
    return {"mcc": score(model, test)["mcc"], f"seconds to {_GOOD_MCC}": model.seconds_to(_GOOD_MCC, test)}


def _fit(system: str, seed: int, backend: str, steps: int, **settings: Any) -> tuple[TrackedVAE, Simulation]:
    train, test = train_and_test(system, _TRAINED, seed)
    model = TrackedVAE(
        len(train.parameter_names),
        lag=1,
        seed=seed,
        recipe="paper",
        encoder="cnn" if system == "bounce" else "mlp",
        n_restarts=1,
        max_steps=steps,
        **settings,
    )
    model.backend = backend
    return model.fit(train.states), test


def _held(model: TrackedVAE, test: Simulation) -> Figures:
    """The share of the true parameters' variance that all latents hold linearly, and the MCC."""
    encoder = [snapshot.encoder for snapshot in model.snapshots if snapshot.phase == "open"][-1]
    found = model.read_with(encoder, test)
    design, truth = np.c_[found, np.ones(len(found))], test.parameters
    left = (design @ np.linalg.lstsq(design, truth, rcond=None)[0] - truth).var(0) / truth.var(0)
    return {"held before pruning": 1 - left.mean(), "mcc before pruning": model.mcc_of(encoder, test)}


EXPERIMENTS = {
    "comparison": Experiment(
        fit,
        [{"system": s, "decoder": d} for s in _STEPS for d in figures.DECODERS],
        5,
        draw=figures.comparison,
    ),
    "logit-ablation": Experiment(
        fit,
        [
            {"system": system, "decoder": decoder, "logit_weight": weight}
            for system, decoder in (("bounce", "transformer"), ("springs", "spartan"))
            for weight in (0.0, 1e-6)
        ],
        1,
        draw=figures.logit_ablation,
    ),
    "kl-ablation": Experiment(
        fit,
        [{"system": "dual_particle", "decoder": "mlp", "kl_weight": 10.0**e} for e in (-6, -4, -2, -1)],
        1,
        draw=figures.kl_ablation,
    ),
    "time": Experiment(
        time_to_separate, [{"system": "local_particle", "backend": b} for b in ("auto", "reference")], 1
    ),
}

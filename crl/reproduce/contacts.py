"""Gates that follow the state against a fixed graph, on masses that bump into each other."""

import numpy as np

from crl import metrics
from crl.reproduce import tasks
from crl.reproduce.mechanisms import fit, follow, in_true_order, recovery
from crl.reproduce.runner import Experiment, Figures
from crl.systems import ContactProcess


def fit_contacts(seed: int, mixing: str, noise: str, gates: str) -> Figures:
    """The F1 of the steps counts only edges between different masses, in each test sequence's own regime."""
    task = tasks.contacts(seed, mixing, noise)
    model, test = fit(task, encoder="identity" if mixing == "none" else "auto", gates=gates), task.test()
    assert isinstance(task.process, ContactProcess)
    found = model.local_graphs(test.observations, test.inputs)
    found = in_true_order(found, test.latents, model.transform(test.observations))
    between = ~np.tile(np.eye(task.n_latents, dtype=bool), 2)
    true, found = (
        graphs[np.arange(len(graphs)), :, test.regimes][..., between]
        for graphs in (task.process.local_graphs(test.latents), found)
    )
    weights = follow(model, task)
    return recovery(model, task) | {
        "f1 of the steps": metrics.graph_scores(true, found).f1,
        "held-out loss": float(model.diagnose().held_out_loss or np.nan),
        **{name: weights[name] for name in ("experts", "error", "coverage")},
    }


_CASES = [
    {"mixing": "none", "noise": "none", "gates": "fixed"},
    {"mixing": "leaky", "noise": "none", "gates": "state"},
    *({"mixing": "none", "noise": noise, "gates": "state"} for noise in ("none", *tasks.NOISES)),
]

EXPERIMENTS = {"contacts": Experiment(fit_contacts, _CASES, 1)}

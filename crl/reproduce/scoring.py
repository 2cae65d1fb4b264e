"""A fitted ParameterVAE against a simulation's truth."""

from typing import Any

import numpy as np

from crl.metrics import graph_scores, match_parameters, r2_matrix
from crl.parameters.estimator import ParameterVAE
from crl.systems import Simulation, simulate

_TESTED, TEST_SEED = 5000, 1000


def train_and_test(system: str, count: int, seed: int, **noise: Any) -> tuple[Simulation, Simulation]:
    """`count` trajectories to fit, and others to score."""
    return simulate(system, count, seed=seed, **noise), simulate(
        system, _TESTED, seed=TEST_SEED + seed, **noise
    )


def score(model: ParameterVAE, test: Simulation) -> dict[str, float]:
    """The MCC, and the scores of the edges from parameters to tokens, state by state."""
    params = model.transform(test.states, test.inputs)
    r2 = r2_matrix(test.parameters, params)
    tokens, n_true = len(test.token_names), len(test.parameter_names)
    found = model.local_graphs(test.states, test.inputs)[..., tokens : tokens + params.shape[1]]
    true = test.graphs[..., tokens : tokens + n_true]
    # A spare parameter's edges count as false ones. If the lags differ, the steps that both cover are scored.
    matched = match_parameters(r2)
    found = found[..., [*matched, *np.setdiff1d(range(params.shape[1]), matched)]]
    true = np.pad(true, [(0, 0)] * 3 + [(0, params.shape[1] - n_true)])
    steps = min(found.shape[1], true.shape[1])
    return {"mcc": float(r2.max(1).mean()), **graph_scores(true[:, -steps:], found[:, -steps:])._asdict()}

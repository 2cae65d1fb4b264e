"""`crl demo`: simulate, fit, score and draw."""

from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

from crl import plots
from crl.parameters.estimator import ParameterVAE
from crl.reproduce.scoring import score
from crl.systems import Simulation, simulate
from crl.training import check_device

_SETTINGS: dict[str, Any] = {"max_steps": 700, "kind": "one_step"}
_STORY = """\
A particle on a spring that is slack near the origin. Each trajectory has its own stiffness k and
dampings c_x and c_y. The model sees x, y, vx and vy, and is told only that there are three constants."""


def simulations(seed: int) -> tuple[Simulation, Simulation]:
    """One to fit, and one to score on."""
    return simulate("local_particle", 5000, seed=seed), simulate("local_particle", 5000, seed=seed + 1)


def estimator(seed: int, device: str) -> ParameterVAE:
    return ParameterVAE(3, seed=seed, device=device, **_SETTINGS)


def run(seed: int, device: str | None) -> dict[str, Figure]:
    """Returns the pictures by their file names. Without a `device`, it takes the GPU if there is one."""
    chosen = check_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    print(f"{_STORY}\nTraining on {chosen}.", flush=True)
    train, test = simulations(seed)
    model = estimator(seed, str(chosen)).set_params(verbose=True).fit(train.states)
    scores = score(model, test)
    print(
        f"\nWithout the truth, the model says:\n{model.diagnose()}\n\nAgainst the truth, on new trajectories:"
    )
    print(f"MCC {scores['mcc']:.3f}, and F1 {scores['f1']:.3f} for where each parameter acts (1 is perfect).")

    tokens = train.token_names
    columns = [*tokens, *(f"parameter {n}" for n in range(3))]
    pyplot.switch_backend("agg")
    pictures: dict[str, Any] = {
        "parameters": plots.plot_parameters(
            test.parameters, model.transform(test.states), test.parameter_names
        ),
        "graph": [plots.plot_graph(model.local_graphs(test.states), tokens, columns)],
        "interventions": plots.plot_interventions(model, [[2.0, -1.0, 0.5, 1.5]], 23, names=tokens),
        "training": plots.plot_training(model),
    }
    figures = {f"{name}.png": np.ravel(axes)[0].figure for name, axes in pictures.items()}
    for figure in figures.values():
        pyplot.close(figure)  # It can still be saved, and pyplot no longer keeps it alive.
    return figures

"""How often drawn futures of the simulated motor hold the true one, after five steps of a new motor."""

import numpy as np

from crl.metrics import nonlinear_mcc
from crl.parameters.estimator import ParameterVAE
from crl.reproduce.runner import Experiment, Figures
from crl.systems import simulate

_KNOWN, _AHEAD, _SAMPLES = 5, 20, 200


def fit_bands(noise: float, seed: int) -> Figures:
    """`noise` is that of the process."""
    train, test = (
        simulate("motor", 300, n_steps=50, seed=own, process_noise=noise) for own in (seed, 1000 + seed)
    )
    assert test.inputs is not None
    model = ParameterVAE(3, seed=seed).fit(train.states, inputs=train.inputs)
    known, start = slice(model.lag_ + _KNOWN), slice(_KNOWN, _KNOWN + model.lag_)
    params, std = model.transform(test.states[:, known], test.inputs[:, known], return_std=True)
    usual, strong = (
        np.quantile(
            model.rollout(
                test.states[:, start],
                params,
                _AHEAD,
                gain * test.inputs[:, _KNOWN:],
                n_samples=_SAMPLES,
                std=std,
            ),
            [0.025, 0.975],
            axis=0,
        )
        for gain in (1, 4)
    )
    truth = test.states[:, known.stop : known.stop + _AHEAD]
    covered = ((usual[0] <= truth) & (truth <= usual[1])).mean((0, 2))
    widening = np.median(np.diff(strong, axis=0)[0, :, -1] / np.diff(usual, axis=0)[0, :, -1])
    return {
        "covered at 1": covered[0],
        "covered at 20": covered[-1],
        "widening": float(widening),
        "mcc": nonlinear_mcc(test.parameters, model.transform(test.states, test.inputs)),
    }


EXPERIMENTS = {"bands": Experiment(fit_bands, [{"noise": 0.0}, {"noise": 0.1}], 2)}

"""What a user would try before any network. Each is fitted on one simulation, and scored on another."""

import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

from crl.metrics import nonlinear_mcc
from crl.systems import Simulation
from crl.validation import Floats

# Of the pull of each trajectory's coefficients towards the pooled ones. The baseline gets the best of them.
_RIDGES = (1e-4, 1e-2, 1.0)


def baselines(train: Simulation, test: Simulation, seed: int) -> dict[str, float]:
    """The MCC of independent components of each trajectory's linear model, and of principal components."""
    count = len(train.parameter_names)
    center, spread = train.states.mean((0, 1)), train.states.std((0, 1))
    fitted, new = ((runs.states - center) / spread for runs in (train, test))
    scores = []
    for ridge in _RIDGES:
        ica = make_pipeline(PCA(count, random_state=seed), FastICA(count, random_state=seed))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            ica.fit(_coefficients(fitted, train.inputs, ridge))
        scores.append(nonlinear_mcc(test.parameters, ica.transform(_coefficients(new, test.inputs, ridge))))
    pca = PCA(count, random_state=seed).fit(fitted.reshape(len(fitted), -1))
    return {
        "least squares and ICA": max(scores),
        "PCA": nonlinear_mcc(test.parameters, pca.transform(new.reshape(len(new), -1))),
    }


def _coefficients(states: Floats, inputs: NDArray[np.float32] | None, ridge: float) -> Floats:
    """[trajectory, coefficient]: how each one's affine model of a step differs from the pooled model."""
    states = states.reshape(*states.shape[:2], -1).astype(float)
    drives = [] if inputs is None else [(inputs - inputs.mean((0, 1))) / inputs.std((0, 1))]
    design = np.concatenate([states, *drives, np.ones_like(states[..., :1])], axis=2)[:, :-1]
    change = np.diff(states, axis=1)
    gram, moments = design.swapaxes(1, 2) @ design, design.swapaxes(1, 2) @ change
    residual = moments - gram @ np.linalg.lstsq(gram.sum(0), moments.sum(0), rcond=None)[0]
    return np.linalg.solve(gram + ridge * np.eye(gram.shape[1]), residual).reshape(len(states), -1)

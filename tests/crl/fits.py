"""Very short fits of both models, and all that a user can ask of them."""

import numpy as np

from crl import MechanismMoE, ParameterVAE
from crl.systems import SparseProcess, simulate

MOTOR, STEADY = simulate("motor", 12, n_steps=12), SparseProcess(4, 2).pure(3)


def fit(kind, steps=10, settings=(), **arguments):
    if kind == "parameters":
        model = ParameterVAE(2, lag=1, n_restarts=1, max_steps=steps, **dict(settings))
        return model.fit(MOTOR.states, MOTOR.inputs, **arguments)
    model = MechanismMoE(4, n_restarts=1, max_steps=steps, **dict(settings))
    return model.fit(frames(model), np.array(["a", "b"])[STEADY.regimes], **arguments)


def frames(model):
    x = STEADY.observations
    return (
        np.sin(x[..., :1, None] + x[..., :, None] * np.arange(16).reshape(4, 4))
        if model.encoder == "convolutional"
        else x
    )


def answers(model):
    if isinstance(model, ParameterVAE):
        values = model.transform(MOTOR.states, MOTOR.inputs, return_std=True)
        future = model.rollout(MOTOR.states[:, :1], values[0], 3, MOTOR.inputs)
        numbers = [*values, future, model.local_graphs(MOTOR.states, MOTOR.inputs), model.used_]
    else:
        x = frames(model)
        numbers = [
            model.transform(x),
            *model.mixing(x[0], return_std=True),
            model.graphs(),
            model.diagnose(x[0]).outside,
        ]
    return [*numbers, str(model.diagnose()), model.history_.to_csv(), model.get_params()]

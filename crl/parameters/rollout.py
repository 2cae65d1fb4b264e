"""What-if trajectories."""

from typing import Any, NamedTuple

import numpy as np
import torch

from crl.parameters.dynamics import Dynamics
from crl.parameters.transitions import Sizes
from crl.validation import Floats, as_floats, check_integer


class Start(NamedTuple):
    frames: Floats  # [trajectory, token, feature, lag]
    params: Floats  # [trajectory, parameter]
    inputs: Floats  # [trajectory, input, lag + steps - 1]
    batched: bool


def check_start(
    x0: Any, params: Any, steps: int, inputs: Any, frame: tuple[int, ...], sizes: Sizes, missing: bool
) -> Start:
    """`missing` allows NaN among the inputs."""
    length = sizes.lag + check_integer("steps", steps, minimum=1) - 1
    x0, params = as_floats(x0, "x0"), as_floats(params, "params")
    if sizes.lag == 1 and x0.shape == frame:
        x0 = x0[None]
    elif sizes.lag == 1 and x0.shape[1:] == frame and len(x0) != 1:
        x0 = x0[:, None]
    if (inputs is None) != (sizes.inputs == 0):
        raise ValueError(f"The model was fitted with {sizes.inputs} inputs, and rollout needs as many.")
    inputs = np.zeros((length, 0)) if inputs is None else as_floats(inputs, "inputs", missing)
    inputs = inputs[..., :length, :] if inputs.ndim > 1 else inputs

    arguments = {
        "x0": (x0, (sizes.lag, *frame)),
        "params": (params, (sizes.params,)),
        "inputs": (inputs, (length, sizes.inputs)),
    }
    counts = {}
    for name, (array, shape) in arguments.items():
        if array.shape[1:] == shape and len(array) > 0:
            counts[name] = len(array)
        elif array.shape != shape:
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"{name} must have shape [trajectory, {wanted}], but has {list(array.shape)}.")
    if len(set(counts.values()) - {1}) > 1:
        raise ValueError(f"The arguments differ in their numbers of trajectories: {counts}.")
    count = max(counts.values(), default=1)
    x0, params, inputs = (np.broadcast_to(array, (count, *shape)) for array, shape in arguments.values())
    frames = np.moveaxis(x0.reshape(count, sizes.lag, sizes.tokens, sizes.features), 1, -1)
    return Start(frames, params, inputs.swapaxes(1, 2), bool(counts))


@torch.no_grad()
def roll_out(dynamics: Dynamics, start: Start) -> Floats:
    """Returns [trajectory, step, token, feature]."""
    past, params, inputs = (torch.tensor(np.array(part)) for part in start[:3])
    lag, frames = past.shape[-1], []
    for t in range(inputs.shape[-1] - lag + 1):
        frames.append(frame := dynamics(past, params, inputs[..., t : t + lag])[0])
        if not (finite := frame.isfinite().all((1, 2))).all():
            raise ValueError(
                f"The rollout of trajectory {finite.int().argmin()} blew up at step {t + 1}. Take fewer "
                "steps, or start with states and parameters like those that were fitted."
            )
        past = torch.cat([past[..., 1:], frame[..., None]], -1)
    return torch.stack(frames, 1).numpy()

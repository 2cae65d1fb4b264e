"""What-if trajectories."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl.parameters.dynamics import Dynamics
from crl.parameters.transitions import Sizes
from crl.validation import as_floats, check_integer


class Start(NamedTuple):
    """In float64 on the CPU, and with the gradients of the tensors that it was made from."""

    frames: Tensor  # [trajectory, lag, variable]
    params: Tensor  # [trajectory, parameter]
    inputs: Tensor  # [trajectory, lag + steps - 1, input]
    std: Tensor | None = None  # Of the parameters.

    @property
    def steps(self) -> int:
        return self.inputs.shape[1] - self.frames.shape[1] + 1

    @property
    def needs_gradients(self) -> bool:
        return any(part is not None and part.requires_grad for part in self)


def check_start(
    x0: Any,
    params: Any,
    std: Any,
    steps: int,
    inputs: Any,
    frame: tuple[int, ...],
    sizes: Sizes,
    missing: bool,
) -> tuple[Start, bool]:
    """`missing` allows NaN among the inputs. Also returns whether any argument has a trajectory axis."""
    length = sizes.lag + check_integer("steps", steps, minimum=1) - 1
    x0, params = as_tensor(x0, "x0"), as_tensor(params, "params")
    if sizes.lag == 1 and x0.shape == frame:
        x0 = x0[None]
    elif sizes.lag == 1 and x0.shape[1:] == frame and len(x0) != 1:
        x0 = x0[:, None]
    if (inputs is None) != (sizes.inputs == 0):
        raise ValueError(f"The model was fitted with {sizes.inputs} inputs, and rollout needs as many.")
    inputs = (
        torch.zeros(length, 0, dtype=torch.float64)
        if inputs is None
        else as_tensor(inputs, "inputs", missing)
    )
    if (
        sizes.inputs == length == 1
        and inputs.shape == (len(x0), 1)
        and x0.ndim > len(frame) + 1
        and len(x0) > 1
    ):
        raise ValueError(
            "inputs may hold one row a trajectory, or one a frame. Pass it as [trajectory, time, 1]."
        )
    if sizes.inputs == 1 and (inputs.ndim == 1 or (inputs.ndim == 2 and inputs.shape[1] > 1)):
        inputs = inputs[..., None]
    inputs = inputs[..., :length, :] if inputs.ndim > 1 else inputs

    arguments = {
        "x0": (x0, (sizes.lag, *frame)),
        "params": (params, (sizes.params,)),
        "inputs": (inputs, (length, sizes.inputs)),
    }
    if std is not None:
        arguments["std"] = (as_tensor(std, "std"), (sizes.params,))
        if (arguments["std"][0] < 0).any():
            raise ValueError("std must not be negative. Take it from transform(..., return_std=True).")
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
    x0, *others = (array.expand(count, *shape) for array, shape in arguments.values())
    return Start(x0.flatten(2), *others), bool(counts)


def as_tensor(values: Any, name: str, missing: bool = False) -> Tensor:
    checked = as_floats(values, name, missing)
    if isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled():
        return values.to("cpu", torch.float64)
    return torch.from_numpy(np.ascontiguousarray(checked).reshape(checked.shape))


def roll_out(dynamics: Dynamics, start: Start) -> Tensor:
    """Returns [trajectory, step, variable]."""
    result = dynamics.unroll(start.frames, dynamics.prepare(start.params), start.inputs)
    if not (finite := result.isfinite().all(2)).all():
        step = int(finite.all(0).int().argmin())
        raise ValueError(
            f"The rollout of trajectory {finite[:, step].int().argmin()} blew up at step {step + 1}. Take "
            "fewer steps, or start with states and parameters like those that were fitted."
        )
    return result

"""A simulation's record, and the steps that the systems share in making one.

Each system is a module with

- ``N_STEPS`` and ``LAG``, its default length and the number of frames that a step reads;
- ``step(state, parameters, inputs)``, a pure float64 function over a leading trajectory axis;
- ``run(rng, n_trajectories, n_steps, kicks)``, which returns a `Simulation`. `kicks` is None, or the process
  noise ``[trajectory, n_steps, ...]`` that is added to each frame as it is reached.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """Trajectories of one system, with the truth behind them.

    Attributes
    ----------
    states : float32 array
        ``[trajectory, time, variable]`` where each variable is a token, or
        ``[trajectory, time, object, feature]`` where each object is one.
    parameters : float32 array, ``[trajectory, parameter]``
        The hidden constants of each trajectory.
    graphs : bool array, ``[trajectory, time - lag, token, token + n_parameters + n_inputs]``
        ``graphs[n, t]`` marks the non-zeros of the Jacobian of the step that gives frame ``t + lag``.
        The row depends on the column.
    inputs : float32 array, ``[trajectory, time, input]``, or None
        Known drives. ``inputs[n, t]`` drives the step from frame ``t`` to frame ``t + 1``.
    token_names : tuple of str
    parameter_names : tuple of str
    lag : int
        The number of past frames on which a frame depends.
    """

    states: NDArray[np.float32]
    parameters: NDArray[np.float32]
    graphs: Bools
    inputs: NDArray[np.float32] | None
    token_names: tuple[str, ...]
    parameter_names: tuple[str, ...]
    lag: int

    def __repr__(self) -> str:
        inputs = None if self.inputs is None else list(self.inputs.shape)
        return (
            f"Simulation(states={list(self.states.shape)}, inputs={inputs}, lag={self.lag}, "
            f"token_names={self.token_names}, parameter_names={self.parameter_names})"
        )


def unroll(
    step: Callable[..., Floats],
    start: Floats,
    parameters: Floats,
    n_steps: int,
    kicks: Floats | None = None,
    inputs: Floats | None = None,
) -> Floats:
    """Apply `step` repeatedly, and return ``[trajectory, n_steps, ...]`` with `start` as the first frame."""
    states = np.empty((len(start), n_steps, *start.shape[1:]))
    states[:, 0] = state = start
    for t in range(n_steps - 1):
        state = step(state, parameters, None if inputs is None else inputs[:, t])
        states[:, t + 1] = state = state if kicks is None else state + kicks[:, t + 1]
    return states


def graph_of(parents: Mapping[str, Sequence[str]], parameters_and_inputs: Sequence[str]) -> Bools:
    """Turn each token's named parents into a graph. Every token also depends on itself."""
    columns = [*parents, *parameters_and_inputs]
    graph = np.eye(len(parents), len(columns), dtype=bool)
    for row, names in zip(graph, parents.values(), strict=True):
        row[[columns.index(name) for name in names]] = True
    return graph


def record(
    states: Floats,
    parameters: Floats,
    graphs: Bools,
    token_names: tuple[str, ...],
    parameter_names: tuple[str, ...],
    *,
    inputs: Floats | None = None,
    lag: int = 1,
) -> Simulation:
    """Round to float32, and repeat `graphs` over the trajectories and steps that share it."""
    n_trajectories, n_steps = states.shape[:2]
    return Simulation(
        states=states.astype(np.float32),
        parameters=parameters.astype(np.float32),
        graphs=np.broadcast_to(graphs, (n_trajectories, n_steps - lag, *graphs.shape[-2:])).copy(),
        inputs=None if inputs is None else inputs.astype(np.float32),
        token_names=token_names,
        parameter_names=parameter_names,
        lag=lag,
    )

"""Four water tanks in a row. A pump fills the first, valves join them, and the last one drains."""

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 48
LAG = 1
DT = 0.1
VALVE = (0.4, 1.2)
DRAIN = 0.5
LAMINAR_HEAD = 0.1
START_LEVEL = (0.5, 4.0)
PUMP, PUMP_HOLD = (0.0, 1.5), 8  # The pump gets a new setting every so many steps.
PARAMETERS = ("valve_01", "valve_12", "valve_23")
PARENTS = {
    "tank_0": ("tank_1", "valve_01", "pump"),
    "tank_1": ("tank_0", "tank_2", "valve_01", "valve_12"),
    "tank_2": ("tank_1", "tank_3", "valve_12", "valve_23"),
    "tank_3": ("tank_2", "valve_23"),
}


def step(state: Floats, parameters: Floats, inputs: Floats) -> Floats:
    """Take one Euler step of the levels ``[trajectory, tank]``."""
    flows = [inputs, parameters * _flow(-np.diff(state, axis=1)), DRAIN * _flow(state[:, -1:])]
    return state - DT * np.diff(np.concatenate(flows, axis=1), axis=1)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    parameters = rng.uniform(*VALVE, (n_trajectories, len(PARAMETERS)))
    start = rng.uniform(*START_LEVEL, (n_trajectories, len(PARENTS)))
    pump = rng.uniform(*PUMP, (n_trajectories, n_steps // PUMP_HOLD + 1, 1))[
        :, np.arange(n_steps) // PUMP_HOLD
    ]
    states = unroll(step, start, parameters, n_steps, kicks, pump)
    graph = graph_of(PARENTS, (*PARAMETERS, "pump"))
    return record(states, parameters, graph, tuple(PARENTS), PARAMETERS, inputs=pump)


def _flow(head: Floats) -> Floats:
    """Torricelli's square root, which turns linear under a small head."""
    return head / np.sqrt(np.hypot(head, LAMINAR_HEAD))

"""Lotka-Volterra populations with crowding among the prey, counted monthly. Rates are per year."""

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 120
LAG = 1
DT = 1 / 12
PREY_GROWTH = (0.4, 0.8)
PREDATOR_DEATH = (0.5, 1.0)
PREDATION = 2e-3  # per predator
CONVERSION = 4e-4  # per prey
CAPACITY = 10_000.0
START_MEDIAN = (2000.0, 250.0)
START_LOG_STD = 0.4
PARAMETERS = ("prey_growth", "predator_death")
PARENTS = {"prey": ("predators", "prey_growth"), "predators": ("prey", "predator_death")}


def step(state: Floats, parameters: Floats, inputs: None = None) -> Floats:
    """Advance ``[trajectory, (prey, predators)]``.

    The rates per head are held for the month, which keeps both populations positive.
    """
    prey, predators = state.T
    growth, death = parameters.T
    rates = [growth * (1 - prey / CAPACITY) - PREDATION * predators, CONVERSION * prey - death]
    return state * np.exp(DT * np.stack(rates, axis=1))


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    low, high = np.transpose([PREY_GROWTH, PREDATOR_DEATH])
    parameters = rng.uniform(low, high, (n_trajectories, len(PARAMETERS)))
    start = rng.lognormal(np.log(START_MEDIAN), START_LOG_STD, (n_trajectories, len(PARENTS)))
    states = unroll(step, start, parameters, n_steps, kicks)
    return record(states, parameters, graph_of(PARENTS, PARAMETERS), tuple(PARENTS), PARAMETERS)

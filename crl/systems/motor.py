"""A DC motor that turns a load through an elastic coupling, under a known voltage. All in SI units."""

import numpy as np

from crl.systems.simulation import Floats, Simulation, graph_of, record, unroll

N_STEPS = 200
LAG = 1
DT = 1e-3
RESISTANCE = (1.5, 3.0)
STIFFNESS = (0.05, 0.15)
LOAD_INERTIA = (2e-5, 6e-5)
INDUCTANCE = 0.01
MOTOR_CONSTANT = 0.05  # torque per ampere, and back EMF per rad/s
ROTOR_INERTIA = 2e-5
LOAD_DRAG = 1e-4
SUPPLY_VOLTAGE = 24.0
COMMAND_MEAN_DURATION = 0.04
DRIVER_TIME_CONSTANT = 5e-3
START_STD = (1.0, 10.0, 0.05, 10.0)
START_SHARED_STD = (0.0, 200.0, 0.0, 200.0)  # one draw for both ends of the shaft
PARAMETERS = ("resistance", "stiffness", "load_inertia")
PARENTS = {
    "current": ("motor_speed", "resistance", "voltage"),
    "motor_speed": ("current", "shaft_torque"),
    "shaft_torque": ("motor_speed", "load_speed", "stiffness"),
    "load_speed": ("shaft_torque", "load_inertia"),
}


def step(state: Floats, parameters: Floats, inputs: Floats) -> Floats:
    """Take one Euler step of ``[trajectory, (current, motor_speed, shaft_torque, load_speed)]``."""
    current, motor_speed, shaft_torque, load_speed = state.T
    resistance, stiffness, load_inertia = parameters.T
    rates = [
        (inputs[:, 0] - resistance * current - MOTOR_CONSTANT * motor_speed) / INDUCTANCE,
        (MOTOR_CONSTANT * current - shaft_torque) / ROTOR_INERTIA,
        stiffness * (motor_speed - load_speed),
        (shaft_torque - LOAD_DRAG * load_speed) / load_inertia,
    ]
    return state + DT * np.stack(rates, axis=1)


def run(rng: np.random.Generator, n_trajectories: int, n_steps: int, kicks: Floats | None) -> Simulation:
    low, high = np.transpose([RESISTANCE, STIFFNESS, LOAD_INERTIA])
    parameters = rng.uniform(low, high, (n_trajectories, len(PARAMETERS)))
    start = rng.normal(0, START_STD, (n_trajectories, len(PARENTS)))
    start += rng.standard_normal((n_trajectories, 1)) * START_SHARED_STD
    voltage = _draw_voltage(rng, n_trajectories, n_steps)
    states = unroll(step, start, parameters, n_steps, kicks, voltage)
    graph = graph_of(PARENTS, (*PARAMETERS, "voltage"))
    return record(states, parameters, graph, tuple(PARENTS), PARAMETERS, inputs=voltage)


def _draw_voltage(rng: np.random.Generator, n_trajectories: int, n_steps: int) -> Floats:
    """Draw a command that jumps at random times, and let the driver follow it with a first-order lag."""
    voltage = np.empty((n_trajectories, n_steps, 1))
    command = output = rng.uniform(-SUPPLY_VOLTAGE, SUPPLY_VOLTAGE, n_trajectories)
    for t in range(n_steps):
        voltage[:, t, 0] = output
        jumps = rng.random(n_trajectories) < DT / COMMAND_MEAN_DURATION
        command = np.where(jumps, rng.uniform(-SUPPLY_VOLTAGE, SUPPLY_VOLTAGE, n_trajectories), command)
        output = output + DT / DRIVER_TIME_CONSTANT * (command - output)
    return voltage

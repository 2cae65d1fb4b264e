from itertools import product

import numpy as np
from numpy.testing import assert_allclose

from crl.systems import motor, simulate
from crl.systems.simulation import unroll


def test_a_steady_voltage_gives_the_textbook_speed_at_every_corner_of_the_ranges():
    parameters = np.array(list(product(motor.RESISTANCE, motor.STIFFNESS, motor.LOAD_INERTIA)))
    voltage = np.full((len(parameters), 5000, 1), 12.0)
    final = unroll(motor.step, np.zeros((len(parameters), 4)), parameters, 5000, inputs=voltage)[:, -1]

    speed = 12 / (motor.MOTOR_CONSTANT + parameters[:, 0] * motor.LOAD_DRAG / motor.MOTOR_CONSTANT)
    torque = motor.LOAD_DRAG * speed
    assert_allclose(final.T, [torque / motor.MOTOR_CONSTANT, speed, torque, speed], rtol=1e-6)


def test_supplied_power_is_stored_or_lost_as_heat():
    simulation = simulate("motor", 10)
    states, inputs = simulation.states[:, 50].astype(float), simulation.inputs[:, 50].astype(float)
    resistance, stiffness, load_inertia = simulation.parameters.T.astype(float)
    rates = (motor.step(states, simulation.parameters.astype(float), inputs) - states) / motor.DT

    # The stored energy is Σ capacity·state²/2.
    capacity = np.broadcast_arrays(motor.INDUCTANCE, motor.ROTOR_INERTIA, 1 / stiffness, load_inertia)
    stored = np.sum(np.transpose(capacity) * states * rates, axis=1)
    current, load_speed = states[:, 0], states[:, 3]
    heat = resistance * current**2 + motor.LOAD_DRAG * load_speed**2
    assert_allclose(stored + heat, inputs[:, 0] * current, atol=1e-8)


def test_the_voltage_is_bounded_smooth_and_varied():
    voltage = simulate("motor", 200).inputs[..., 0]
    assert np.abs(voltage).max() <= motor.SUPPLY_VOLTAGE
    assert np.abs(np.diff(voltage)).max() < motor.SUPPLY_VOLTAGE / 2
    assert np.median(np.ptp(voltage, axis=1)) > motor.SUPPLY_VOLTAGE

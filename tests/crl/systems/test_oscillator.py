import numpy as np
import pytest
from numpy.testing import assert_allclose

from crl.systems import oscillator, simulate
from crl.systems.oscillator import DAMPING, DT


def test_a_kick_from_rest_gives_the_damped_sine():
    stiffness = np.array([[1.3]])
    positions = [np.zeros((1, 1)), oscillator.step(np.zeros((1, 2, 1)), stiffness, np.array([[2.0]]))]
    for _ in range(98):
        positions.append(oscillator.step(np.stack(positions[-2:], axis=1), stiffness))

    time, frequency = DT * np.arange(100), np.sqrt(1.3 - DAMPING**2 / 4)
    expected = 2 / frequency * np.exp(-DAMPING * time / 2) * np.sin(frequency * time)
    assert_allclose(np.ravel(positions), expected, atol=1e-12)


def test_the_amplitude_is_steady_from_the_first_frame_to_the_last():
    simulation = simulate("oscillator", 4000, n_steps=200)
    twice_potential_energy = simulation.parameters * simulation.states[..., 0] ** 2
    assert_allclose(twice_potential_energy.mean(axis=0), 1, rtol=0.1)


def test_the_noise_is_two_percent_of_the_signal(monkeypatch):
    noisy = simulate("oscillator", 200).states
    monkeypatch.setattr(oscillator, "NOISE_FRACTION", 0.0)
    clean = simulate("oscillator", 200).states
    assert (noisy - clean).std() / clean.std() == pytest.approx(0.02, rel=0.05)


def test_the_spectrum_peaks_at_the_natural_frequency():
    simulation = simulate("oscillator", 15, n_steps=4000)
    spectrum = np.abs(np.fft.rfft(simulation.states[..., 0]))
    peak = 2 * np.pi * np.fft.rfftfreq(4000, DT)[spectrum.argmax(axis=1)]
    assert_allclose(peak, np.sqrt(simulation.parameters[:, 0]), atol=DAMPING)

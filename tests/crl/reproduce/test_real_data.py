"""The experiments on real recordings, from the raw files to their figures, with very short fits."""

from functools import partial

import numpy as np
import pytest

from crl import MechanismMoE, ParameterVAE
from crl.reproduce import gait, nctrl, parameters, vehicles

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(parameters, "ParameterVAE", partial(ParameterVAE, max_steps=300, n_restarts=1))
    for module in (gait, vehicles):
        monkeypatch.setattr(module, "MechanismMoE", partial(MechanismMoE, max_steps=20, n_restarts=1))


@pytest.mark.long
def test_the_parameter_of_a_ball_follows_its_drag(recordings):
    """Chance gives correlations of about 0.3."""
    figures = parameters.fit_ball_drops(0, recordings)
    assert np.isfinite(list(figures.values())).all()
    assert figures["rollouts"]
    assert figures["against drag"] > 0.8
    assert figures["between drops"] > 0.8


def test_the_experts_follow_a_gait_better_than_the_baseline_on_record(recordings):
    figures = gait.fit_gait(0, recordings)
    assert figures["components, five"] == pytest.approx(0.923, abs=1e-3)
    assert figures["experts, five"] > figures["components, five"]
    assert figures["experts, 127_37"] > figures["components, 127_37"]


def test_the_experts_know_a_new_performers_gait_better_than_the_baseline_on_record(recordings):
    figures = gait.fit_without(16, 0, recordings)
    assert figures["components, run"] == pytest.approx(0.853, abs=1e-3)
    assert figures["run"] > figures["components, run"]
    assert figures["speed"] > 0.95
    assert figures["worst speed"] > 0.85


@pytest.mark.parametrize("fit", [gait.fit_gait_baselines, vehicles.fit_vehicle_baselines])
def test_the_baselines_give_correlations(fit, recordings, monkeypatch):
    monkeypatch.setattr(nctrl, "_STEPS", 5)
    figures = fit(0, recordings)
    assert (np.abs(list(figures.values())) <= 1).all()
    assert max(value for name, value in figures.items() if "least squares" in name) > 0.5


def test_the_experts_follow_a_turn_better_than_the_baseline_on_record(recordings):
    figures = vehicles.fit_vehicles(0, recordings)
    assert figures["components"] == pytest.approx(0.978, abs=1e-3)
    assert figures["experts"] > figures["components"]

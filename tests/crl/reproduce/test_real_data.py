"""The experiments on real recordings, from the raw files to their figures, with very short fits."""

from functools import partial

import numpy as np
import pytest

from crl import MechanismMoE, ParameterVAE
from crl.reproduce import gait, parameters, vehicles

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(parameters, "ParameterVAE", partial(ParameterVAE, max_steps=20, n_restarts=1))
    for module in (gait, vehicles):
        monkeypatch.setattr(module, "MechanismMoE", partial(MechanismMoE, max_steps=20, n_restarts=1))


def test_ball_drops(recordings):
    figures = parameters.fit_ball_drops(0, recordings)
    assert np.isfinite(list(figures.values())).all()
    assert figures["lag"] == 1


def test_the_baselines_are_those_on_record(recordings):
    assert gait.fit_gait(0, recordings)["components, five"] == pytest.approx(0.923, abs=1e-3)
    assert gait.fit_without(35, 0, recordings)["components, run"] == pytest.approx(0.892, abs=1e-3)
    assert vehicles.fit_vehicles(0, recordings)["components"] == pytest.approx(0.978, abs=1e-3)

"""The experiments of ParameterVAE, cut very short."""

import math

import pandas as pd
import pytest
from matplotlib import image

from crl.reproduce import figures, paper, scoring
from crl.reproduce.classical import baselines
from crl.systems import simulate


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(paper, "_TRAINED", 20)
    monkeypatch.setattr(paper, "_STEPS", dict.fromkeys(paper._STEPS, 2))
    monkeypatch.setattr(paper, "_STEPS_WHEN_TIMED", 2)
    monkeypatch.setattr(scoring, "_TESTED", 60)


@pytest.mark.usefixtures("short")
@pytest.mark.parametrize("name", ["comparison", "logit-ablation", "kl-ablation"])
def test_an_experiment_draws_its_figure(name, tmp_path):
    experiment = paper.EXPERIMENTS[name]
    case = {**experiment.cases[0], "seed": 0}
    experiment.draw(pd.DataFrame([case | experiment.fit(**case, folder=tmp_path)]), tmp_path)
    pictures = {path.stem for path in tmp_path.glob("*.png") if image.imread(path).std() > 0.05}
    assert pictures == {name} | ({"maps"} if name == "comparison" else set())
    assert (tmp_path / "map-mlp.csv").exists() == (
        case["system"] == figures.SYSTEM_OF_MAPS and len(case) == 3
    )


@pytest.mark.usefixtures("short")
def test_the_timed_fit_uses_the_back_end_that_it_names():
    model, test = paper._fit("local_particle", 0, "reference", 2)
    assert {part.backend for part in model._model.network.modules() if hasattr(part, "backend")} == {
        "reference"
    }
    assert model.seconds_to(2, test) == math.inf
    assert model.seconds_to(-math.inf, test) == model.snapshots[0].seconds


@pytest.mark.parametrize(("system", "solved"), [("motor", True), ("rotors", False)])
def test_least_squares_solves_a_linear_system_and_no_other(system, solved):
    scores = baselines(simulate(system, 500), simulate(system, 500, seed=1), 0)
    assert scores["least squares and ICA"] > 0.95 if solved else max(scores.values()) < 0.5

"""ParameterVAE on measured curves."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import crl
from crl import ParameterVAE
from crl.reproduce import measured

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def decays(count, seed, noise=0.02, even=False):
    """Padded with NaN. Returns the values, the times, the rates and the true curves."""
    rng = np.random.default_rng(seed)
    rate = rng.uniform(0.15, 0.45, count)
    times = np.sort(rng.uniform(0, 10, (count, 12))) * (np.arange(12) > 0)
    times = (
        np.tile(np.arange(12.0), (count, 1))
        if even
        else np.where(np.arange(12) < 9 + np.arange(count)[:, None] % 4, times, np.nan)
    )
    true = np.exp(-rate[:, None] * times)[..., None]
    return true + noise * rng.normal(size=true.shape), times, rate, true


X, TIMES, RATE, TRUE = decays(40, 0)
NEW, NEW_TIMES, NEW_RATE, NEW_TRUE = decays(60, 1)


@pytest.fixture(scope="module")
def model():
    return ParameterVAE(1).fit(X, times=TIMES, names=["level"])


def quick(n_params=1, **settings):
    return ParameterVAE(n_params, **{"max_steps": 4} | settings)


def test_the_parameter_follows_the_rate_and_is_trusted(model):
    assert spearmanr(model.transform(NEW, times=NEW_TIMES)[:, 0], NEW_RATE).statistic < -0.95
    diagnosis = model.diagnose()
    assert (model.kind_, diagnosis.good_fit) == ("rollout", True)
    assert diagnosis.error < min(0.03, diagnosis.pca_error)
    assert "the rollout model, because the times are uneven" in diagnosis.verdict


def test_reconstruct_removes_noise_fills_gaps_and_keeps_padding(model):
    filled = model.reconstruct(np.where(np.arange(12)[:, None] % 3 == 1, np.nan, NEW), times=NEW_TIMES)
    assert np.array_equal(np.isnan(filled), np.isnan(NEW))
    assert np.nanstd(filled - NEW_TRUE) < 0.015


def test_a_forecast_covers_what_it_says(model):
    ahead, rng = np.array([10.5, 11, 12]) - 4, np.random.default_rng(2)
    early = np.where(NEW_TIMES < 6, NEW_TIMES, np.nan)
    band = model.forecast(np.where(early[..., None] >= 0, NEW, np.nan), ahead, times=early)
    later = rng.normal(np.exp(-NEW_RATE[:, None] * ahead), 0.02)[..., None]
    assert 0.9 <= np.mean((band.lower < later) & (later < band.upper)) <= 0.99
    assert np.mean(band.upper - band.lower) < 0.15
    with pytest.raises(ValueError, match="must lie after the end"):
        model.forecast(NEW, [1.0], times=NEW_TIMES)


def test_noise_and_far_recordings_are_outside_with_wide_spreads(model):
    assert model.assess(NEW, times=NEW_TIMES)["outside"].mean() < 0.05
    noise = np.random.default_rng(0).normal(0.5, 0.3, NEW.shape) + 0 * NEW
    for strange in (noise, np.exp(0.2 * NEW_TIMES)[..., None]):
        assert model.assess(strange, times=NEW_TIMES)["outside"].all()
        assert (model.transform(strange, times=NEW_TIMES, return_std=True)[1] >= 1).all()


def test_the_equation_is_that_of_a_decay(model):
    (equation,) = model.equations(X, times=TIMES)
    expected = {"1": 0, "level": -RATE.mean(), "parameter_0 * level": RATE.std()}
    assert {"1": 0} | equation.terms == pytest.approx(expected, abs=0.03)
    assert equation.explained > 0.9
    assert str(equation).startswith("d(level)/dt = -0.")


def test_calibrate_gives_physical_units_from_five_recordings(model):
    calibration = model.calibrate(X, np.where(np.arange(40) < 5, RATE, np.nan), times=TIMES)
    assert np.std(calibration(model.transform(NEW, times=NEW_TIMES)) - NEW_RATE) < 0.025
    with pytest.raises(ValueError, match="at least 3"):
        model.calibrate(X[:2], RATE[:2], times=TIMES[:2])


def test_a_rollout_follows_the_parameter(model):
    at, params = np.linspace(0, 8, 9), model.transform(X, times=TIMES)
    frames = model.rollout([1.0], params, 8, times=at)[..., 0]
    assert np.std(frames - np.exp(-RATE[:, None] * at[1:])) < 0.025


def test_groups_pool_their_evidence(model):
    twice = np.repeat(NEW[:1], 4, 0), np.repeat(NEW_TIMES[:1], 4, 0)
    alone, pooled = (
        model.transform(twice[0], None, True, times=twice[1], groups=g)[1] for g in (None, [0] * 4)
    )
    np.testing.assert_allclose(pooled, alone / 2, rtol=0.05)


def test_it_is_saved_and_pickled_whole(model, tmp_path):
    model.save(tmp_path / "model")
    for other in (crl.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for method in ("transform", "reconstruct", "assess"):
            np.testing.assert_array_equal(*(getattr(m, method)(NEW, times=NEW_TIMES) for m in (model, other)))
        assert str(other.diagnose()) == str(model.diagnose())


def test_times_are_needed_again_and_must_be_in_range(model):
    with pytest.raises(ValueError, match="Pass times here as well"):
        model.transform(NEW)
    with pytest.raises(ValueError, match="unit and its origin"):
        model.transform(NEW, times=60 * NEW_TIMES)


def test_units_and_dates_change_nothing():
    expected = quick().fit_transform(X, times=TIMES)
    dates = 3600 * TIMES + 1e6 * np.arange(40)[:, None]
    np.testing.assert_allclose(quick().fit_transform(1e-9 * X + 1e-7, times=dates), expected, atol=0.02)


def test_a_log_scale_keeps_predictions_positive_and_refuses_negative_values():
    model = quick(log_scale=True).fit(TRUE, times=TIMES)
    assert (model.forecast(TRUE, 3, times=TIMES).lower > 0).all()
    with pytest.raises(ValueError, match=r"holds -.* log scale"):
        quick(log_scale=[0]).fit(TRUE - 0.5, times=TIMES)
    with pytest.raises(ValueError, match="log_scale names 'y'"):
        quick(log_scale=["y"]).fit(TRUE, times=TIMES)


@pytest.mark.parametrize("kind", ["one_step", "rollout"])
def test_both_models_answer_everything_for_objects_with_inputs(kind):
    rng = np.random.default_rng(0)
    states, inputs = rng.normal(size=(8, 12, 2, 2)).cumsum(1), rng.normal(size=(8, 12, 1))
    model = quick(2, kind=kind, lag=1, n_restarts=1, forbid=[(0, 1)]).fit(states, inputs)
    states[:, 4, 0] = np.nan
    assert model.kind_ == kind
    assert np.isfinite(model.reconstruct(states, inputs)).all()
    assert model.forecast(states, 3, inputs, future_inputs=inputs[:, :3]).upper.shape == (8, 3, 2, 2)
    assert model.rollout(states[:, :1], [0, 0], 3, inputs).shape == (8, 3, 2, 2)
    graphs = model.local_graphs(states, inputs)
    assert graphs.shape == (8, 11, 2, 5)
    assert not graphs[..., 1, 0].any()
    assert [each.variable for each in model.equations(states, inputs)] == ["x0[0]", "x0[1]", "x1[0]", "x1[1]"]
    assert -3 < model.score(states, inputs) < 0


def test_columns_are_matched_by_name():
    frames = [pd.DataFrame(x, columns=["a", "b"]) for x in np.random.default_rng(0).normal(size=(8, 9, 2))]
    swapped = [frame[["b", "a"]] for frame in frames]
    model = quick(lag=1, n_restarts=1).fit(frames[:4] + swapped[4:])
    np.testing.assert_array_equal(model.transform(swapped), model.transform([f.to_numpy() for f in frames]))
    pd.testing.assert_frame_equal(model.reconstruct(swapped)[0], swapped[0])
    with pytest.raises(ValueError, match="has no column 'b'"):
        model.transform([frame.rename(columns={"b": "c"}) for frame in frames])


def test_pipelines_and_searches_pass_the_times_on():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(quick(), Ridge()).fit(X, RATE, times=TIMES)
        search = GridSearchCV(quick(), {"n_params": [1, 2]}, cv=2, error_score="raise", refit=False)
        assert pipeline.predict(NEW, times=NEW_TIMES).shape == (60,)
        assert -0.5 < search.fit(X, times=TIMES).best_score_ < 0


@pytest.mark.slow
def test_noisy_even_curves_get_rollouts_and_the_right_number_of_parameters():
    model = ParameterVAE("auto", max_steps=150).fit(decays(40, 0, even=True)[0])
    assert (model.kind_, model.n_params_) == ("rollout", 1)
    assert "one-step model's error" in model.diagnose().reason


@pytest.mark.slow
def test_doses_act_at_their_own_times():
    train, test = (measured.doses(np.random.default_rng(seed), 40) for seed in (0, 1))
    model = ParameterVAE(2).fit(train.X, train.inputs, times=train.times)
    found = model.transform(test.X, test.inputs, times=test.times)
    assert spearmanr(found[:, 0], test.truth).statistic < -0.9
    assert model.diagnose().error < 0.5 * model.diagnose().pca_error


@pytest.mark.slow
def test_a_hidden_speed_and_random_starts_are_no_parameters():
    curves = measured.swings(np.random.default_rng(0), 30)
    found = ParameterVAE(1).fit_transform(curves.X, times=curves.times)
    assert abs(spearmanr(found[:, 0], curves.truth).statistic) > 0.95


@pytest.mark.slow
@pytest.mark.long
def test_rollouts_prune_the_edges_that_are_not_there():
    rng, t = np.random.default_rng(0), np.linspace(0, 5, 15)
    rate, speed = rng.uniform(0.3, 1, (2, 40, 1))
    X = np.stack([np.exp(-rate * t), np.tanh(speed * t)], 2) + rng.normal(0, 0.02, (40, 15, 2))
    model = ParameterVAE(2, kind="rollout").fit(X)
    acts_on = model.local_graphs(X)[0, 0, :, 2:]
    assert acts_on.sum(0).tolist() == acts_on.sum(1).tolist() == [1, 1]
    assert abs(spearmanr(model.transform(X)[:, acts_on[0].argmax()], rate).statistic) > 0.95


def test_the_one_step_model_fills_gaps_forecasts_and_knows_noise():
    rng = np.random.default_rng(0)
    k, states = rng.uniform(0.5, 2, 100), [rng.normal(size=(100, 2))]
    for _ in range(19):
        speed = states[-1][:, 1] - 0.3 * k * states[-1][:, 0]
        states.append(np.c_[states[-1][:, 0] + 0.3 * speed, speed])
    X, times = np.stack(states, 1), 0.3 * np.arange(20)
    model = ParameterVAE(1, n_restarts=1, max_steps=120).fit(X[:80], times=times, names=["x", "v"])
    new = X[80:]
    assert model.kind_ == "one_step"
    assert np.std(model.reconstruct(np.where(np.arange(20)[:, None] % 3 == 1, np.nan, new)) - new) < 0.03
    skipped = np.delete(np.arange(20), [5, 6])
    np.testing.assert_allclose(
        model.transform(new[:, skipped], times=times[skipped]), model.transform(new), atol=0.15
    )
    band = model.forecast(new[:, :12], 8)
    np.testing.assert_allclose(band.times[0], times[12:])
    assert np.std(band.mean - new[:, 12:]) < 0.15
    assert np.mean((band.lower < new[:, 12:]) & (new[:, 12:] < band.upper)) > 0.85
    assert model.equations(X)[1].terms["x"] == pytest.approx(-1.25, abs=0.15)
    assert model.assess(rng.normal(size=(5, 20, 2)))["outside"].all()
    with pytest.raises(ValueError, match=r"takes steps of 0\.3"):
        model.transform(new, times=times**2)

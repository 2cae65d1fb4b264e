import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from crl import MechanismMoE
from crl.mechanisms.network import Network

X = np.random.default_rng(0).normal(size=(6, 30, 4))
REGIMES = ["walk", "run", "hop"] * 2
METHODS = [{"method": m} for m in ("experts", "centroid", "hard_switching", "soft_switching")]


def quick(**settings):
    return MechanismMoE(**{"n_latents": 3, "n_restarts": 1, "max_steps": 6, **settings})


def spoilt(array, value=np.inf):
    array = array.copy()
    array[..., 4, 1] = value
    return array


@pytest.fixture(scope="module")
def model():
    return quick().fit(X, REGIMES)


def test_shapes(model):
    assert model.regimes_.tolist() == ["hop", "run", "walk"]
    assert model.transform(X).shape == (6, 30, 3)
    assert [z.shape for z in model.transform([X[0], X[1, :1]])] == [(30, 3), (1, 3)]
    assert model.graphs().shape == (3, 3, 6)


@pytest.mark.parametrize("options", [*METHODS, {"method": "centroid", "window": 4}, {"causal": True}])
@pytest.mark.parametrize(("x", "steps"), [(X[0], 30), (X, 30), (X[0, :3], 3), (X.reshape(6, 10, 3, 4), 10)])
def test_every_step_gets_a_row_on_the_simplex(model, options, x, steps):
    weights = model.mixing(x, **options)
    assert weights.shape == (steps, 3)
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum(1), 1)


@pytest.mark.parametrize("options", METHODS)
def test_columns_follow_active(model, options):
    one, other = (model.mixing(X[0], active=a, **options) for a in (["run", "hop"], np.array(["hop", "run"])))
    np.testing.assert_allclose(one, other[:, ::-1], atol=1e-6)


@pytest.mark.parametrize("x", [np.zeros((9, 4)), 1e4 * X[0]])
def test_strange_recordings_are_finite_and_outside(model, x):
    assert all(np.isfinite(part).all() for part in model.mixing(x, return_std=True))
    with pytest.warns(UserWarning, match="Cannot tell|outside"):
        assert model.diagnose(x).outside.all()


def test_regimes_that_are_the_same_are_named(model):
    with pytest.warns(UserWarning, match="Cannot tell the regimes"):
        diagnosis = model.diagnose()
    assert ("hop", "run") in diagnosis.alike
    assert not diagnosis.rank_condition


def test_a_fit_repeats_in_any_units_and_leaves_the_caller_alone(model):
    state = torch.get_rng_state()
    with torch.no_grad():
        other = clone(model).fit(torch.tensor(X * [1e-3, 1, 1e5, 2] + 7), np.array(REGIMES))
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_allclose(other.transform(X * [1e-3, 1, 1e5, 2] + 7), model.transform(X), atol=1e-4)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).mixing(X[0]), model.mixing(X[0]))


def test_columns_of_rounding_noise_are_ignored(model):
    noisy = np.concatenate([X, 1e-14 * X[::-1, :, :1], 5 + 0 * X[..., :1]], 2)
    assert not quick().fit(noisy, REGIMES)._fitted.preparation.preprocessor.units.factor[4:].any()


@pytest.mark.parametrize(
    ("encoder", "frame"), [("vae", (4,)), ("auto", (5, 7)), ("auto", (4, 6, 3)), ("invertible", (2, 2))]
)
def test_encoders_with_inputs_groups_and_unequal_lengths(encoder, frame):
    rng = np.random.default_rng(0)
    frames, inputs = ([rng.normal(size=(20 + n, *shape)) for n in range(4)] for shape in (frame, (2,)))
    model = quick(encoder=encoder, lag=1).fit(frames, [3, 3, 1, 1], inputs, groups=list("abab"))
    assert model.encoder_ == encoder.replace("auto", "convolutional")
    weights, std = model.mixing(frames[0], inputs[0], active=[3, 1], return_std=True)
    assert weights.shape == std.shape == (20, 2)
    assert model.graphs().shape == (2, 3, 3)
    with pytest.raises(ValueError, match="fitted with 2 inputs"):
        model.mixing(frames[0])


def test_named_columns_must_match():
    tables = [pd.DataFrame(x, columns=list("abcd")) for x in X]
    model = quick().fit(tables, pd.Series(REGIMES))
    np.testing.assert_array_equal(model.mixing(tables[0]), model.mixing(X[0]))
    with pytest.raises(ValueError, match=r"has the columns \['b', 'a'"):
        model.mixing(tables[0][list("bacd")])


def test_a_diverging_fit_says_so_and_keeps_finite_weights(monkeypatch):
    forward = Network.forward

    def diverge(self, *arguments):
        losses = forward(self, *arguments)
        return losses._replace(step=losses.step * np.nan) if self.training else losses

    monkeypatch.setattr(Network, "forward", diverge)
    with pytest.warns(ConvergenceWarning, match="not finite"):
        model = quick(max_steps=30).fit(X, REGIMES)
    assert np.isfinite(model.mixing(X[0])).all()
    with warnings.catch_warnings(action="ignore"):
        assert "stopped early" in model.diagnose().verdict


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, (X, ["walk"] * 6), "only one regime, 'walk'"),
        ({}, (X, REGIMES[:5]), "a label for each of 6"),
        ({}, (X, [0, 1, None, 0, 1, 0]), r"regimes\[2\] is None"),
        ({}, (X, [0, 1, "1", 0, 1, 0]), "all strings, or all integers"),
        ({}, (spoilt(X), REGIMES), r"X\[0\] holds inf at \[4, 1\]"),
        ({}, (X[0], REGIMES), r"must have shape \[sequence, time"),
        ({}, ([*X[:5], X[5, :2]], REGIMES), r"X\[5\] is too short.*lag=2"),
        ({}, (X[:, :5], REGIMES), "'hop' has only 6 steps"),
        ({}, (0 * X, REGIMES), "constant"),
        ({}, (X[..., [0, 0, 1, 1]], REGIMES), "only 2 directions"),
        ({}, (X, REGIMES, X[:, :9]), "inputs.0. has 9 frames"),
        ({"n_latents": 8}, (X, REGIMES), "Set n_latents to 4"),
        ({}, (X,), "set n_regimes"),
        ({"n_regimes": 2}, (X, REGIMES), "there are 3 labels"),
        ({"n_regimes": 2}, (X[:, :4],), "too short to find 2"),
        ({}, (X, [["a"] * 29] * 6), "has 29 labels"),
        ({}, (X, np.full((6, 30), np.nan)), "No frame has a label"),
        ({}, (X, np.full((6, 30), 0.5)), "all strings, or all integers"),
        ({}, (X, pd.DataFrame({"start": [0], "end": [9], "regime": "a"})), "lacks 'sequence'"),
        ({}, (X[0], pd.DataFrame({"start": [0], "end": [31], "regime": "a"})), "not in X"),
        ({}, (X[0], pd.DataFrame({"start": [0.5], "end": [9], "regime": "a"})), "must count from 0"),
        ({}, (X[0], pd.DataFrame({"start": [0, 8], "end": [9, 20], "regime": ["a", "b"]})), "overlaps"),
        ({}, (X * [1, 1, np.nan, 1], REGIMES), "Column 2 of X has no value"),
        ({"lag": 0}, (X, REGIMES), "lag must be at least 1"),
        ({"encoder": "flow"}, (X, REGIMES), "encoder must be one of"),
        ({"encoder": "convolutional"}, (X, REGIMES), "needs pictures"),
    ],
)
def test_bad_fits_are_refused_by_name(settings, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(**settings).fit(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"active": ["run", "swim"]}, "unknown regime 'swim'"),
        ({"active": ["run"]}, "two or more"),
        ({"active": ["run", "run"]}, "each once"),
        ({"active": "run"}, "must be a list"),
        ({"x": X[0, :2]}, "too short.*lag=2"),
        ({"x": X[0, :, :3]}, "same columns as at fit"),
        ({"x": spoilt(X[0])}, r"x holds inf at \[4, 1\]"),
        ({"x": spoilt(X[0], 1e12)}, "units the same"),
        ({"x": X[0, 0]}, r"must have shape \[time, 4\]"),
        ({"x": X.reshape(6, 6, 5, 4)}, r"lag \+ 1 = 3"),
        ({"x": [X[0], X[1, :9]]}, "equally long"),
        ({"inputs": X[0]}, "the fit had 0 inputs"),
        ({"method": "best"}, "method must be one of"),
        ({"jump_rate": 1}, "jump_rate must be"),
        ({"jump_rate": "often"}, "jump_rate must be"),
        ({"method": "centroid", "causal": True}, '"experts" only'),
        ({"x": np.nan * X[0]}, "without a missing value"),
        ({"window": 3}, '"centroid" only'),
        ({"method": "hard_switching", "return_std": True}, "no error bars"),
    ],
)
def test_bad_recordings_are_refused_by_name(model, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.mixing(**{"x": X[0], **arguments})


def test_it_must_be_fitted_first():
    with pytest.raises(NotFittedError):
        MechanismMoE().mixing(X[0])

"""The estimator's contract, on fits of a few steps."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from crl import ParameterVAE
from crl.parameters import decoders, likelihood
from crl.systems import simulate
from sparse_attn.backends.cpu import extension

X = np.random.default_rng(0).normal(size=(8, 9, 2)).cumsum(1)
INPUTS = np.random.default_rng(1).normal(size=(8, 9, 1))


def replaced(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.fixture(scope="module")
def driven():
    return ParameterVAE(2, lag=2, max_steps=4, n_restarts=1).fit(X, INPUTS)


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("decoder", ["spartan", "vcd", "transformer", "mlp"])
@pytest.mark.parametrize(("frame", "lag", "n_inputs"), [((1,), 1, 0), ((3, 2), 2, 2)], ids=["one", "objects"])
def test_shapes(quick, recipe, decoder, frame, lag, n_inputs):
    states = torch.randn(6, 7, *frame)
    inputs = torch.randn(6, 7, n_inputs) if n_inputs else None
    model = quick(decoder=decoder, recipe=recipe, lag=lag).fit(states, inputs)
    params, spread = model.transform(states, inputs, return_std=True)
    graphs = model.local_graphs(states, inputs)
    assert params.shape == spread.shape == (6, 2)
    assert (graphs.shape, graphs.dtype) == ((6, 7 - lag, frame[0], frame[0] + 2 + n_inputs), bool)
    assert graphs.diagonal(0, 2, 3).all()
    assert model.rollout(states[:, :lag], params, 3, inputs).shape == (6, 3, *frame)


def test_predictions_go_through_the_fused_kernel(driven):
    with mock.patch.object(extension, "run", wraps=extension.run) as kernel:
        driven.local_graphs(X, INPUTS)
    with mock.patch.object(extension.module, "unroll", wraps=extension.module.unroll) as unroll:
        driven.rollout(X[:, :2], [0, 0], 3, INPUTS)
    assert (kernel.call_count, unroll.call_count) == (2, 1)


def test_unequal_lengths_do_not_affect_each_other(quick):
    ragged = [x[: 4 + n % 5] for n, x in enumerate(X)]
    model = quick(lag=1, recipe="paper").fit(ragged)
    np.testing.assert_allclose(model.transform(ragged)[3], model.transform(ragged[3:4])[0], atol=1e-5)
    assert [len(graph) for graph in model.local_graphs(ragged)] == [len(x) - 1 for x in ragged]


def test_the_seed_alone_decides_and_the_callers_state_is_untouched(quick):
    first = quick(recipe="paper").fit_transform(X)
    state = torch.manual_seed(5).get_state()
    with torch.inference_mode():
        assert np.array_equal(clone(quick(recipe="paper")).fit_transform(X), first)
    assert torch.equal(torch.get_rng_state(), state)
    assert not np.array_equal(quick(recipe="paper", seed=1).fit_transform(X), first)


def test_torchs_default_dtype_makes_no_difference(quick):
    expected = quick(recipe="paper").fit_transform(X)
    torch.set_default_dtype(torch.float64)
    try:
        model = quick(recipe="paper").fit(X)
        assert np.array_equal(model.transform(X), expected)
        assert model.rollout(X[:, : model.lag_], expected, 1).shape == (8, 1, 2)
    finally:
        torch.set_default_dtype(torch.float32)


def test_pickle(driven):
    assert np.array_equal(
        pickle.loads(pickle.dumps(driven)).transform(X, INPUTS), driven.transform(X, INPUTS)
    )


def test_rollout_broadcasts(driven):
    many = driven.rollout(X[0, :2], np.zeros((3, 2)), 4, INPUTS[0])
    np.testing.assert_allclose(many[2], driven.rollout(X[0, :2], [0, 0], 4, INPUTS[0]), atol=1e-5)
    assert many.shape == (3, 4, 2)


def test_a_constant_variable_is_named_and_stays_constant(quick):
    with pytest.warns(UserWarning, match=r"Constant in time.*X\[\.\.\., 1\]"):
        model = quick(lag=1).fit(replaced(X, (..., 1), 0.1))
    assert (model.rollout([3.0, 0.1], [1, 1], 5)[:, 1] == 0.1).all()


def test_a_diverging_run_stops_and_keeps_its_last_good_weights(quick):
    forward, calls = decoders.AdditiveSpartan.forward, iter(range(10**6))

    def diverging(self, *arguments, **options):
        prediction = forward(self, *arguments, **options)
        return (
            prediction._replace(mean=prediction.mean * np.nan)
            if self.training and next(calls) > 24
            else prediction
        )

    with (
        mock.patch.object(decoders.AdditiveSpartan, "forward", diverging),
        pytest.warns(ConvergenceWarning, match='not finite 4 times in the phase "prune"'),
    ):
        model = quick(lag=1, max_steps=60).fit(X)
    assert np.isfinite(model.rollout(X[:, :1], model.transform(X), 2)).all()
    assert model.diagnose().verdict.startswith("Training stopped early")


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_run_that_diverges_at_once_still_returns(quick, recipe):
    with (
        mock.patch.object(likelihood, "balanced_mean", lambda nll, *_: nll.sum() * np.nan),
        mock.patch("crl.parameters.encoder.Posterior.divergence", return_value=torch.tensor(np.nan)),
        pytest.warns(ConvergenceWarning),
    ):
        model = quick(recipe=recipe, max_steps=9).fit(X)
    assert np.isfinite(model.transform(X)).all()
    assert not model.diagnose().trusted.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": replaced(X, 2, np.nan)}, r"X\[2\] has no value"),
        ({"X": replaced(X, (..., 1), np.nan)}, "Column 1 of X is NaN throughout"),
        ({"X": replaced(X, (0, 0, 0), -np.inf)}, "holds -inf"),
        ({"X": X, "times": np.arange(9)[::-1]}, r"times\[0\] goes back"),
        ({"X": X, "times": np.arange(5)}, r"times\[0\] has shape \[5\]"),
        ({"X": X, "times": replaced(np.arange(9.0), 3, np.nan)}, r"a value where times\[0\] is NaN"),
        ({"X": X, "times": np.ones((3, 9))}, "times has 3 trajectories"),
        ({"X": X, "times": np.arange(9) ** 2}, "one-step model, but the times are uneven"),
        ({"X": X, "inputs": np.ones(8)}, "inputs must have shape"),
        ({"X": X[:1]}, "X has 1 trajectories"),
        ({"X": X[0]}, r"must have shape \[trajectory, time, variable\]"),
        ({"X": X[..., None, None]}, "must have shape"),
        ({"X": X[:, :2]}, "too few time steps"),
        ({"X": []}, "no trajectory"),
        ({"X": [X[0], X[1, :, :1]]}, "differ in length only"),
        ({"X": np.ones_like(X)}, "Every variable of X is constant"),
        ({"X": X.astype(str)}, "real numbers"),
        ({"X": X * 1j}, "real numbers"),
        ({"X": "walks.csv"}, "must be an array"),
        ({"X": X, "inputs": INPUTS[:5]}, "inputs has 5 trajectories"),
        ({"X": X, "inputs": INPUTS[:, :5]}, r"inputs\[0\] has 5 frames"),
        ({"X": X, "groups": [1, 2]}, "one label for each"),
        ({"X": X, "groups": [None, *range(7)]}, r"groups\[0\] is missing"),
        ({"X": X, "groups": [0, 1] * 4}, "X has 2 groups"),
    ],
)
def test_bad_data(quick, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick().fit(**arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_params", 0),
        ("n_params", 2.5),
        ("decoder", "gru"),
        ("recipe", None),
        ("kind", "ode"),
        ("log_scale", True),
        ("lag", 0),
        ("lag", "two"),
        ("seed", -1),
        ("n_restarts", 0),
        ("max_steps", True),
        ("kl_weight", -1),
        ("logit_weight", np.nan),
    ],
)
def test_bad_settings(quick, name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name}"):
        quick().set_params(**{name: value}).fit(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.transform(X), "fitted with 1 inputs"),
        (lambda m: m.transform(X[..., :1], INPUTS), r"the fit had \[2\]"),
        (lambda m: m.local_graphs(X[:, :2], INPUTS[:, :2]), "at least 3"),
        (lambda m: m.transform(X * 1e20, INPUTS), "units"),
        (lambda m: m.rollout(X[:, :1], [0, 0], 3, INPUTS), "x0 must have shape"),
        (lambda m: m.rollout(X[:, :2], [0], 3, INPUTS), "params must have shape"),
        (lambda m: m.rollout(X[:, :2], np.zeros((3, 2)), 3, INPUTS), "numbers of trajectories"),
        (lambda m: m.rollout(X[:, :2], [0, 0], 30, INPUTS), "inputs must have shape"),
        (lambda m: m.rollout(X[:, :2], [0, 0], 0, INPUTS), "steps must be at least 1"),
        (lambda m: m.rollout(X[:, :2] * 1e100, [0, 0], 3, INPUTS), "blew up at step 1"),
    ],
)
def test_bad_calls(driven, call, message):
    with pytest.raises(ValueError, match=message):
        call(driven)


def test_one_short_trajectory_is_refused_and_does_not_shorten_the_lag(quick):
    positions = list(simulate("oscillator", 8).states)
    with pytest.raises(ValueError, match=r"X\[8\] has too few time steps: 3"):
        quick().fit([*positions, positions[0][:3]])


def test_before_fit():
    with pytest.raises(NotFittedError):
        ParameterVAE().diagnose()

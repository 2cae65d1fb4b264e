"""What a controller asks of a fit: gradients, spreads, online identification, and logs as they come."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import crl
from crl import ParameterVAE
from crl.parameters import arguments, logs
from crl.parameters.decoders import AdditiveSpartan
from crl.parameters.dynamics import Dynamics
from crl.parameters.rivals import Rival
from crl.parameters.scaling import Scaling, cut_windows
from crl.parameters.separation import _apart
from crl.parameters.transitions import Sizes
from sparse_attn.backends.cpu import extension

from .driven import springs


@pytest.fixture(scope="module")
def model():
    X, U, *_ = springs(200, 0, resets=0.01)
    return ParameterVAE(2, max_steps=300).fit(X, inputs=U)


@pytest.mark.parametrize("instruction_set", extension.module.instruction_sets())
@pytest.mark.parametrize(
    ("sizes", "batch"),
    [
        (Sizes(1, 1, 1, 0, 1), 1),
        (Sizes(3, 2, 3, 2, 5), 53),
        (Sizes(9, 1, 2, 1, 19), 24),
        (Sizes(33, 1, 1, 1, 2), 3),
    ],
)
def test_the_module_and_its_kernel_compute_what_the_decoder_does(sizes, batch, instruction_set, monkeypatch):
    monkeypatch.setattr(extension, "instruction_set", instruction_set)
    rng, decoder, frame = (
        np.random.default_rng(0),
        AdditiveSpartan(sizes).eval(),
        (sizes.tokens, sizes.features),
    )
    with torch.no_grad():
        for weight in decoder.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    decoder.gate_bias.fill_(0.01)
    decoder.rules = torch.randint(-1, 3, (sizes.tokens, decoder.sources), dtype=torch.int8) % 3 - 1
    X, U = (
        1e6 + rng.normal(size=(batch + 20, 8, *frame)).cumsum(1),
        rng.normal(size=(batch + 20, 7, sizes.inputs)),
    )
    scaling, params = Scaling.fit(X, U, sizes.lag), torch.randn(batch, sizes.params)
    states, inputs, linear = scaling.read(
        *cut_windows(X[:batch, : sizes.lag + 1], U[:batch, : sizes.lag], sizes.lag)[:2]
    )
    expected = (
        X[:batch, sizes.lag - 1]
        + linear
        + scaling.unit * decoder(states, inputs, params).mean.detach().numpy()
    )

    dynamics = Dynamics(*Rival(decoder, torch.eye(sizes.params + 1)[:, 1:]), scaling, frame)
    history, drives = torch.tensor(X[:batch, : sizes.lag]), torch.tensor(U[:batch])
    given = [
        x.requires_grad_() for x in (history.flatten(2).clone(), params, drives[:, : sizes.lag + 2].clone())
    ]
    upstream, results = torch.randn(batch, sizes.outputs, 3, dtype=torch.float64).mT, []
    for learning in (False, True):  # Weights that need gradients keep the kernel out.
        dynamics.requires_grad_(learning)
        frame = dynamics(history, params, drives[:, : sizes.lag])
        np.testing.assert_allclose(frame.detach(), expected, rtol=0, atol=1e-4)
        frames = dynamics.unroll(*given)
        results.append((frames, *torch.autograd.grad(frames, given, upstream)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_the_kernel_leaves_further_derivatives_to_torch(model):
    X, U, *_ = springs(3, 1)
    dynamics, history, params = model.dynamics(), torch.tensor(X[:, :1]), torch.tensor(model.transform(X, U))
    pushes = torch.tensor(U[:, :1, None], requires_grad=True)

    def step(pushes):
        return dynamics(history, params, pushes)

    def cost(pushes):
        return step(pushes).square().sum()

    with mock.patch.object(extension.module, "unroll", wraps=extension.module.unroll) as kernel:
        step(pushes).mul_(2).sum().backward()
    assert kernel.call_count == 2
    slopes = torch.func.jacrev(step)(pushes)
    torch.testing.assert_close(pushes.grad, 2 * slopes.sum((0, 1)), rtol=1e-4, atol=1e-5)
    for found, expected in (
        (torch.autograd.functional.jacobian(step, pushes, vectorize=True), slopes),
        (torch.autograd.functional.hessian(cost, pushes), torch.func.hessian(cost)(pushes)),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    dynamics.requires_grad_()(history, params, pushes.detach()).sum().backward()
    assert all(weight.grad is not None for weight in dynamics.parameters())


@pytest.mark.parametrize(
    "settings", [{}, {"decoder": "vcd"}, {"decoder": "mlp"}, {"recipe": "paper"}], ids=str
)
def test_the_module_has_gradients_and_takes_transforms(settings, quick):
    X, U, *_ = springs(8, 0)
    dynamics = quick(lag=2, **settings).fit(X, inputs=U).dynamics().train()
    given = tuple(torch.tensor(part, requires_grad=True) for part in (X[:3, :2], X[:3, 0], U[:3, :2, None]))
    expected, precise = dynamics(*given), copy.deepcopy(dynamics).double()
    assert torch.autograd.gradcheck(precise, given, atol=1e-4)
    compiled = torch.compile(dynamics, backend="aot_eager", fullgraph=True)
    for other in (precise, pickle.loads(pickle.dumps(dynamics)), *[compiled] * (not settings)):
        torch.testing.assert_close(other(*given), expected, atol=1e-5, rtol=1e-5)
    slopes = torch.func.vmap(torch.func.jacrev(lambda *one: dynamics(*(x[None] for x in one))[0], (0, 1, 2)))(
        *given
    )
    for own, summed in zip(slopes, torch.autograd.grad(expected.sum(), given), strict=True):
        torch.testing.assert_close(own.sum(1), summed, atol=1e-4, rtol=1e-4)
    assert dynamics(*(x.float() for x in given)).dtype == torch.float32
    # Tensors without data show that it reads no value and makes nothing on the host, as a CUDA graph demands.
    assert dynamics.to("meta")(*(x.to("meta") for x in given)).shape == (3, 2)


def test_a_rollout_keeps_gradients_and_they_are_the_systems(model):
    X, U, _, truth = springs(20, 1)
    params, pushes = model.transform(X, U), torch.tensor(U, dtype=torch.float32, requires_grad=True)
    frames = model.rollout(X[:, :1], params, 3, pushes)
    assert frames.dtype == torch.float32
    np.testing.assert_allclose(frames.detach(), model.rollout(X[:, :1], params, 3, U[..., None]), atol=1e-5)
    frames[:, 0, 1].sum().backward()
    np.testing.assert_allclose(pushes.grad[:, 0], 0.1 * truth[:, 1], atol=0.02)
    assert not pushes.grad[:, 1:].any()
    assert model.rollout(X[0, :1], params[0], 3, U[0]).shape == (3, 2)


def test_bands_cover_and_widen_away_from_the_data(model):
    X, U, *_ = springs(300, 1)
    params, std = model.transform(X[:, :6], U[:, :6], return_std=True)

    def band(scale=1.0, push=1.0):
        draws = model.rollout(scale * X[:, 5:6], params, 20, push * U[:, 5:], n_samples=100, std=std)
        return np.quantile(draws, [0.025, 0.975], 0)

    low, high = band()
    covered = ((low <= X[:, 6:26]) & (X[:, 6:26] <= high)).mean((0, 2))
    assert 0.88 < covered[0] < 0.99
    assert 0.88 < covered[19] < 0.99
    for other in (band(scale=5), band(push=4)):
        assert np.median(np.diff(other, axis=0)[0, :, 0]) > 3 * np.median((high - low)[:, 0])


def test_draws_repeat_and_are_saved(model, tmp_path):
    X, U, *_ = springs(3, 1)
    model.save(tmp_path / "model")
    one, two, other = (
        each.rollout(X[0, :1], [0, 1], 4, U[0], n_samples=5, seed=seed)
        for each, seed in ((model, 0), (crl.load(tmp_path / "model"), 0), (model, 1))
    )
    assert (one.shape, len(model._model.rivals)) == ((5, 4, 2), 1)
    np.testing.assert_array_equal(one, two)
    assert not np.allclose(one, other)


def test_the_tracker_gives_what_transform_gives(model):
    X, U, dones, _ = springs(4, 1, steps=120, resets=0.02)
    dones[:, 0], tracker = False, model.tracker()
    for t in range(119):
        with pytest.raises(ValueError, match="next_frame must have shape"):
            tracker.update(X[:, t], X[:, t + 1, [0, 1, 1]], U[:, t])
        params = tracker.update(X[:, t], X[:, t + 1], U[:, t], dones=dones[:, t])
        if t in (0, 10, 118):
            known = slice(t + 2)
            np.testing.assert_allclose(
                params, model.transform(X[:, known], U[:, known], dones=dones[:, known]), atol=1e-3
            )
    tracker.reset([1])
    np.testing.assert_array_equal(tracker.std.round(2) == 1, [[0, 0], [1, 1], [0, 0], [0, 0]])


def test_a_tracker_that_forgets_follows_a_change(model):
    (X, U, *_), (Y, V, *_) = springs(10, 1), springs(10, 2, steps=50)
    errors = []
    for tracker in (model.tracker(), model.tracker(forget=0.15)):
        for frames, pushes in ((X, U), (Y, V)):
            for t in range(frames.shape[1] - 1):
                tracker.update(frames[:, t], frames[:, t + 1], pushes[:, t])
        errors.append(np.abs(tracker.params - model.transform(Y, V)).mean())
    assert errors[1] < min(0.05, errors[0] / 3)


def test_partial_fit_learns_new_ground_and_keeps_the_meaning(model):
    (X, U, *_), (Y, V, *_), (Z, W, *_) = (
        springs(200, 0, resets=0.01),
        springs(100, 1, push=8),
        springs(50, 2, push=8),
    )
    longer = copy.deepcopy(model).partial_fit([*X, *Y], inputs=[*U, *V], steps=150)
    errors = [
        np.abs(each.rollout(Z[:, :1], each.transform(Z, W), 10, W) - Z[:, 1:11]).mean()
        for each in (model, longer)
    ]
    assert errors[1] < errors[0] / 2
    np.testing.assert_allclose(longer.transform(X[:50], U[:50]), model.transform(X[:50], U[:50]), atol=0.15)
    assert set(model._model.split.held_out) == {n for n in longer._model.split.held_out if n < 200}


def test_an_input_separates_two_constants_of_one_variable(model):
    X, U, _, truth = springs(100, 1)
    correlations = np.abs(spearmanr(model.transform(X, U), truth)[0][:2, 2:])
    assert correlations.max(0).min() > 0.99
    assert model.diagnose().trusted.all()
    assert "input 0" not in model.diagnose().verdict


def test_slopes_that_only_cross_zero_tell_nothing_apart():
    x, v = torch.randn(2, 4000)
    slopes = torch.stack([x, v], 1)[..., None, None]
    assert not _apart(slopes).any()
    slopes[x > 0.5, 1] = 0
    assert _apart(slopes).tolist() == [[False, True], [False, False]]


def measurements(X, U=None):
    return arguments.read_first(X, U, None, None, None, None)[0]


def test_unmarked_resets_are_found_but_no_collision_or_wrap(model):
    X, U, dones, _ = springs(200, 0, resets=0.01)
    dones[:, -1] = False
    found = np.array(logs.find_resets(measurements(X, U)))
    assert not (found & ~dones).any()
    assert model.diagnose().resets == found.sum() > 0.95 * dones.sum()
    X, U, *_ = springs(200, 0)
    X[..., 0] = (X[..., 0] + 1) % 2
    assert logs.find_resets(measurements(X, U)) is None


@pytest.mark.parametrize(
    "name", ["bounce", "local_particle", "predator_prey", "tanks", "rotors", "genes", "motor"]
)
def test_no_simulated_system_has_resets_or_feedback(name):
    sample = crl.systems.simulate(name, 60)
    data = measurements(sample.states, sample.inputs)
    assert logs.find_resets(data) is None
    states, inputs = [x[:, :, None] for x in data.values], [u[:-1] for u in data.inputs]
    assert (logs.feedback(states, inputs, 1) < 0.98).all()


@pytest.mark.parametrize(
    "law", [lambda x, v: -x - v, lambda x, v: np.clip(-4 * x - 3 * v, -1, 1), lambda x, v: -np.sign(x + v)]
)
def test_an_input_that_follows_the_state_is_named(law, quick):
    X, U, *_ = springs(60, 0, law=law)
    assert "effect of input 0 cannot be told" in quick(lag=1).fit(X, inputs=U).diagnose().verdict


def test_marked_resets_equal_separate_windows(quick):
    X, U, dones, _ = springs(8, 0)
    dones[:, 14] = True
    marked = quick(lag=1).fit(X, inputs=U, dones=dones)
    halves = [[part for row in whole for part in (row[:15], row[15:])] for whole in (X, U)]
    apart = quick(lag=1).fit(halves[0], inputs=halves[1], groups=np.repeat(range(8), 2))
    np.testing.assert_allclose(
        marked.transform(X, U, dones=dones), apart.transform(*halves, groups=np.repeat(range(8), 2))[::2]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, X, U: m.tracker(forget=1), "forget must be"),
        (lambda m, X, U: m.tracker().update(X[:, 0], X[:, 1]), "fitted with 1 inputs"),
        (lambda m, X, U: m.rollout(X[:, :1], [0, 0], 2, U, std=[1, 1]), "Pass n_samples"),
        (lambda m, X, U: m.rollout(X[:, :1], [0, 0], 2, U, n_samples=0), "n_samples must be"),
        (lambda m, X, U: m.transform(X, U, dones=U), "True or False"),
        (lambda m, X, U: m.transform(X, U, dones=U[:, :5] > 0), "each of the 31 frames"),
        (lambda m, X, U: m.dynamics()(torch.zeros(3, 2), torch.zeros(3, 2)), "must have the shapes"),
        (lambda m, X, U: ParameterVAE(1).fit(X, inputs=U, dones=U < 9), "without a reset"),
        (
            lambda m, X, U: ParameterVAE(1, kind="rollout").fit(X, inputs=U, dones=U > 9),
            "need the rollout model",
        ),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, *springs(5, 0)[:2])

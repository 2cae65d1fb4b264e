"""What a CUDA graph asks of a training step, checked on the CPU."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

from crl import MechanismMoE, ParameterVAE
from crl.parameters import align, assessment, recentring, untangling, warm_up
from crl.systems import simulate
from crl.training import Trainer, capture
from crl.training.job import Job
from crl.training.step import Step

from .recorders import TapeRecorder, Watch

RANDOM = np.random.default_rng(0)
X, DRIVES = RANDOM.normal(size=(8, 12, 4)), RANDOM.normal(size=(8, 12, 1))
RAGGED = [[x[: 5 + n] for n, x in enumerate(part)] for part in (X[..., :2], DRIVES)]
REGIMES = [0, 1] * 4


def parameters(decoder, recipe, steps, **settings):
    return ParameterVAE(2, decoder, lag=1, recipe=recipe, n_restarts=1, max_steps=steps, **settings)


def mechanisms(encoder, steps, **settings):
    return MechanismMoE(2, encoder=encoder, n_restarts=1, max_steps=steps, **settings)


# A stage needs three steps: one to warm up, one to capture, and one that a frozen value would get wrong.
FITS = {
    "default": (parameters("spartan", "default", 7), RAGGED),
    "paper": (parameters("spartan", "paper", 24), (X[..., :2],)),
    "contacts": (parameters("spartan", "default", 4), (simulate("bounce", 8, n_steps=12).states,)),
    "vcd": (parameters("vcd", "paper", 8, encoder="least_squares", forbid=[(0, 1)]), RAGGED),
    "transformer": (parameters("transformer", "paper", 6, encoder="cnn"), RAGGED),
    "mlp": (parameters("mlp", "paper", 4), (X,)),
    "invertible": (mechanisms("invertible", 9), (X, REGIMES, DRIVES)),
    "vae": (mechanisms("vae", 9), (X, REGIMES)),
    "state gates": (
        mechanisms("identity", 9, experts="independent", gates="state", forbid=[(0, 1)], require=[(4, 0)]),
        (X, REGIMES, DRIVES),
    ),
    "convolutional": (mechanisms("convolutional", 3), (X.reshape(8, 12, 2, 2), REGIMES)),
}


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(capture, "_WARM_UP_CALLS", 1)
    monkeypatch.setattr(recentring, "_may_wait", lambda _: False)  # As on a GPU.
    monkeypatch.setattr(warm_up, "_ATTEMPTS", 1)
    monkeypatch.setattr(align, "_STEPS", 1)
    monkeypatch.setattr(untangling, "_LEAST_RECORDINGS", 1)
    monkeypatch.setattr(untangling, "_UNMOVED", 2)  # So that the phase after the joint one runs too.
    monkeypatch.setattr(assessment, "start_dependence", lambda _, params: np.zeros(params.shape[1]))


def weights_after_each_phase(model, arguments, monkeypatch):
    """The last ones, since a short phase may well keep those that it began with."""
    run, found = Trainer.run, []

    def run_and_look(trainer, phase, module, *rest, **options):
        steps = run(trainer, phase, module, *rest, **options | {"keep_best": False})
        found.append([phase, {name: x.numpy().copy() for name, x in module.state_dict().items()}])
        return steps

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", run_and_look)
        return found, clone(model).fit(*arguments).history_.to_csv()


@pytest.mark.usefixtures("quick")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("model", "arguments"), FITS.values(), ids=FITS)
def test_steps_do_not_wait_and_replays_give_the_same_bits(model, arguments, monkeypatch):
    take, recorder = Step.take, TapeRecorder()

    def watched(step, *rest):
        renews, stage = step.optimizer.renewal_is_next, step._stage
        with Watch() as watch:
            finite = take(step, *rest)
        assert renews or stage != step._stage or watch.waits == []
        return finite

    with monkeypatch.context() as patch:
        patch.setattr(Step, "take", watched)
        eager = weights_after_each_phase(model, arguments, monkeypatch)
    monkeypatch.setattr(capture, "recorder_for", lambda _: recorder)
    np.testing.assert_equal(weights_after_each_phase(model, arguments, monkeypatch), eager)
    assert {work.func.__name__ for work in recorder.captured} == {
        "_compute_gradient",
        "_update_covariances",
        "_move",
    }


def regress(recorder, spoil=lambda loss: loss, anneal=None):
    """Two phases of a small regression. Returns the weights and the trainer."""
    torch.manual_seed(0)
    model, trainer = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), Trainer(job=Job(recorder=recorder))

    def loss(_):
        x = torch.randn(16, 3)
        return (model[1](spoil(model[0](x))) - x[:, :1]).square().mean()

    for phase in ("first", "second"):
        trainer.run(phase, model, loss, lambda: {"score": 0.0}, steps=30, rate=0.01, anneal=anneal)
    return nn.utils.parameters_to_vector(model.parameters()), trainer


def test_the_tape_freezes_what_a_graph_would():
    def annealed_in_python(recorder):
        calls = itertools.count()
        return regress(recorder, lambda x: x * 0.99 ** next(calls))[0]

    assert torch.equal(regress(TapeRecorder())[0], regress(None)[0])
    assert not torch.equal(annealed_in_python(TapeRecorder()), annealed_in_python(None))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor(1.0),
        lambda x: torch.repeat_interleave(x[0].long()),
        torch.nonzero,
        torch.linalg.eigh,
        torch.linalg.inv,
    ],
)
def test_the_watch_sees_a_wait(work):
    x = torch.eye(2)
    with Watch() as watch:
        work(x)
    assert watch.waits


class Hiding(TapeRecorder):
    """As in CUDA, ending a broken capture raises another error."""

    def capture(self, work):
        try:
            return super().capture(work)
        except RuntimeError as error:
            raise RuntimeError("operation failed due to a previous error during capture") from error


def wait_in_backward(x):
    """By then the last layer has its gradients."""
    x.register_hook(lambda gradient: gradient * bool(gradient.any()))
    return x


@pytest.mark.parametrize("recorder", [TapeRecorder, Hiding])
@pytest.mark.parametrize("spoil", [lambda x: x * bool(x.any()), wait_in_backward])
def test_a_failed_capture_warns_once_and_changes_nothing(recorder, spoil):
    with warnings.catch_warnings(record=True, action="always") as caught:
        weights, trainer = regress(recorder(), spoil)
    assert len(caught) == 1
    assert "without CUDA graphs" in str(caught[0].message)
    assert "_local_scalar_dense" in str(caught[0].message)
    assert trainer.steps == 60
    assert torch.equal(weights, regress(None, spoil)[0])


def test_a_replayed_step_that_is_not_finite_is_taken_back():
    def fit(recorder):
        factor = torch.ones(())

        def anneal(fraction):
            factor.fill_(torch.nan if fraction == 0.5 else 1)

        return regress(recorder, lambda x: x * factor, anneal)

    weights, trainer = fit(TapeRecorder())
    assert [row["step"] for row in trainer.history] == [10, 30, 40, 60]
    assert weights.isfinite().all()
    assert torch.equal(weights, fit(None)[0])

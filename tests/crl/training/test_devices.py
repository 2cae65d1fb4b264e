import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.utils._pytree import tree_leaves

from crl import MechanismMoE, ParameterVAE
from crl.mechanisms import learning
from crl.parameters import fitting
from crl.training import Trainer, capture, check_device, isolated
from crl.training.job import Job
from crl.training.step import Step

X = np.random.default_rng(0).normal(size=(8, 30, 4))
REGIMES = [0, 1] * 4
QUICK = {"max_steps": 6, "n_restarts": 1}
FITS = {
    "parameters": (ParameterVAE(2, lag=1, **QUICK), (X,)),
    "paper": (ParameterVAE(2, "vcd", lag=1, recipe="paper", **QUICK), (X,)),
    "mechanisms": (MechanismMoE(2, **QUICK), (X, REGIMES)),
    "pictures": (MechanismMoE(2, **QUICK), (X.reshape(8, 30, 2, 2), REGIMES)),
}
every_fit = pytest.mark.parametrize(("model", "arguments"), FITS.values(), ids=FITS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
CAPTURED = FITS | {
    "spartan": (ParameterVAE(2, lag=1, recipe="paper", **QUICK), ([x[: 9 + n] for n, x in enumerate(X)],)),
    "mlp": (ParameterVAE(2, "mlp", lag=1, recipe="paper", **QUICK), (X,)),
    "vae": (MechanismMoE(2, encoder="vae", **QUICK), (X, REGIMES)),
}


@every_fit
@needs_gpu
def test_a_fit_on_the_gpu(model, arguments):
    state = torch.cuda.get_rng_state()
    assert np.isfinite(model.set_params(device="cuda").fit(*arguments).transform(arguments[0])).all()
    assert torch.equal(state, torch.cuda.get_rng_state())


@needs_gpu
@pytest.mark.filterwarnings("error:Training goes on without CUDA graphs")
@pytest.mark.parametrize(("model", "arguments"), CAPTURED.values(), ids=CAPTURED)
def test_the_gpu_captures_every_phase_and_replays_what_it_would_compute(model, arguments, monkeypatch):
    """Whole fits drift apart, as atomic sums round differently. So each gradient is computed both ways."""
    run, compared = capture.Graphs.run, set()

    def both_ways(graphs, function, *rest):
        step = function.__self__
        if not isinstance(step, Step) or (function, rest) not in graphs._replays:
            return run(graphs, function, *rest)
        with torch.random.fork_rng([torch.cuda.current_device()]):
            kept = [(x, x.clone()) for x in (*step._module.state_dict().values(), *carried(loss_states[-1]))]
            function(*rest)
            eager = step.optimizer._buffer.clone()
            for x, before in kept:
                x.copy_(before)
        step.optimizer._buffer.zero_()
        run(graphs, function, *rest)
        assert (step.optimizer._buffer - eager).norm() <= 1e-4 * eager.norm()
        return compared.add(step)

    def carried(loss_state):
        tree = loss_state.state_dict() if loss_state else {}
        return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]

    def run_phase(trainer, *rest, **options):
        loss_states.append(options.get("loss_state"))
        return phase(trainer, *rest, **options | {"steps": 10})

    phase, loss_states = Trainer.run, []
    monkeypatch.setattr(Trainer, "run", run_phase)
    monkeypatch.setattr(capture.Graphs, "run", both_ways)
    clone(model).set_params(device="cuda").fit(*arguments)
    assert len(compared) == len(loss_states) > 0


def regress(captured, spoil=lambda x: x):
    device = check_device("cuda")
    with isolated(0, device):
        model, job = nn.Linear(3, 2), Job(recorder=capture.CudaRecorder(device) if captured else None)

        def loss(_):
            x = torch.randn(16, 3)
            return (spoil(model(x)) - x[:, :2]).square().mean()

        Trainer(job=job).run("fit", model, loss, lambda: {"score": 0.0}, steps=45, rate=0.01)
    return model.weight.detach()


@needs_gpu
@pytest.mark.filterwarnings("error:Training goes on without CUDA graphs")
def test_a_captured_phase_on_the_gpu_ends_where_an_eager_one_does():
    torch.testing.assert_close(regress(True), regress(False))


@needs_gpu
def test_the_gpu_goes_on_after_a_failed_capture():
    def waiting(x):
        return x * bool(x.any())

    with pytest.warns(RuntimeWarning, match="without CUDA graphs.*synchronizing") as caught:
        weight = regress(True, waiting)
    assert sum("CUDA graphs" in str(warning.message) for warning in caught) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.testing.assert_close(weight, regress(False))
    torch.testing.assert_close(weight, regress(True))


@every_fit
def test_a_fit_never_assumes_that_tensors_are_on_the_cpu(model, arguments, monkeypatch):
    to_numpy = torch.Tensor.numpy

    def only_with_force(tensor, force=False):
        assert force
        return to_numpy(tensor, force=True)

    def guard(patch):
        patch.setattr(torch.Tensor, "numpy", only_with_force)
        patch.delattr(torch, "from_numpy")

    module, name = (fitting, "fit") if isinstance(model, ParameterVAE) else (learning, "train")
    fit = getattr(module, name)

    def guarded_fit(*given):
        with monkeypatch.context() as patch:
            guard(patch)
            return fit(*given)

    monkeypatch.setattr(module, name, guarded_fit)  # What follows the training runs on the CPU.
    monkeypatch.setattr("crl.parameters.untangling._LEAST_RECORDINGS", 1)
    assert len(model.set_params(device="cpu").fit(*arguments).history_)


@every_fit
@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", r"torch sees \d GPUs"), ("gpu", "must be"), (None, "must be")]
)
def test_a_wrong_device_is_named(model, arguments, device, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(device=device).fit(*arguments)

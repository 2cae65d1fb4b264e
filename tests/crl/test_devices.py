import numpy as np
import pytest
import torch

from crl import MechanismMoE, ParameterVAE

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


@every_fit
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_fit_on_the_gpu(model, arguments):
    state = torch.cuda.get_rng_state()
    assert np.isfinite(model.set_params(device="cuda").fit(*arguments).transform(arguments[0])).all()
    assert torch.equal(state, torch.cuda.get_rng_state())


@every_fit
def test_a_fit_never_assumes_that_tensors_are_on_the_cpu(model, arguments, monkeypatch):
    to_numpy = torch.Tensor.numpy

    def only_with_force(tensor, force=False):
        assert force
        return to_numpy(tensor, force=True)

    monkeypatch.setattr(torch.Tensor, "numpy", only_with_force)
    monkeypatch.delattr(torch, "from_numpy")
    assert len(model.set_params(device="cpu").fit(*arguments).history_)


@every_fit
@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", r"torch sees \d GPUs"), ("gpu", "must be"), (None, "must be")]
)
def test_a_wrong_device_is_named(model, arguments, device, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(device=device).fit(*arguments)

"""What the base class promises for both models."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from .fits import answers, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "default dtype": doubles,
    "default device": lambda: torch.device("meta"),
    "inference mode": torch.inference_mode,
}


@pytest.fixture(scope="module", params=["parameters", "mixing"])
def model(request):
    return fit(request.param, 3)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_the_callers_modes_change_no_answer(model, mode):
    expected, state = answers(model), torch.get_rng_state()
    with mode():
        found = answers(model)
    np.testing.assert_equal(found, expected)
    assert torch.equal(state, torch.get_rng_state())


def test_every_setting_is_saved(model):
    assert model._to_tree()["settings"] == model.get_params()

"""A pickle names each class by its module, so a move or a new name can break what users have stored."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import crl

from . import cases

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What a new process made of the samples, which release 0.1.0 wrote."""
    folder = tmp_path_factory.mktemp("pickles")
    command = [sys.executable, cases.__file__, "read", SAMPLES, folder / "outputs.npz"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    return folder


def readable(names):
    later = pytest.mark.skip("a later pandas wrote this sample")
    return [pytest.param(name, marks=later) if name in cases.UNREADABLE else name for name in names]


def assert_as_stored(name, found):
    """Another processor rounds differently."""
    with np.load(SAMPLES / "outputs.npz") as stored:
        expected = stored[name]
    if name in cases.FRAMES:  # The networks are as they were, but the regimes' weights are estimated anew.
        weights = np.arange(8 * 12 * 2, 9 * 12 * 2)
        np.testing.assert_allclose(found[weights].reshape(12, 2).sum(1), 1)
        found, expected = (np.delete(part, weights) for part in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", readable(cases.NAMES))
def test_a_released_pickle_gives_its_outputs_in_a_new_process(name, folder):
    with np.load(folder / "outputs.npz") as found:
        assert_as_stored(name, found[name])


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_released_state_dict_loads_strictly(name):
    module = cases.build(name)
    module.load_state_dict(torch.load(SAMPLES / "state_dicts.pt")[name])
    if name == "constraint":
        module.robust = True  # The release's rule.
    assert_as_stored(name, cases.outputs(name, module))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", readable([*cases.PARAMETERS, *cases.FRAMES]))
def test_a_pickled_estimator_can_be_saved_as_an_archive(name, folder):
    assert_as_stored(name, cases.outputs(name, crl.load(folder / f"{name}.safetensors")))

import itertools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from crl import MechanismMoE
from crl.cli import app
from crl.parameters.encoder import Encoder
from crl.parameters.pruning import Pruner
from crl.parameters.recentring import Recentring
from crl.parameters.transitions import Sizes
from crl.storage import archive
from crl.training import checkpoint as checkpoints
from crl.training.job import Job
from crl.training.step import Step

from ..fits import answers, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAMPLES = Path(__file__).parents[1] / "samples" / "version-1" / "checkpoint"


@pytest.mark.parametrize(
    ("kind", "steps", "settings"),
    [("parameters", 24, {}), ("parameters", 40, {"recipe": "paper"}), ("mixing", 36, {})],
    ids=str,
)
def test_interrupted_again_and_again_it_reaches_the_same_bits(kind, steps, settings, tmp_path, monkeypatch):
    expected, take, calls = answers(fit(kind, steps, settings)), Step.take, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) % 17 == 0:
            raise KeyboardInterrupt
        return take(*arguments)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(Step, "take", interrupted)
    for attempt in range(50):  # noqa: B007
        try:
            model = fit(kind, steps, settings, checkpoint=tmp_path / "checkpoint")
            break
        except KeyboardInterrupt:
            pass
    assert attempt >= 2
    np.testing.assert_equal(answers(model), expected)
    with pytest.raises(ValueError, match="no checkpoint of this data, these settings"):
        fit(kind, steps + 1, settings, checkpoint=tmp_path / "checkpoint")


def test_a_stored_checkpoint_resumes_to_the_result_of_the_release_that_wrote_it(tmp_path):
    """It stopped after 10 of the 15 steps of its last phase."""
    _, stored = archive.read(SAMPLES / "mixing-result.safetensors")
    checkpoint = shutil.copy(SAMPLES / "mixing.safetensors", tmp_path)
    with mock.patch.object(Step, "take", autospec=True, side_effect=Step.take) as take:
        model = MechanismMoE(2, 1, n_restarts=1, max_steps=45)
        model.fit(stored["X"], stored["regimes"], checkpoint=checkpoint)
    assert take.call_count == 5
    np.testing.assert_allclose(model.history_["score"], stored["scores"], rtol=1e-5)
    np.testing.assert_allclose(model.transform(stored["X"]), stored["latents"], atol=1e-4)


def test_what_the_losses_of_the_parameter_model_carry_keeps_its_stored_form():
    _, stored = archive.read(SAMPLES / "parameters-memory.safetensors")
    recentring = Recentring(Encoder(Sizes(tokens=2, features=1, lag=1, inputs=0, params=2)))
    pruner = Pruner(Job(), 2.0, lambda _: {})
    for memory, name in ((recentring, "sharpen"), (pruner, "before pruning"), (pruner, "pruning")):
        memory.load_state_dict(stored[name])
        assert archive.fingerprint(memory.state_dict()) == archive.fingerprint(stored[name])
    recentring.load_state_dict({"moments": None})
    assert torch.equal(recentring.moments, torch.tensor([[0.0, 0], [1, 0], [0, 1]]))


@pytest.mark.slow
def test_the_command_survives_ctrl_c_and_kill(tmp_path, monkeypatch):
    def crl(*words):
        return CliRunner().invoke(app, list(words))

    monkeypatch.chdir(tmp_path)
    crl("simulate", "regimes", "-o", "x.csv", "-n", "3", "--steps", "40")
    command = ["mixing", "--regime", "a=x_regime_0.csv", "--regime", "b=x_regime_1.csv", "--on", "x.csv"]
    command += ["--restarts", "1", "--max-steps", "90"]
    checkpoint = tmp_path / "run" / "checkpoint.safetensors"
    for sent, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0
        with subprocess.Popen(
            [sys.executable, "-m", "crl", *command, "-o", "run", "--resume"],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while process.poll() is None and not (
                checkpoint.exists() and checkpoint.stat().st_mtime_ns > before
            ):
                time.sleep(0.01)
            process.send_signal(sent)
        assert process.returncode == code
    assert "--resume" in crl(*command, "-o", "run").output
    assert crl(*command, "-o", "run", "--resume").exit_code == crl(*command, "-o", "whole").exit_code == 0
    assert (tmp_path / "run" / "mixing.csv").read_text() == (tmp_path / "whole" / "mixing.csv").read_text()
    assert not checkpoint.exists()

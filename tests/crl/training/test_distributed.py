"""Run as a script, this file is what each rank does."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist

import crl
from crl.systems import SparseProcess, simulate
from crl.training.ranks import Ranks

pytestmark = pytest.mark.slow
RUNS, STEADY = simulate("predator_prey", 200), SparseProcess(4, 3).pure(20)


def fit_both(**arguments):
    return (
        crl.ParameterVAE(2, lag=1, n_restarts=1, max_steps=60).fit(RUNS.states, **arguments),
        crl.MechanismMoE(4, n_restarts=1, max_steps=150).fit(
            STEADY.observations, STEADY.regimes, **arguments
        ),
    )


def torchrun(folder, *words):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
    ]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_agree_exactly_and_find_what_one_process_finds(tmp_path):
    torchrun(tmp_path, __file__)
    draws = [np.load(tmp_path / f"draws-{rank}.npy") for rank in (0, 1)]
    assert np.equal(*draws).tolist() == [False, True]  # Each rank has its own batch, and all else is shared.
    for n, (alone, X) in enumerate(zip(fit_both(), (RUNS.states, STEADY.observations), strict=True)):
        first, second = (crl.load(tmp_path / f"{n}-{rank}").transform(X) for rank in (0, 1))
        np.testing.assert_array_equal(first, second)
        found = [values.reshape(-1, values.shape[-1]) for values in (first, alone.transform(X))]
        assert 0.95 < crl.metrics.pearson_mcc(*found) < 1


def test_the_command_writes_one_run(tmp_path):
    np.save(tmp_path / "x.npy", RUNS.states[:20])
    said = torchrun(
        tmp_path, "-m", "crl", "params", "x.npy", "-o", "run", "--max-steps", "3", "--restarts", "1"
    )
    assert said.count("Wrote") == 1
    assert len(pd.read_csv(tmp_path / "run" / "parameters.csv")) == 20


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        fit_both(distributed=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    loss = Ranks(distributed=True).distribute(torch.nn.Linear(1, 1), lambda _: torch.rand(()))
    np.save(f"draws-{dist.get_rank()}.npy", [loss(None).item(), torch.rand(()).item()])
    for number, model in enumerate(fit_both(distributed=True)):
        model.save(f"{number}-{dist.get_rank()}")
    dist.destroy_process_group()

"""The CUDA source without a GPU: compiled by nvcc, and run on the CPU under sanitizers."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from sparse_attn.backends.cuda import library
from tests.sparse_attn.devices import compile_emulated

pytestmark = pytest.mark.slow

DRIVER = [Path(__file__).with_name("cuda_driver.cpp")]


def run(program, **variables):
    # ThreadSanitizer cannot start under the address randomisation of recent kernels.
    command, environment = ["setarch", "-R", program], {"TSAN_OPTIONS": "halt_on_error=1", **variables}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)


@pytest.fixture
def built(root, lacking):
    """.ci/run has it built with warnings as errors."""
    return next((root / "sparse_attn").glob("_cuda*.so"), None) or lacking(
        "pip did not build the CUDA kernel"
    )


def test_pip_built_it_without_spills(built):
    inspector = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([inspector, "-res-usage", built], text=True)
    assert {"sm_75", "sm_80", "sm_90"} == set(re.findall(r"arch = (sm_\d+)", usage))
    assert re.findall(r"STACK:(\d+)", usage) == ["0"] * 24
    assert b"does not match" in library.load(str(built))(b"", 0, 0, 0, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without a GPU")
def test_a_failed_launch_is_reported(built):
    from sparse_attn.backends.cuda.launch import _CALL

    call = _CALL.pack(*[1] * 7, *_CALL.unpack(bytes(_CALL.size))[7:])
    assert re.search(rb"driver|device", library.load(str(built))(call, _CALL.size, 0, 0, None))


def test_address_and_undefined_behaviour_sanitizers(root, tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    done = run(compile_emulated(root, DRIVER, tmp_path / "driver", *flags))
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_race_unless_any_one_barrier_is_removed(root, tmp_path):
    program = compile_emulated(root, DRIVER, tmp_path / "driver", "-fsanitize=thread")
    done = run(program)
    assert done.returncode == 0, done.stdout + done.stderr
    source = (root / "csrc" / "cuda" / "team.h").read_text().splitlines()
    barriers = [n for n, line in enumerate(source, 1) if "__syncthreads" in line]
    assert ["data race" in run(program, SKIP_BARRIER=str(n)).stderr for n in barriers] == [True] * 4

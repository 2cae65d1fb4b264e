"""Every entry of the table of tiles, compiled for Ampere and Hopper."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton_kernel")]

SHARED_LIMIT = 99 * 1024  # The least of any GPU since Ampere.
CASES = [
    "bf16:64",
    "fp16:128",
    "bf16:256",
    "tf32:64",
    "tf32:128",
    "ieee:32",
    "ieee:64",
    "ieee:128",
    "ieee:256",
]
architectures = pytest.mark.parametrize("architecture", ["80", "90"])


@functools.cache
def compiled(architecture, options, *cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("triton_compiler.py"), architecture, options, *cases]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def kernels_of(case, architecture):
    return [kernel for kernel in compiled(architecture, "everything", *CASES) if kernel["case"] == case]


def test_the_cases_are_the_table():
    from sparse_attn.backends.triton.launch import TILES

    pairs = (case.split(":") for case in CASES)
    assert [("half" if "16" in kind else kind, int(depth)) for kind, depth in pairs] == list(TILES)
    assert all(len({rows >= 64 for rows, *_ in tiles}) == 1 for tiles in TILES.values())


@architectures
@pytest.mark.parametrize("case", CASES)
def test_tensor_cores_and_shared_memory(case, architecture):
    wanted = {"bf16": {"bf16"}, "fp16": {"f16"}, "tf32": {"tf32"}, "ieee": set()}[case.split(":")[0]]
    kernels = kernels_of(case, architecture)
    assert [{kind for _, kind in kernel["products"]} for kernel in kernels] == [wanted] * 3
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_LIMIT


@architectures
@pytest.mark.parametrize("case", CASES)
def test_no_spills(case, architecture):
    assert [kernel["spilled"] for kernel in kernels_of(case, architecture)] == [0, 0, 0]


def test_sizes_of_one_and_absent_tensors():
    """Triton turns both into constants, which its interpreter does not."""
    assert len(compiled("90", "least", "fp16:1")) == 3

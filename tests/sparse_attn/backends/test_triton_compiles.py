"""The tables of tiles, compiled for GPUs that are not there."""

import functools
import json
import os
import random
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton_kernel")]

KIB = {80: 163, 86: 99, 90: 227}  # The shared memory that a block may have.
EVERYTHING = "causal,window,softcap,grouped,dropout,mask,learnt,matrix"
ROWS = [f"{dtype},512,{depth}" for dtype in ("bfloat16", "float32") for depth in (64, 128, 256)]
# The most bytes that a thread may spill, in forward and in backward, under Triton 3.6 and 3.9.
SPILLS = {
    (90, "bfloat16,512,64"): (0, 128),
    (90, "bfloat16,512,128"): (0, 128),
    (90, "float32,512,64"): (160, 400),
    (90, "float16,64,32"): (0, 0),
    (90, "float32,11,32"): (0, 0),
    (86, "bfloat16,512,64"): (0, 0),
    (86, "bfloat16,512,128"): (0, 32),
    (86, "float32,512,64"): (0, 128),
    (80, "bfloat16,512,64"): (0, 16),
}
# Shared memory is tightest on sm_86, and with every option on. The last two take the remaining branches.
LARGEST = [
    *((86, f"{row},{EVERYTHING}") for row in ROWS),
    (90, "bfloat16,512,128,mask"),
    (90, "float32,200,48,tf32,causal,window,slabs,repeatable"),
    (90, "float16,1,16,bare,mask"),
]


def machine_code(root, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "bench.machine_code", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line]


@functools.cache
def compile_all(root, architecture):
    cases = [case for wanted, case in (*SPILLS, *LARGEST) if wanted == architecture]
    return machine_code(root, "--stage=usage", f"--architectures={architecture}", *cases)


def main_kernels(root, architecture, case):
    return [
        kernel
        for kernel in compile_all(root, architecture)
        if kernel["case"] == case and kernel["kernel"] not in ("prepare", "finish")
    ]


def test_the_cases_cover_the_tables():
    from sparse_attn.backends.triton import tuning

    rows = [("half" if "16," in row[:9] else "full", int(row.split(",")[2])) for row in ROWS]
    assert rows == list(tuning.HOPPER) == list(tuning.COMPACT)


@pytest.mark.parametrize(("architecture", "case"), SPILLS)
def test_registers_and_spills(root, architecture, case):
    for kernel, most in zip(main_kernels(root, architecture, case), SPILLS[architecture, case], strict=True):
        assert kernel["spilled"] <= most, kernel
        assert kernel["registers"] <= (
            192 if int(case.split(",")[1]) <= 64 and kernel["kernel"] == "forward" else 255
        )


@pytest.mark.parametrize(("architecture", "case"), [*SPILLS, *LARGEST])
def test_shared_memory_and_tensor_cores(root, architecture, case):
    dtype, _, depth, *_ = case.split(",")
    wanted = {"bfloat16": ["bf16"], "float16": ["f16"], "float32": ["tf32"] * (depth != "256")}[dtype]
    kernels = main_kernels(root, architecture, case)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * KIB[architecture], kernel
        assert kernel["products"] == wanted, kernel


def test_any_mix_of_options_passes_the_front_end(root):
    """The interpreter takes Python that the compiler refuses, such as None in a tuple."""
    rng, cases = random.Random(0), []
    for _ in range(10):
        flags = rng.sample(
            [*EVERYTHING.split(","), "padding", "bare", "repeatable", "slabs"], rng.randint(0, 4)
        )
        cases.append(
            ",".join(
                [rng.choice(["float16", "float32"]), rng.choice(["1", "30", "200", "256"]), "32", *flags]
            )
        )
    assert {
        kernel["case"] for kernel in machine_code(root, "--stage=front-end", "--architectures=90", *cases)
    } == set(cases)

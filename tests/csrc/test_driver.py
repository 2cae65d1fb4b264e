"""The kernel alone: under sanitizers and on other processors. .ci/run refuses warnings at -O3."""

import platform
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from sparse_attn.backends.cpu.extension import INSTRUCTION_SETS

pytestmark = pytest.mark.slow
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates other processors on x86-64")


@pytest.fixture
def builder(root):
    return runpy.run_path(root / "csrc" / "build_cpu.py")


@pytest.fixture
def build(builder, tmp_path):
    def build(compiler, targets, *flags):
        source, program = Path(__file__).with_name("driver.cpp"), tmp_path / "driver"
        flags = [*builder["openmp_flags"](compiler), "-Werror", *flags]
        builder["link_kernel"](
            source,
            program,
            tmp_path / "build",
            compiler=compiler,
            targets=targets,
            flags=flags,
            main_flags=["-O0"],
        )
        return program

    return build


@pytest.fixture
def tool(lacking):
    return lambda name: shutil.which(name) or lacking(f"{name} is not installed")


def kernels_that_pass(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


def test_address_and_undefined_behaviour_sanitizers(builder, build):
    targets, wide = dict(builder["HOST_TARGETS"]), []
    if INSTRUCTION_SETS[0] == "avx2":  # Sixteen lanes made of AVX2 still test the lane logic of AVX-512.
        targets["avx512"], wide = (
            ["-DREAL=float", "-DVECTOR_BYTES=64", "-Wno-psabi", *builder["AVX2"]],
            ["wide"],
        )
    if INSTRUCTION_SETS[0] == "avx512":  # The narrowest and the widest stand for the one between.
        targets["avx2"] = [*targets["avx2"], "-O0", "-fno-sanitize=all"]
    targets["float64"] = [*targets["float64"], "-O0", "-fno-sanitize=all"]  # It is the baseline's code.
    sanitizers = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = build(builder["find_compiler"](), targets, *sanitizers)
    assert kernels_that_pass(program, "96", *wide) == ["avx512"] * len(wide) + INSTRUCTION_SETS


@x86_only
def test_older_processors_get_an_instruction_set_that_they_have(builder, build, tool):
    """Without optimisation, least is inlined, so a function that the targets wrongly share would show."""
    emulator = tool("qemu-x86_64")
    program = build(builder["find_compiler"](), builder["X86_TARGETS"], "-O0")
    assert kernels_that_pass(emulator, "-cpu", "Nehalem", program, "10") == ["baseline"]
    assert kernels_that_pass(emulator, "-cpu", "Haswell", program, "3") == ["avx2", "baseline"]


@x86_only
def test_neon(builder, build, tool):
    emulator, compiler = tool("qemu-aarch64"), tool("aarch64-linux-gnu-g++")
    targets = builder["PORTABLE_TARGETS"]
    program = build([compiler], {**targets, "float64": [*targets["float64"], "-Og"]})
    assert kernels_that_pass(emulator, "-L", "/usr/aarch64-linux-gnu", program, "24") == ["baseline"]

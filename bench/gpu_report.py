"""Builds, tests, sanitizes and times the GPU kernels, without a network and within eight minutes.

It needs nvcc, torch, Triton, pybind11, ninja, SciPy, pytest, pytest-xdist and Hypothesis.
"""

import argparse
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from .markdown import table

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
WORKERS = ["-n", str(max(1, min(12, (os.cpu_count() or 1) - 3)))]
SUITE = [
    *PYTEST,
    *WORKERS,
    "tests/sparse_attn",
    "-k",
    "(cuda or triton or choice or on_gpu) and not compiles",
]
MODELS = [*PYTEST, "tests/crl/training/test_devices.py", "-k", "gpu"]
SANITIZED = [
    *PYTEST,
    "tests/sparse_attn/ops/test_accuracy.py",
    "-k",
    "(test_dtypes and bfloat16 or finds_again and window) and (cuda or triton)",
]
TIMINGS = ("attention", "fits")


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def run(name: str, command: list[str], limit: float, **variables: str) -> Outcome:
    start = time.monotonic()
    if not shutil.which(command[0]):
        return Outcome(name, "not installed", 0, "")
    environment = os.environ | {"REQUIRE_TOOLS": "1", "OMP_NUM_THREADS": "1"} | variables
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=limit)
            verdict = "FAILED" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (output, errors), verdict = process.communicate(), "OUT OF TIME"
    print(
        f"== {name}: {verdict}",
        (output + errors)[-(400 if verdict == "passed" and name not in TIMINGS else 20_000) :],
        sep="\n",
        flush=True,
    )
    return Outcome(name, verdict, time.monotonic() - start, output)


def check_all() -> list[Outcome]:
    outcomes = [run("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], 70)]
    has_models = all(map(find_spec, ("sklearn", "pandas", "rich", "matplotlib", "safetensors", "filelock")))
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(run, "tests", SUITE, 200)]
        if has_models:
            jobs.append(pool.submit(run, "models", MODELS, 200))
        for tool in ("memcheck", "racecheck"):
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *SANITIZED]
            jobs.append(pool.submit(run, tool, command, 200, PYTORCH_NO_CUDA_MEMORY_CACHING="1"))
    outcomes += [job.result() for job in jobs]
    outcomes.append(run("attention", [sys.executable, "-m", "bench.gpu_attention"], 120))
    if has_models:
        fits = [sys.executable, "-m", "bench.gpu_fits", "--seconds", "60"]
        outcomes.append(run("fits", fits, 80, OMP_NUM_THREADS=str(torch.get_num_threads())))
    return outcomes


def sources_digest() -> str:
    """Says which code a figure was measured on, also in a copy without its history."""
    paths = sorted(path for folder in ("sparse_attn", "csrc") for path in Path(folder).rglob("*.*"))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".h", ".cu", ".cpp"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run gpu", description=__doc__)
    parser.add_argument("--output", "-o", type=Path, default=Path("bench/results/gpu.md"))
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. Without one, ./run test emulates the kernels")
    output.parent.mkdir(parents=True, exist_ok=True)
    outcomes = check_all()
    rows = [[outcome.name, outcome.verdict, f"{outcome.seconds:.0f}"] for outcome in outcomes]
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}."
    machine += f" The sources' digest is {sources_digest()}."
    lines = [machine, "", *table(["check", "outcome", "seconds"], rows), ""]
    lines += [outcome.output for outcome in outcomes if outcome.name in TIMINGS]
    output.write_text("\n".join(lines), encoding="utf-8")
    print(*lines, f"Wrote {output}", sep="\n")
    return any(outcome.verdict != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())

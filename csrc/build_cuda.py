"""Compiles the CUDA kernel into a plain shared library. It needs nothing beyond nvcc and Python itself."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).resolve().parent / "cuda" / "kernel.cu"

# Machine code for Turing, Ampere and Hopper, and PTX that the driver compiles for later GPUs.
ARCHITECTURES = [*(f"arch=compute_{n},code=sm_{n}" for n in (75, 80, 90)), "arch=compute_90,code=compute_90"]
FLAGS = ["-std=c++17", "-O3", "--shared", "--cudart=static", "--threads=2"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]


def find_nvcc() -> str | None:
    """NVCC names the compiler. If it is set and empty, the kernel is left out."""
    if "NVCC" in os.environ:
        return os.environ["NVCC"] or None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = (
        shutil.which(name)
        for name in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc")
        if name
    )
    return next(filter(None, found), None)


def build_library(output: Path, flags: Sequence[str] = ()) -> str:
    """Builds `sparse_attn._cuda`, and returns what nvcc printed. NVCCFLAGS is honoured."""
    if (nvcc := find_nvcc()) is None:
        raise RuntimeError("nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)  # Overwriting it would crash a process that has it loaded.
    command = [nvcc, *FLAGS, f"-Xcompiler={','.join(HOST_FLAGS)}", *(f"-gencode={a}" for a in ARCHITECTURES)]
    command += [*shlex.split(os.environ.get("NVCCFLAGS", "")), *flags, str(SOURCE), "-o", str(output)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"nvcc failed:\n{done.stdout}")
    return done.stdout

"""Compiles the CPU kernel with ninja, once for each instruction set. Used by setup.py and by the tests."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja
import pybind11

SOURCES = Path(__file__).resolve().parent / "cpu"

# Contraction is off so that backward recomputes forward's logits bit for bit; the source asks for each fma.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow"]

# Plainest first. Of an inline function that several objects define, the linker keeps the first copy,
# which every processor that reaches it must be able to run.
PORTABLE_TARGETS = {
    "float64": ["-DREAL=double", "-DVECTOR_BYTES=16"],
    "baseline": ["-DREAL=float", "-DVECTOR_BYTES=16"],
}
AVX2 = ["-mavx2", "-mfma", "-mtune=skylake"]
AVX512 = ["-mfma", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mtune=skylake-avx512"]
X86_TARGETS = {
    **PORTABLE_TARGETS,
    "avx2": ["-DREAL=float", "-DVECTOR_BYTES=32", *AVX2],
    "avx512": ["-DREAL=float", "-DVECTOR_BYTES=64", *AVX512],
}
HOST_TARGETS = X86_TARGETS if platform.machine() == "x86_64" else PORTABLE_TARGETS


def find_compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(f"No C++ compiler {compiler[0]!r} was found. Install g++ or clang++, or set CXX.")
    return compiler


def openmp_flags(compiler: Sequence[str]) -> list[str]:
    probe = subprocess.run(
        [*compiler, "-fopenmp", "-x", "c++", "-", "-o", os.devnull],
        input=b"#include <omp.h>\nint main() { return omp_get_max_threads(); }",
        capture_output=True,
    )
    if probe.returncode == 0:
        return ["-fopenmp"]
    print(f"warning: {compiler[0]} has no OpenMP, so the kernel will use one thread.", file=sys.stderr)
    return []


def run_ninja(workspace: Path, compiler: Sequence[str]) -> None:
    program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
    done = subprocess.run(
        [program, "-C", workspace],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(done.stdout, end="")
    if done.returncode:
        errors = re.findall(r"^.*\b(?:error|fatal):.*", done.stdout, re.MULTILINE)
        cause = errors[0][:500] if errors else f"exit code {done.returncode}, and no error message"
        raise RuntimeError(
            f"Compiling with {shlex.join(compiler)!r} under {program} failed ({cause}). It needs a working "
            "ninja, Python's headers, and g++ or clang++ with C++17, which CXX can name."
        )


def link_kernel(
    main: Path,
    output: Path,
    workspace: Path,
    *,
    compiler: Sequence[str],
    targets: Mapping[str, Sequence[str]],
    flags: Sequence[str] = (),
    main_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
) -> None:
    """Compiles `main` and the kernel for each of `targets`, and links them into `output`."""
    objects = {"main.o": [*main_flags, str(main)]}
    for name, target_flags in targets.items():
        objects[f"{name}.o"] = [f"-DTARGET={name}", *target_flags, str(SOURCES / "kernel.cpp")]

    def command(*words: str) -> str:
        return shlex.join([*compiler, *FLAGS, *WARNINGS, *flags, *words]).replace("$", "$$")

    lines = ["rule compile", "  command = $line", "  depfile = $out.d", "  deps = gcc"]
    lines += ["  description = compiling $out", "rule link", "  command = $line", "  description = linking"]
    for name, words in objects.items():
        lines += [
            f"build {name}: compile",
            "  line = " + command("-MMD", "-MF", f"{name}.d", "-c", *words, "-o", name),
        ]
    lines += [
        f"build linked: link {' '.join(objects)}",
        "  line = " + command(*objects, *link_flags, "-o", "linked"),
    ]
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace / "build.ninja").write_text("\n".join(lines) + "\n")
    run_ninja(workspace, compiler)

    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)  # Overwriting it would crash a process that has it loaded.
    shutil.copy(workspace / "linked", output)


def build_extension(
    output: Path,
    workspace: Path,
    flags: Sequence[str] = (),
    targets: Mapping[str, Sequence[str]] = HOST_TARGETS,
) -> None:
    """Builds the module `sparse_attn._cpu`. CXX, CXXFLAGS and LDFLAGS are honoured."""
    if sys.platform == "win32":
        raise RuntimeError("It needs g++ or clang++ on Linux or macOS. On Windows, install under WSL.")
    compiler = find_compiler()
    shared = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    link_kernel(
        SOURCES / "module.cpp",
        output,
        workspace,
        compiler=compiler,
        targets=targets,
        flags=[*openmp_flags(compiler), *shlex.split(os.environ.get("CXXFLAGS", "")), *flags],
        main_flags=["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]],
        link_flags=[*shared, *shlex.split(os.environ.get("LDFLAGS", ""))],
    )

"""Hands the C++ extension to ninja, and the CUDA library to nvcc. Everything else is in pyproject.toml.

A kernel that does not build is left out, since the reference back end needs no compiler. pip hides what a
build prints, so the cause takes the CPU extension's place, and the package reports it at first use.
"""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent
CUDA = runpy.run_path(str(ROOT / "csrc" / "build_cuda.py"))
CPU_MODULE = "sparse_attn._cpu"


def failure_record(library: str | Path) -> Path:
    """sparse_attn/backends/cpu/extension.py reads it."""
    return Path(library).with_suffix(".failed")


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        if ext.name == CPU_MODULE:
            return self.build_cpu(output)
        try:
            CUDA["build_library"](output)
        except (OSError, RuntimeError) as error:
            print(f'warning: backend="cuda" is left out. {error}', file=sys.stderr)

    def build_cpu(self, output: Path) -> None:
        # The build folder and the checkout both outlive a build, with the outcome of the last one.
        for stale in (output, failure_record(output), failure_record(ROOT / "sparse_attn" / output.name)):
            stale.unlink(missing_ok=True)
        try:
            # Loaded here, because it imports ninja and pybind11, whose absence is one more cause.
            builder = runpy.run_path(str(ROOT / "csrc" / "build_cpu.py"))
            builder["build_extension"](output, Path(self.build_temp))
        except Exception as error:
            print(f'warning: backend="cpu" is left out. {error}', file=sys.stderr)
            output.unlink(missing_ok=True)
            output.parent.mkdir(parents=True, exist_ok=True)
            failure_record(output).write_text(str(error), "utf-8", "replace")

    def get_output_mapping(self) -> dict[str, str]:
        """What an editable install takes from the build folder, and its place in the checkout."""
        return {str(built): str(placed) for built, placed in self.possible_outputs() if built.exists()}

    def copy_extensions_to_source(self) -> None:
        for built, placed in self.possible_outputs():
            placed.unlink(missing_ok=True)
            if built.exists():
                self.copy_file(str(built), str(placed))

    def possible_outputs(self) -> list[tuple[Path, Path]]:
        libraries = [(Path(built), Path(placed)) for built, placed in super().get_output_mapping().items()]
        return libraries + [(failure_record(built), failure_record(placed)) for built, placed in libraries]


extensions = [Extension(CPU_MODULE, ["csrc/cpu/module.cpp"], optional=True)]
if CUDA["find_nvcc"]():
    extensions.append(Extension("sparse_attn._cuda", ["csrc/cuda/kernel.cu"], optional=True))
setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})

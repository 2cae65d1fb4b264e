"""Hands the C++ extension to ninja, and the CUDA library to nvcc. Everything else is in pyproject.toml."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPU, CUDA = (
    runpy.run_path(str(Path(__file__).parent / "csrc" / f"build_{name}.py")) for name in ("cpu", "cuda")
)


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        if not ext.optional:
            return CPU["build_extension"](output, Path(self.build_temp))
        try:
            CUDA["build_library"](output)
        except (OSError, RuntimeError) as error:
            print(f'warning: backend="cuda" is left out. {error}', file=sys.stderr)


extensions = [Extension("sparse_attn._cpu", ["csrc/cpu/module.cpp"])]
if CUDA["find_nvcc"]():
    extensions.append(Extension("sparse_attn._cuda", ["csrc/cuda/kernel.cu"], optional=True))
setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})

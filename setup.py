"""Hands the C++ extension to ninja. Everything else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        builder = runpy.run_path(str(Path(__file__).parent / "csrc" / "build_cpu.py"))
        builder["build_extension"](Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp))


setup(
    ext_modules=[Extension("sparse_attn._cpu", sources=["csrc/cpu/module.cpp"])],
    cmdclass={"build_ext": BuildWithNinja},
)

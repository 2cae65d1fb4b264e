"""In a source checkout Python finds the sources first, but `pip install .` put the kernels elsewhere."""

import pkgutil
import sys
from pathlib import Path

_package = sys.modules["sparse_attn"]
if Path(_package.__path__[0]).with_name("csrc").is_dir():
    _package.__path__ = pkgutil.extend_path(_package.__path__, _package.__name__)

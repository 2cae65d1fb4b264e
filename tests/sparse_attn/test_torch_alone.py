"""Of the package's dependencies, sparse_attn needs only torch."""

import os
import re
import subprocess
import sys
from importlib import metadata

PROGRAM = """
import sys
sys.modules.update({name: None for name in sys.argv[1:] if name not in sys.modules})
import torch
from sparse_attn import SparseCausalAttention, available_backends, record_paths

assert "cpu" in available_backends()
assert not any(map(sys.modules.get, ("numpy", "scipy", "triton", "crl")))
for backend in ("reference", "cpu"):
    layer = SparseCausalAttention(8, 2, batch_first=True, backend=backend)
    x = torch.randn(2, 5, 8, requires_grad=True)
    with record_paths(layer) as record:
        out = layer(x, x, x)[0]
    (out.square().sum() + record.log_path_loss).backward()
    assert all(leaf.grad.isfinite().all() and leaf.grad.any() for leaf in (x, *layer.parameters()))
"""


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def brought_by(name):
    """A distribution and all that it requires, without the extras."""
    try:
        requirements = metadata.requires(name) or []
    except metadata.PackageNotFoundError:  # It is for another platform.
        requirements = []
    names = (re.match(r"[\w.-]+", line)[0] for line in requirements if "extra ==" not in line)
    return {canonical(name)}.union(*map(brought_by, names))


def test_a_layer_trains_with_every_other_package_hidden(root):
    kept = brought_by("torch") - {"numpy", "triton"} | {"sparse-attn"}
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if kept.isdisjoint(map(canonical, owners)) and module not in sys.stdlib_module_names
    ]
    assert {"numpy", "scipy", "pytest"} <= set(hidden)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", PROGRAM, "crl", *hidden]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

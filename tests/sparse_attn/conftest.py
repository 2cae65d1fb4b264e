import importlib
import warnings

import numpy as np
import pytest
import torch

from sparse_attn.backends import FUSED
from sparse_attn.backends.cpu import extension
from sparse_attn.backends.cuda import library

from . import devices

# Without the extension there are no instruction sets, and its tests must fail, not vanish.
KERNELS = [
    f"cpu-{name}-{layout}"
    for name in extension.INSTRUCTION_SETS or ["missing"]
    for layout in ("tiled", "tiny")
]
GPU_KERNELS = ["cuda", "triton"]


def applies(item):
    """Whether the case means something for its back end, and can run on it here."""
    case = item.callspec.params if hasattr(item, "callspec") else {}
    name = case.get("kernel", case.get("backend"))
    if case.get("_each_backward") == "repeatable" and name != "triton":
        return False  # The others have one backward.
    if name not in GPU_KERNELS:
        return True
    marks = ["not_on"] if torch.cuda.is_available() else ["not_on", "not_emulated"]
    excluded = {backend for mark in marks for found in item.iter_markers(mark) for backend in found.args}
    return name not in excluded and not item.get_closest_marker("cpu_only")


def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)


def select(request, monkeypatch):
    backend, *variant = request.param.split("-")
    if variant:
        monkeypatch.setattr(extension, "instruction_set", variant[0])
        monkeypatch.setattr(extension, "layout", variant[1])  # Past 32 tokens, "tiny" means tiled.
    if backend in GPU_KERNELS:
        request.getfixturevalue(f"{backend}_kernel")
        limited = not request.node.get_closest_marker("many_tiles")
        monkeypatch.setitem(FUSED, backend, devices.taking_cpu_tensors(backend, limited))
        launch = importlib.import_module(f"sparse_attn.backends.{backend}.launch")
        for name in ("forward", "backward"):
            monkeypatch.setattr(launch, name, devices.poisoning(getattr(launch, name)))
    return backend


@pytest.fixture(params=[*KERNELS, *GPU_KERNELS])
def kernel(request, monkeypatch):
    """The name of a fused back end, set to each of its variants in turn."""
    return select(request, monkeypatch)


@pytest.fixture(params=["reference", *KERNELS, *GPU_KERNELS])
def backend(request, monkeypatch):
    return select(request, monkeypatch)


@pytest.fixture(params=["atomic", "repeatable"])
def _each_backward(request, kernel):
    torch.use_deterministic_algorithms(request.param == "repeatable")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def emulated_cuda(root, tmp_path_factory):
    return devices.build_emulated_cuda(root, tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def cuda_kernel(request, monkeypatch, lacking):
    """Makes the back end available: on the GPU if there is one, and else under emulation."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(library, "entry", request.getfixturevalue("emulated_cuda"))
        monkeypatch.setattr(library, "emulated", True)
    if problem := FUSED["cuda"].problem():
        lacking(problem)


@pytest.fixture
def triton_kernel(monkeypatch, lacking):
    if problem := FUSED["triton"].problem():
        lacking(problem)
    if not torch.cuda.is_available():
        devices.hasten_the_interpreter(monkeypatch)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield  # The interpreter computes with NumPy, which warns of every infinity.


@pytest.fixture(autouse=True)
def _poison_results(monkeypatch):
    """Fills results with NaN, and watches for the rerun in float64, which would hide an unwritten one."""
    run = extension.run

    def poisoned(direction, *call):
        devices.poison(call[-1]._asdict(), call[-1]._fields)
        finite = run(direction, *call)
        poisoned.overflows += not finite
        return finite

    poisoned.overflows = 0
    monkeypatch.setattr(extension, "run", poisoned)

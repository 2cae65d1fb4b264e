import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Before sparse_attn is imported.
# Inductor would otherwise compile, and load in a new process, a probe for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]
LONGEST = ("test_driver.py", "test_triton_compiles.py")  # Minutes each.


def pytest_collection_modifyitems(config, items):
    """Parallel workers take whole files in this order, so that the quick ones fill the gaps at the end."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: (item.path.name not in LONGEST, item.path not in slow))


def pytest_collection_finish():
    gc.freeze()  # Or else each full collection walks through all that has been imported.


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report as leaks the objects that are still frozen at exit.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def lacking():
    """Skips a test whose prerequisite is absent. CI provides them all, so there it fails."""
    return pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip


@pytest.fixture(scope="session")
def recordings():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real recordings are not beside this checkout, in ../shared/data")
    return folder


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

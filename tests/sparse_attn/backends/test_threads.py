import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparse_attn import sparse_attention
from sparse_attn.backends.cpu import extension

from ..problems import differentiate, make_problem


@pytest.mark.parametrize(
    "size", [(300, 3, 11), (5, 3, 70), (1, 1, 600)], ids=["tiny", "tiled", "one problem"]
)
@pytest.mark.cpu_only
def test_same_bits_at_any_thread_count(kernel, set_threads, size):
    call = {**make_problem(*size), "seed": 1, "dropout_p": 0.1, "backend": kernel}
    set_threads(1)
    expected, upstream = differentiate(call)
    for threads in (2, 8):
        set_threads(threads)
        torch.testing.assert_close(differentiate(call, upstream)[0], expected, rtol=0, atol=0)


def test_concurrent_calls():
    calls = [{**make_problem(4, 2, 50), "seed": seed, "backend": "cpu"} for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: sparse_attention(**call), calls))
    torch.testing.assert_close(found, [sparse_attention(**call) for call in calls], rtol=0, atol=0)


def test_python_runs_while_the_kernel_does(monkeypatch):
    """With no forced switches, the main thread can only run once the kernel has released the lock."""
    entered, state, forward = threading.Event(), {"inside": False}, extension.module.forward

    def watched(*arguments):
        state["inside"] = True
        entered.set()
        finite = forward(*arguments)
        state["inside"] = False
        return finite

    monkeypatch.setattr(extension.module, "forward", watched)
    worker = threading.Thread(target=sparse_attention, kwargs=make_problem(1, 2, 8000))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        worker.start()
        entered.wait(60)
        assert state["inside"]
    finally:
        sys.setswitchinterval(interval)
        worker.join()


def test_the_kernel_restores_subnormals():
    sparse_attention(**make_problem(), backend="cpu")
    assert torch.tensor(1e-30) * 1e-10 > 0


PROGRAM = """
import os, sys
import {first}
heavy = {{"scipy", "sklearn", "pandas", "matplotlib", "triton", "crl", "torch._dynamo"}} & set(sys.modules)
assert "{first}" != "sparse_attn" or not heavy, heavy
import numpy, sklearn.cluster, sparse_attn, torch

x = torch.randn(4, 2, 40, 8)
attend = lambda: sparse_attn.sparse_attention(x, x, x, seed=0, backend="cpu").out.numpy()
before = attend()
sklearn.cluster.KMeans(2).fit(numpy.random.rand(2000, 2))
assert (attend() == before).all()
if os.fork() == 0:
    os._exit(int((attend() != before).any()))
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("first", ["sparse_attn", "sklearn.cluster"])
def test_light_import_beside_scikit_learn_then_fork(first, tmp_path):
    program = PROGRAM.format(first=first)
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr

"""Times the operator in float32, with sampled edges, a path vector and the penalty."""

import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch

from .contenders import CONTENDERS, Shape, check_against_plain, make_inputs, make_step
from .memory import peak_mebibytes

SHAPES = {
    "main": [(2048, 1, 11, 32), (512, 4, 16, 16), (64, 4, 64, 32), (8, 4, 512, 64), (1, 4, 2048, 64)],
    # Near the main ones, with no size a multiple of a vector's width.
    "odd": [(2039, 1, 13, 31), (509, 3, 17, 17), (63, 5, 67, 33), (7, 5, 509, 63), (1, 3, 2053, 65)],
    # Few tokens with several heads, and lengths and depths between the powers of two.
    "between": [(256, 8, 6, 24), (128, 4, 33, 24), (96, 3, 41, 40), (64, 4, 50, 48)],
}
# Forward multiplies q·k and weights·v. Backward redoes q·k, and needs four more.
PRODUCTS = {"forward": 2, "both": 7}
TURNS = 5


def case(kind: str, shape: Shape) -> Any:
    return pytest.param(shape, id=f"{kind}-{'x'.join(map(str, shape))}")


every_shape = pytest.mark.parametrize("shape", [case(kind, s) for kind in SHAPES for s in SHAPES[kind]])
every_pass = pytest.mark.parametrize("passes", PRODUCTS)


def measure(benchmark: Any, step: Callable[[], object], first: bool, **labels: object) -> None:
    benchmark.extra_info.update(labels)
    if first:
        step()
        benchmark.extra_info["mebibytes"] = peak_mebibytes(step)
    if labels["name"] == "reference":  # It is no rival, and takes up to ten seconds a call.
        benchmark.pedantic(step, rounds=1)
        return
    benchmark(step)  # It calibrates with an untimed call, which also warms the allocator and the caches.


@functools.lru_cache(maxsize=1)
def prepare(shape: Shape, passes: str) -> Callable[[str], Callable[[], object]]:
    """Shares the inputs and the compiled code between the turns of one case."""
    inputs = make_inputs(shape)
    check_against_plain(inputs, "cpu")
    return functools.cache(lambda name: make_step(CONTENDERS[name](), inputs, passes))


# The contenders take turns, so that a drift in the machine's speed falls on all of them.
@pytest.mark.benchmark(max_time=0.1, min_rounds=1)
@pytest.mark.parametrize(
    ("turn", "name"),
    [(turn, name) for turn in range(TURNS) for name in CONTENDERS if turn < 1 or name != "reference"],
)
@every_pass
@every_shape
def test_attention(benchmark: Any, shape: Shape, passes: str, turn: int, name: str) -> None:
    measure(benchmark, prepare(shape, passes)(name), turn == 0, shape=shape, passes=passes, name=name)


def test_long_sequence(benchmark: Any) -> None:
    """One N × N matrix of this shape would take 512 MiB."""
    shape = (1, 2, 8192, 32)
    step = make_step(CONTENDERS["fused"](), make_inputs(shape), "both")
    measure(benchmark, step, True, shape=shape, passes="both", name="fused")


def test_matrix_product(benchmark: Any) -> None:
    """The rate that sets the floor."""
    size = 1536
    a, b, c = torch.randn(3, size, size)
    benchmark.extra_info["flop"] = 2 * size**3
    benchmark(torch.mm, a, b, out=c)

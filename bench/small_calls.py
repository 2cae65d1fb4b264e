"""Counts what the host does in a small call, forward and backward, and times it on the CPU.

It needs no GPU: there the kernels are replaced by counters. It prints Markdown.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import sparse_attn
from sparse_attn.backends import triton as triton_backend
from sparse_attn.backends.cuda import launch, library

from .contenders import CONTENDERS, Shape, make_inputs, make_step, operator
from .markdown import machine, table
from .timing import in_turns

Step = Callable[[], object]
SHAPE: Shape = (4, 1, 7, 32)
COUNTED: list[tuple[str, Shape, torch.dtype]] = [
    ("cuda", (256, 1, 7, 32), torch.float32),
    ("cuda", (256, 4, 7, 32), torch.float32),
    ("triton", (4, 4, 64, 32), torch.bfloat16),
    ("triton", (1, 4, 512, 64), torch.bfloat16),
]
_FREE = ("empty", "view", "unsqueeze", "as_strided", "detach", "alias", "aten::to")  # They launch nothing.


@contextmanager
def counting_kernels(launched: list[str]) -> Iterator[None]:
    """Lets the GPU back ends take CPU tensors, and runs no kernel of theirs."""
    from sparse_attn.backends.triton import backward, forward, sums

    def entry(packed: bytes, size: int, is_backward: bool, *_: int) -> None:
        fields = launch._CALL.unpack(packed)
        finishes = any(fields[launch._PLACES[name]] for name in ("paths_shares", "penalty"))
        launched.extend(["backward" if is_backward else "forward", "finish"][: 1 + finishes])

    with ExitStack() as patches:
        for kernel in (forward.forward, backward.by_keys, backward.by_queries, sums.prepare, sums.finish):
            record = functools.partial(lambda name, *_, **__: launched.append(name), kernel.fn.__name__)
            patches.enter_context(mock.patch.object(kernel, "run", record))
        patches.enter_context(mock.patch.multiple(library, entry=entry, emulated=True))
        patches.enter_context(
            mock.patch.multiple(triton_backend, _INTERPRETED=True, _find_problem=lambda: None)
        )
        yield


def launches(backend: str, shape: Shape, dtype: torch.dtype) -> tuple[list[str], int]:
    """PyTorch's operations and the kernels, and the number of Python calls."""
    launched: list[str] = []
    with counting_kernels(launched):
        step = make_step(
            functools.partial(operator, backend=backend), make_inputs(shape, dtype=dtype), "both"
        )
        calls = python_calls(step)
        launched.clear()
        with torch.autograd.profiler.profile() as profile:
            step()
    outermost = (
        event.name
        for event in profile.function_events
        if event.name.startswith("aten::")
        and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
    )
    return [name[6:] for name in outermost if not any(word in name for word in _FREE)] + launched, calls


def python_calls(step: Step) -> int:
    """Of the package's own functions."""
    package, count = str(Path(sparse_attn.__file__).parent), 0

    def see(frame: Any, event: str, _: Any) -> None:
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(package)

    step()
    sys.setprofile(see)
    try:
        step()
    finally:
        sys.setprofile(None)
    return count


class _Idle(torch.autograd.Function):
    """Has the operator's inputs and results, and computes nothing: the least that such a call costs."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[2]), torch.empty_like(inputs[3]), inputs[0].new_empty(SHAPE[:1])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def wall_times() -> list[list[str]]:
    inputs = make_inputs(SHAPE)
    rivals = {
        "fused": CONTENDERS["fused"](),
        "fused, output alone": lambda q, k, v, _: sparse_attn.sparse_attention(q, k, v, penalty=False)[:1],
        "an empty autograd.Function": _Idle.apply,
        "eager": CONTENDERS["eager"](),
        "SDPA": CONTENDERS["SDPA"](),
    }
    times = in_turns({name: make_step(rival, inputs, "both") for name, rival in rivals.items()}, 5, calls=50)
    return [
        [
            name,
            f"{1e6 * median(own):.0f}",
            f"{median(a / b for a, b in zip(own, times['SDPA'], strict=True)):.2f}",
        ]
        for name, own in times.items()
    ]


def main() -> None:
    print(
        machine(),
        "",
        *table([f"{SHAPE} on the CPU", "microseconds", "over SDPA"], wall_times()),
        "",
        sep="\n",
    )
    rows = [
        [
            "cpu",
            str(SHAPE),
            "",
            str(python_calls(make_step(CONTENDERS["fused"](), make_inputs(SHAPE), "both"))),
            "",
        ]
    ]
    for backend, shape, dtype in COUNTED:
        names, calls = launches(backend, shape, dtype)
        rows.append([backend, str(shape), str(len(names)), str(calls), ", ".join(names)])
    print(*table(["back end", "B, H, N, D", "launches", "Python calls", "what is launched"], rows), sep="\n")


if __name__ == "__main__":
    main()

"""Times the GPU kernels against PyTorch, in the time that the GPU takes, and prints Markdown."""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from .contenders import (
    Contender,
    check_against_plain,
    compiled,
    dense,
    make_inputs,
    make_step,
    operator,
    plain,
)
from .markdown import milliseconds, table

CALLS, TURNS = 5, 5


class Case(NamedTuple):
    backend: str
    dtype: torch.dtype
    shape: tuple[int, int, int, int]


CASES = [
    Case("cuda", torch.float32, (65536, 1, 11, 32)),
    Case("cuda", torch.bfloat16, (4096, 4, 64, 32)),
    Case("triton", torch.bfloat16, (16, 8, 512, 64)),
    Case("triton", torch.bfloat16, (2, 16, 4096, 64)),
]


def flash(*inputs: Tensor) -> tuple[Tensor, ...]:
    """It takes half precision only."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return dense(*inputs)


def flex() -> Contender:
    """Thresholded masks alone: no draws, paths, penalty or gate gradients."""

    def keep_positive(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.where(score > 0, score, -torch.inf)

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        return (flex_attention(q, k, v, keep_positive),)

    return torch.compile(attend, dynamic=False, fullgraph=True)


def time_turn(step: Callable[[], object]) -> float:
    """Seconds a call."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(CALLS):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS / 1e3


def measure(case: Case, passes: str) -> list[str]:
    inputs = make_inputs(case.shape, "cuda", case.dtype)
    check_against_plain([x[:1].float() for x in inputs], case.backend)
    contenders: dict[str, Contender] = {
        "fused": functools.partial(operator, backend=case.backend),
        "eager": plain,
        "compiled": compiled(),
    }
    if case.dtype != torch.float32:
        contenders |= {"flash": flash} | ({"flex": flex()} if passes == "forward" else {})
    steps = {name: make_step(contender, inputs, passes) for name, contender in contenders.items()}
    turns = [{name: time_turn(step) for name, step in steps.items()} for _ in range(TURNS)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in steps}
    return [
        f"{case.backend}, {str(case.dtype).removeprefix('torch.')}",
        ", ".join(map(str, case.shape)),
        f"{min(times['eager'], times['compiled']) / times['fused']:.1f}×",
        *(
            milliseconds(times[name]) if name in times else ""
            for name in ("fused", "eager", "compiled", "flash", "flex")
        ),
    ]


def main() -> None:
    header = [
        "back end",
        "B, H, N, D",
        "speed-up",
        "fused",
        "eager",
        "compiled",
        "flash SDPA",
        "FlexAttention",
    ]
    for passes, title in (("both", "Forward and backward"), ("forward", "Forward alone")):
        rows = [measure(case, passes) for case in CASES]
        print(f"**{title}**: median milliseconds.", "", *table(header, rows), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()

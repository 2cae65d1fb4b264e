"""Times the GPU kernels against PyTorch's, and prints Markdown.

Compiling takes far longer than timing. So every case compiles in a process of its own, all at once, and then
each has the GPU to itself in turn.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse_attn.backends.cuda import MOST_TOKENS

from . import contenders
from .contenders import Contender, Shape, make_inputs, make_step
from .markdown import table

Step = Callable[[], object]
CALLS, TURNS = 5, 5
HALF, FULL = torch.bfloat16, torch.float32
SDPA = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
NAMES = ["auto", "triton", "repeatable", "cuda", "eager", "compiled", "SDPA", *SDPA]


class Case(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    causal: bool = False


class Times(NamedTuple):
    """Seconds. The first two replay a CUDA graph, and so leave out the host."""

    forward: float
    both: float
    wall: float


CASES = [
    Case(FULL, (256, 1, 7, 32)),
    Case(FULL, (65536, 1, 11, 32)),
    Case(HALF, (16384, 4, 16, 16)),
    Case(HALF, (4096, 4, 64, 32)),
    Case(HALF, (16, 8, 512, 64)),
    Case(FULL, (16, 8, 512, 64)),
    Case(HALF, (2, 16, 4096, 64)),
    Case(HALF, (2, 16, 2048, 128)),
    Case(HALF, (2, 16, 4096, 64), causal=True),
]


def contender(name: str, case: Case) -> Contender:
    def dense(q: Tensor, k: Tensor, v: Tensor, paths: Tensor) -> tuple[Tensor, ...]:
        with sdpa_kernel(SDPA[name]):
            return contenders.dense(q, k, v, paths, case.causal)

    if name in SDPA:
        return dense
    if name in ("eager", "compiled", "SDPA"):
        return functools.partial(contenders.CONTENDERS[name](), is_causal=case.causal)
    backend = "triton" if name == "repeatable" else name
    return functools.partial(contenders.operator, backend=backend, is_causal=case.causal)


def select(name: str) -> None:
    torch.use_deterministic_algorithms(name == "repeatable")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def seconds(work: Step, on_gpu: bool) -> float:
    times = []
    for _ in range(TURNS if on_gpu else 1):
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls := CALLS if on_gpu else 1):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def replayed(step: Step, repeats: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(repeats):
            step()
    return seconds(graph.replay, True) / repeats


def measure(case: Case, settings: argparse.Namespace, compiled: Any, turn: Any) -> dict[str, Times | str]:
    """A contender that fails, as flash attention does in float32, gets its error for a result."""
    on_gpu = settings.device != "cpu"
    found: dict[str, Times | str] = {}
    steps: dict[str, list[Step]] = {}

    def attempt(name: str, work: Callable[[str], None]) -> None:
        try:
            select(name)
            work(name)
        except Exception as error:
            found[name] = f"{type(error).__name__}: {str(error).strip()[:200]}"
        torch.cuda.empty_cache()

    def warm_up(name: str) -> None:
        pair = [make_step(contender(name, case), inputs, passes) for passes in ("forward", "both")]
        for step in pair:
            step()
        steps[name] = pair

    def time_it(name: str) -> None:
        wall = seconds(steps[name][1], on_gpu)
        repeats = 20 if inputs[0].numel() < 10**6 else 1  # Starting a replay would take longer than they do.
        forward, both = (replayed(step, repeats) if on_gpu else seconds(step, False) for step in steps[name])
        found[name] = Times(forward, both, wall)

    try:
        if on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())
        use_tiles(settings.tiles)
        inputs = make_inputs(case.shape, settings.device, case.dtype)
        names = [name for name in settings.contenders if serves(name, case)]
        for name in names:
            if name != "eager":  # It has nothing to compile, and the cases would not fit in memory together.
                attempt(name, warm_up)
    finally:
        compiled.wait()
    with turn:
        for name in names:
            attempt(name, warm_up)
            if name in steps:
                attempt(name, time_it)
            steps.pop(name, None)
    return found


def serves(name: str, case: Case) -> bool:
    return case.shape[2] <= MOST_TOKENS if name == "cuda" else name not in SDPA or case.dtype != FULL


def use_tiles(text: str | None) -> None:
    if text:
        from sparse_attn.backends.triton import tuning

        given = [tuning.Tiles(*map(int, part.split(","))) for part in text.split("/")]
        tables: list[dict[Any, tuning.Tiling]] = [tuning.HOPPER, tuning.COMPACT]
        for tiles in tables:
            tiles.update({key: tuning.Tiling(*given, *row[len(given) :]) for key, row in tiles.items()})


def report(cases: list[Case], results: list[dict[str, Times | str]]) -> list[str]:
    titles = [
        "Forward alone, in GPU time",
        "Forward and backward, in GPU time",
        "The same, called from Python",
    ]
    lines = []
    for index, title in enumerate(titles):
        rows = []
        for case, found in zip(cases, results, strict=True):
            times = {name: each[index] for name, each in found.items() if isinstance(each, Times)}
            cells = [f"{times[name] * 1e3:.3f}" if name in times else "" for name in NAMES]
            ratios = ["", ""]
            with suppress(KeyError, ValueError):
                ratios[0] = (
                    f"{min(times[n] for n in ('eager', 'compiled') if n in times) / times['auto']:.1f}×"
                )
            with suppress(KeyError):
                ratios[1] = f"{times['auto'] / times['SDPA' if index == 2 else 'flash']:.2f}"
            rows.append([label(case), *ratios, *cells])
        header = ["case", "speed-up", f"auto / {'SDPA' if index == 2 else 'flash'}", *NAMES]
        lines += [f"**{title}**: median milliseconds.", "", *table(header, rows), ""]
    for case, found in zip(cases, results, strict=True):
        lines += [f"- {label(case)}, {name}: {why}" for name, why in found.items() if isinstance(why, str)]
    return lines


def label(case: Case) -> str:
    return f"{str(case.dtype).removeprefix('torch.')} {case.shape}{' causal' * case.causal}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_attention", description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", choices=range(len(CASES)), help="their numbers")
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--tiles", help="rows,keys,warps,stages of forward/backward, as 64,64,4,3/32,64,4,2")
    parser.add_argument("--device", default="cuda", help="cpu rehearses it on one small problem a case")
    settings = parser.parse_args()
    cases = [CASES[n] for n in settings.cases or range(len(CASES))]
    if settings.device == "cpu":
        cases = [case._replace(shape=(1, 1, min(case.shape[2], 70), case.shape[3])) for case in cases]
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU. With TRITON_INTERPRET=1, --device cpu rehearses the benchmark")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = settings, manager.Barrier(len(cases)), manager.Lock()
        results = [job.result() for job in [pool.submit(measure, case, *shared) for case in cases]]
    print(*report(cases, results), sep="\n")
    return any(isinstance(found.get("auto"), str) for found in results)


if __name__ == "__main__":
    raise SystemExit(main())

"""Times whole steps, the operator's options and start-up, and prints Markdown: python -m bench.ratios"""

import functools
import subprocess
import sys
from collections.abc import Iterator
from statistics import median

import torch

from sparse_attn import sparse_attention

from .contenders import CONTENDERS, Shape, make_inputs, make_step
from .markdown import machine, milliseconds, table
from .timing import in_turns
from .training_steps import Step, encoder_steps, spartan_steps

_LONG: Shape = (1, 4, 2048, 64)
_IMPORT = "import time, torch; t = time.perf_counter(); import sparse_attn; print(time.perf_counter() - t)"


def compare(label: str, times: dict[str, list[float]], first: str, second: str) -> list[str]:
    cells = (f"{name} {milliseconds(median(times[name]))}" for name in (first, second))
    return [label, *cells, f"{median(a / b for a, b in zip(times[first], times[second], strict=True)):.2f}"]


def attention_step(shape: Shape, causal: bool = False) -> Step:
    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, paths: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        return tuple(
            part for part in sparse_attention(q, k, v, paths=paths, is_causal=causal) if part is not None
        )

    return make_step(attend, make_inputs(shape), "both")


def on_threads(count: int, step: Step) -> Step:
    def limited() -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        step()
        torch.set_num_threads(before)

    return limited


def ratios() -> Iterator[list[str]]:
    yield compare("A step of a 4-layer encoder", in_turns(encoder_steps(), 8), "converted", "stock")
    times = in_turns({name: on_threads(1, step) for name, step in spartan_steps().items()}, 15, calls=20)
    for baseline in ("eager", "compiled"):
        yield compare("A step of SPARTAN, one thread", times, baseline, "fused")
    times = in_turns({"causal": attention_step(_LONG, True), "full": attention_step(_LONG)}, 4)
    yield compare("2,048 tokens", times, "causal", "full")
    shapes = (_LONG, (1, 1, 2048, 64), (2048, 1, 11, 32))
    scaled = {", ".join(map(str, shape)): attention_step(shape) for shape in shapes}
    scaled["torch.mm, for comparison"] = functools.partial(torch.mm, *torch.randn(2, 1536, 1536))
    for label, step in scaled.items():
        times = in_turns({"1 thread": on_threads(1, step), "2 threads": on_threads(2, step)}, 6)
        yield compare(label, times, *times)


def curve(shapes: list[Shape]) -> list[str]:
    rows = []
    for shape in shapes:
        inputs = make_inputs(shape)
        times = in_turns(
            {name: make_step(CONTENDERS[name](), inputs, "both") for name in ("fused", "eager", "SDPA")},
            0.3,
            settles=True,
        )
        rows.append([", ".join(map(str, shape)), *(milliseconds(median(each)) for each in times.values())])
    return table(["B, H, N, D", "fused", "eager", "SDPA"], rows)


def start_up() -> str:
    def python(*words: str) -> bytes:
        return subprocess.check_output([sys.executable, *words])

    added = min(float(python("-c", _IMPORT)) for _ in range(3))
    helped = median(in_turns({"help": lambda: python("-m", "crl", "--help")})["help"])
    return f"`import sparse_attn` adds {1e3 * added:.0f} ms, and `crl --help` takes {1e3 * helped:.0f} ms."


def main() -> None:
    print(machine(), "", "Median milliseconds, forward and backward.", sep="\n")
    print("The last column is the median ratio within a turn.\n")
    print(
        *table(["case", "first", "second", "first / second"], list(ratios())),
        "",
        start_up(),
        sep="\n",
        flush=True,
    )
    print("", "**Over the length**", "", *curve([(1, 4, 4**n, 64) for n in range(2, 6)]), sep="\n")
    print("", "**Over the batch**", "", *curve([(8**n, 1, 11, 32) for n in range(6)]), sep="\n")


if __name__ == "__main__":
    main()

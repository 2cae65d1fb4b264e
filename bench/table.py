"""Turns the timings into Markdown tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .contenders import CONTENDERS
from .markdown import machine, milliseconds, table
from .test_attention import PRODUCTS

TITLES = {"both": "Forward and backward", "forward": "Forward alone"}


def report(benchmarks: Sequence[Any]) -> str:
    """`benchmarks` are pytest-benchmark's records."""
    rate = next((b.extra_info["flop"] / b.stats.min for b in benchmarks if "flop" in b.extra_info), None)
    lines = [machine()]
    if rate:
        lines.append(f"The floor is the matrix products alone, at torch.mm's {rate / 1e9:.0f} GFLOP/s.")
    for passes, title in TITLES.items():
        shapes: dict[tuple[int, ...], dict[str, list[Any]]] = {}
        for record in benchmarks:
            if (labels := record.extra_info).get("passes") == passes:
                shapes.setdefault(labels["shape"], {}).setdefault(labels["name"], []).append(record)
        if not shapes:
            continue
        times = [_times(shape, row, PRODUCTS[passes], rate) for shape, row in shapes.items()]
        lines += ["", f"**{title}**: median milliseconds (quartiles in brackets).", ""]
        lines += table(["B, H, N, D", "speed-up", *CONTENDERS, "floor", "floor / fused"], times)
        lines += ["", f"**{title}**: peak memory beyond the inputs, in MiB.", ""]
        lines += table(["B, H, N, D", *CONTENDERS], [_memory(*item) for item in shapes.items()])
    return "\n".join([*lines, "", "The speed-up is that of fused over the faster of eager and compiled.", ""])


def _times(shape: tuple[int, ...], row: dict[str, Any], products: int, rate: float | None) -> list[str]:
    quartiles = {
        name: np.quantile([time for turn in turns for time in turn.stats.data], [0.25, 0.5, 0.75])
        for name, turns in row.items()
    }
    cells = [_label(shape), ""]
    if {"fused", "eager", "compiled"} <= row.keys():
        cells[1] = f"{min(quartiles['eager'][1], quartiles['compiled'][1]) / quartiles['fused'][1]:.1f}×"
    for name in CONTENDERS:
        cells.append("{1} ({0}–{2})".format(*map(milliseconds, quartiles[name])) if name in row else "")
    batch, heads, tokens, depth = shape
    if not rate or "fused" not in row:
        return [*cells, "", ""]
    floor = products * 2 * batch * heads * tokens**2 * depth / rate
    return [*cells, milliseconds(floor), f"{floor / quartiles['fused'][1]:.0%}"]


def _memory(shape: tuple[int, ...], row: dict[str, Any]) -> list[str]:
    peaks = (row[name][0].extra_info.get("mebibytes") if name in row else None for name in CONTENDERS)
    return [_label(shape), *("" if peak is None else f"{peak:.0f}" for peak in peaks)]


def _label(shape: tuple[int, ...]) -> str:
    return ", ".join(map(str, shape))

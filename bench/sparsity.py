"""Measures what `sparsify` costs a language model, beside an untrained threshold, and draws the curves.

python -m bench.sparsity TRAIN.txt TEST.txt -o sparsity.csv

Each curve moves all margins by one factor. The test text decides nothing. A call adds its run to the table.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor

from sparse_attn import SparsifyProgress, conversion_report, convert, record_paths, set_gate_bias, sparsify

TOKENS = 256
UNTRAINED_MARGINS = (1.0, 2.0, 3.0, 3.5, 4.0, 5.0)  # Below the best score of the row, the same in every head.
FACTORS = (0.6, 0.8, 1.0, 1.3)


def blocks(tokenizer: Any, path: Path) -> Tensor:
    ids = torch.tensor(tokenizer(path.read_text("utf-8"), verbose=False)["input_ids"])
    whole = ids[: len(ids) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    return whole[torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def score(model: Any, test: Tensor) -> tuple[float, Tensor]:
    """The density, and each block's cross-entropy."""
    densities, losses = [], []
    for ids in test:
        with record_paths(model, edges=True) as record:
            losses.append(model(ids, labels=ids, use_cache=False).loss)
        assert record.edges is not None
        densities.append(record.edges.density)
    return sum(densities) / len(test), torch.stack(losses)


def curve(model: Any, test: Tensor, dense: Tensor, factors: tuple[float, ...]) -> Iterator[dict[str, float]]:
    biases = {
        gates: gates.get_buffer("gate_bias").clone() for gates in conversion_report(model).sparse.values()
    }
    for factor in factors:
        for gates, bias in biases.items():
            set_gate_bias(gates, factor * bias)
        density, losses = score(model, test)
        excess = losses - dense
        yield {
            "factor": factor,
            "density": density,
            "cross_entropy": losses.mean().item(),
            "excess": excess.mean().item(),
            "standard_error": excess.std().item() / len(test) ** 0.5,
        }


def draw(table: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = figure.subplots()
    for method, rows in table.groupby("method", sort=False):
        ax.errorbar(100 * rows.density, rows.excess, rows.standard_error, marker="o", label=method)
    ax.set(
        xlabel="edges kept, %",
        ylabel="cross-entropy above the dense model's, nats",
        xscale="log",
    )
    ax.set_yscale("symlog", linthresh=0.02)
    ax.set_xticks([2, 5, 10, 20, 50], ["2", "5", "10", "20", "50"])
    ax.minorticks_off()
    ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--output", "-o", type=Path, default=Path("sparsity.csv"), help="it resumes")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=250, help="of one block each")
    parser.add_argument("--tolerance", type=float, default=0.035)
    parser.add_argument("--blocks", type=int, default=16, help="of the test text")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    batches = [{"input_ids": ids} for ids in blocks(tokenizer, options.train)]
    test = blocks(tokenizer, options.test)[: options.blocks]

    def load(relative: bool = False) -> Any:
        return convert(transformers.AutoModelForCausalLM.from_pretrained(options.model), relative=relative)

    dense = score(load(), test)[1]
    table = pd.read_csv(options.output) if options.output.exists() else pd.DataFrame({"method": []})
    trained = f"{options.steps} steps to {options.tolerance:g}"
    methods = {"untrained threshold": None, "calibration alone": 0, trained: options.steps}
    for method, steps in methods.items():
        if method in set(table.method):
            continue
        model, start = load(relative=steps is None), time.process_time()
        if steps is None:
            set_gate_bias(model, 1.0)
        else:
            saved = options.output.with_suffix(f".{steps}.pt") if steps else None
            sparsify(
                model,
                batches,
                max_steps=steps,
                tolerance=options.tolerance,
                checkpoint=saved,
                progress=report,
            )
        cost = {"method": method, "cpu_seconds": round(time.process_time() - start)}
        rows = curve(model, test, dense, UNTRAINED_MARGINS if steps is None else FACTORS)
        table = pd.concat([table, pd.DataFrame({**cost, **row} for row in rows)])
        table.to_csv(options.output, index=False, float_format="%.5g")
    draw(table, options.output.with_suffix(".png"))
    print(table.to_string(index=False))


def report(now: SparsifyProgress) -> None:
    if now.step % 5 == 0 or now.phase != "training":
        print(f"step {now.step}, {now}", flush=True)


if __name__ == "__main__":
    main()

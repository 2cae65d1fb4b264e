"""Removes the edges of a pretrained sentence encoder, while it keeps its own embeddings.

It needs `pip install ".[hf]"`, and downloads the model.
"""

import argparse
import copy
import re
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from sparse_attn import convert, sparsify

TOKENS, BATCH, HELD_OUT = 32, 12, 200


def sentences(text: str) -> list[str]:
    found = {" ".join(sentence.split()) for sentence in re.split(r"(?<=[.!?])\s|\n\n", text)}
    prose = sorted(s for s in found if len(s.split()) >= 12 and sum(map(str.isalpha, s)) > 0.7 * len(s))
    return [prose[n] for n in torch.randperm(len(prose))]


def embed(output: Any, batch: Mapping[str, Tensor]) -> Tensor:
    return F.normalize((output.last_hidden_state * batch["attention_mask"][..., None]).sum(1))


def one_minus_cosine(output: Any, dense: Any, batch: Mapping[str, Tensor]) -> Tensor:
    return 1 - (embed(output, batch) * embed(dense, batch)).sum(1).mean()


@torch.no_grad()
def report(label: str, model: Any, batch: Any, wanted: Tensor) -> dict[str, float]:
    output, mask = model(**batch, output_attentions=True), batch["attention_mask"]
    real = (mask[:, :, None] & mask[:, None]).bool()
    found, itself = embed(output, batch), 2 * torch.eye(len(wanted))
    neighbours = [(vectors @ vectors.T - itself).argmax(1) for vectors in (found, wanted)]
    figures = {
        "edges": (torch.cat(output.attentions, 1) > 0).float().mean(1)[real].mean().item(),
        "cosine": (found * wanted).sum(1).mean().item(),
        "neighbour": (neighbours[0] == neighbours[1]).float().mean().item(),
    }
    print(f"{label:<28}{figures['edges']:>10.1%}{figures['cosine']:>20.4f}{figures['neighbour']:>24.0%}")
    return figures


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
    parser.add_argument("--text", type=Path, help="plain text to train on; by default, Python's manual")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tolerance", type=float, default=0.009, help="of one minus the cosine")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    try:
        text = options.text.read_text("utf-8", "replace") if options.text else "\n\n".join(topics.values())
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        dense = transformers.AutoModel.from_pretrained(options.model)
    except OSError as problem:
        parser.error(str(problem))
    lines = sentences(text)
    if len(lines) < 2 * HELD_OUT or options.steps < 1:
        parser.error(f"it needs a step, and {2 * HELD_OUT} sentences of 12 words; the text has {len(lines)}")

    def tokenize(chosen: list[str]) -> Any:
        return tokenizer(chosen, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")

    test = tokenize(lines[:HELD_OUT])
    batches = [tokenize(lines[first : first + BATCH]) for first in range(HELD_OUT, len(lines), BATCH)]
    with torch.no_grad():
        wanted = embed(dense(**test), test)
    models = {
        label: sparsify(
            convert(copy.deepcopy(dense)),
            batches,
            max_steps=steps,
            tolerance=options.tolerance,
            divergence=one_minus_cosine,
        )
        for label, steps in (("calibrated", 0), ("trained", options.steps))
    }
    print(f"{'On held-out sentences':<28}edges left  cosine to original  same nearest neighbour")
    return [
        report(label, model, test, wanted) for label, model in {"converted": convert(dense), **models}.items()
    ]


if __name__ == "__main__":
    main()

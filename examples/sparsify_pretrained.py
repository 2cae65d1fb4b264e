"""Closes the edges of a pretrained sentence encoder, while it learns to keep its own embeddings.

Only the attention's queries and keys are trained. It needs `pip install ".[hf]"`, and downloads the model.
"""

import argparse
import copy
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from sparse_attn import convert, record_paths, set_gate_bias

TOKENS, BATCH, HELD_OUT = 32, 12, 200
FIRST_BIAS, LAST_BIAS, PATH_PRICE, LOGIT_PRICE, RATE = 4.0, -1.0, 4e-3, 1e-4, 1e-3


def sentences(text: str) -> list[str]:
    found = {" ".join(sentence.split()) for sentence in re.split(r"(?<=[.!?])\s|\n\n", text)}
    prose = sorted(s for s in found if len(s.split()) >= 12 and sum(map(str.isalpha, s)) > 0.7 * len(s))
    return [prose[n] for n in torch.randperm(len(prose))]


def embed(output: Any, mask: Tensor) -> Tensor:
    return F.normalize((output.last_hidden_state * mask[..., None]).sum(1))


@torch.no_grad()
def report(label: str, student: Any, batch: Any, wanted: Tensor) -> dict[str, float]:
    output, mask = student.eval()(**batch, output_attentions=True), batch["attention_mask"]
    real = (mask[:, :, None] & mask[:, None]).bool()
    found, itself = embed(output, mask), 2 * torch.eye(len(wanted))
    neighbours = [(vectors @ vectors.T - itself).argmax(1) for vectors in (found, wanted)]
    figures = {
        "edges": (torch.cat(output.attentions, 1) > 0).float().mean(1)[real].mean().item(),
        "cosine": (found * wanted).sum(1).mean().item(),
        "neighbour": (neighbours[0] == neighbours[1]).float().mean().item(),
    }
    print(f"{label:<28}{figures['edges']:>10.1%}{figures['cosine']:>20.3f}{figures['neighbour']:>24.0%}")
    return figures


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
    parser.add_argument("--text", type=Path, help="plain text to train on; by default, Python's manual")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    try:
        text = options.text.read_text("utf-8", "replace") if options.text else "\n\n".join(topics.values())
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        teacher = transformers.AutoModel.from_pretrained(options.model).requires_grad_(False)
    except OSError as problem:
        parser.error(str(problem))
    lines = sentences(text)
    if len(lines) < 2 * HELD_OUT or options.steps < 4:
        parser.error(f"it needs 4 steps, and {2 * HELD_OUT} sentences of 12 words; the text has {len(lines)}")

    def prepare(chosen: list[str]) -> tuple[Any, Tensor]:
        batch = tokenizer(chosen, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
        return batch, embed(teacher(**batch), batch["attention_mask"])

    student, held_out, lines = convert(copy.deepcopy(teacher)), prepare(lines[:HELD_OUT]), lines[HELD_OUT:]
    print(f"{'On held-out sentences':<28}edges left  cosine to original  same nearest neighbour")
    results = [report("converted", student, *held_out)]
    set_gate_bias(student, LAST_BIAS)
    results.append(report("closed without training", student, *held_out))

    trained = [p.requires_grad_() for name, p in student.named_parameters() if re.search("query|key", name)]
    optimizer = torch.optim.Adam(trained, RATE)
    for module in student.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    for step in range(1, options.steps + 1):
        done = step / options.steps
        set_gate_bias(student, FIRST_BIAS + (LAST_BIAS - FIRST_BIAS) * min(1.0, 2 * done))
        optimizer.param_groups[0]["lr"] = RATE * min(1.0, step / 10, 2.1 - 2 * done)
        batch, wanted = prepare([lines[n] for n in torch.randint(len(lines), (BATCH,))])
        with record_paths(student.train()) as record:
            error = (embed(student(**batch), batch["attention_mask"]) - wanted).square().sum(1).mean()
        optimizer.zero_grad()
        (error + PATH_PRICE * record.log_path_loss + LOGIT_PRICE * record.logit_loss.log()).backward()
        optimizer.step()
        if (options.steps - step) % (options.steps // 4) == 0:
            results.append(report(f"step {step}", student, *held_out))
    return results


if __name__ == "__main__":
    main()

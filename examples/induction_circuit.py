"""Finds the circuit by which a small transformer continues a repeated text, in a sparse and a dense model.

Having seen "A B", the model must follow the next "A" with "B". docs/circuits.md explains each step.
"""

import argparse
import copy
import string
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn import (
    Circuit,
    Edges,
    LossConstraint,
    ablate_edges,
    convert,
    find_circuit,
    record_paths,
    set_gate_bias,
)

LETTERS, HALF, WIDTH, HEADS, BATCH = string.ascii_uppercase, 8, 32, 4, 64
LENGTH = 2 * HALF - 1
SHIFT = 6  # In the prompts that are studied, the last token then repeats token 4. The answer is token 5.
TARGET, LOGIT_PRICE, OPEN_BIAS, KEEP = 0.05, 0.02, 4.0, 0.99


def sample(count: int, shift: int | None = None) -> tuple[Tensor, Tensor]:
    """Eight distinct letters, and the same again from a random start. Returns the texts and what follows."""
    first = torch.rand(count, len(LETTERS)).argsort(1)[:, :HALF]
    start = torch.randint(HALF, (count, 1)) if shift is None else torch.full((count, 1), shift)
    text = torch.cat([first, first.gather(1, (start + torch.arange(HALF)) % HALF)], 1)
    return text[:, :-1], text[:, 1:]


class LanguageModel(nn.Module):
    """Two stock layers. Nothing in it knows of sparse attention."""

    def __init__(self) -> None:
        super().__init__()
        self.letter = nn.Embedding(len(LETTERS), WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(LETTERS)))

    def forward(self, text: Tensor) -> Tensor:
        x, future = self.letter(text) + self.position, torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        for layer in self.layers:
            x = layer(x, future)
        return self.head(x)


def error(model: nn.Module, count: int = BATCH) -> Tensor:
    """The cross-entropy in the second half, where the next letter can be known."""
    text, following = sample(count)
    return F.cross_entropy(model(text)[:, HALF:].flatten(0, 1), following[:, HALF:].flatten())


def train(model: nn.Module, steps: int, loss: Callable[[float], Tensor]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, cycle_momentum=False)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step / steps).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.eval()


def prune(model: nn.Module, steps: int) -> None:
    constraint = LossConstraint(TARGET, multiplier=10, limits=(2, 1e3))

    def loss(progress: float) -> Tensor:
        set_gate_bias(model, OPEN_BIAS * (1 - 2 * min(1, 3 * progress)))
        with record_paths(model) as record:
            other = error(model)
        sparsity = record.log_path_loss + LOGIT_PRICE * record.logit_loss.log()
        # Dividing by λ changes no gradient's direction, and keeps its size steady for Adam.
        return constraint(sparsity, other) / constraint.multiplier

    train(model.train(), steps, loss)


def study(model: nn.Module, prompts: Tensor, held_out: Tensor) -> tuple[Edges, Circuit, dict[str, float]]:
    """Finds the circuit on `prompts`, and checks it on the others."""
    answer = (SHIFT + HALF - 1) % HALF

    def log_probability() -> Tensor:
        return -F.cross_entropy(model(prompts)[:, -1], prompts[:, answer])

    def accuracy() -> float:
        return (model(held_out)[:, -1].argmax(1) == held_out[:, answer]).float().mean().item()

    circuit = find_circuit(model, log_probability, keep=KEEP)
    with torch.no_grad():
        with record_paths(model, edges=True) as record:
            whole = accuracy()
        with ablate_edges(model, circuit, complement=True):
            alone = accuracy()
        with ablate_edges(model, circuit):
            without = accuracy()
        cross_entropy = error(model, 2000).item()
    assert record.edges is not None
    figures = {
        "cross-entropy": cross_entropy,
        "open edges in a prompt": record.edges.count() / len(held_out),
        "edges in the circuit": circuit.count(),
        "heads in the circuit": len(circuit.heads),
        "accuracy": whole,
        "accuracy with only the circuit": alone,
        "accuracy without the circuit": without,
    }
    return record.edges, circuit, figures


def main(arguments: list[str] | None = None) -> dict[str, tuple[Circuit, dict[str, float]]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", "-o", type=Path, default=Path("induction_circuit.png"))
    parser.add_argument("--steps", type=int, default=1000, help="in each of the two phases (1000)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.steps < 10 or not options.output.parent.is_dir():
        parser.error("--steps must be at least 10, and the folder of --output must exist")
    torch.manual_seed(options.seed)
    dense = LanguageModel()
    train(dense, options.steps, lambda _: error(dense))
    # Sampled gates would act as dropout, which rewards a model for keeping spare heads.
    sparse = convert(copy.deepcopy(dense), gates="threshold")
    prune(sparse, options.steps)
    train(dense.train(), options.steps, lambda _: error(dense))  # So that both have had as many steps.

    prompts, held_out = sample(64, SHIFT)[0], sample(1000, SHIFT)[0]
    tokens, results = [LETTERS[letter] for letter in held_out[0]], {}
    figure = Figure(figsize=(12, 5), layout="constrained")
    models = {"dense": convert(dense, gates="open"), "sparse": sparse}
    for (name, model), (left, right) in zip(models.items(), figure.subplots(2, 2), strict=True):
        edges, circuit, figures = study(model, prompts, held_out)
        edges.draw(tokens, ax=left).set_title(f"The {name} model's edges")
        circuit.draw(tokens, ax=right).set_title(f"Its circuit for the next letter, {tokens[SHIFT - 1]}")
        results[name] = circuit, figures
    print(f"{'dense':>9}{'sparse':>9}")
    for name in results["dense"][1]:
        print("".join(f"{figures[name]:9.3g}" for _, figures in results.values()), "", name)
    print("The sparse model's circuit:", *results["sparse"][0].tolist(), sep="\n  ")
    figure.savefig(options.output, dpi=100)
    print(f"Wrote {options.output}")
    return results


if __name__ == "__main__":
    main()

"""Converts a tiny model of every architecture in Transformers, and compares it with the stock model.

python -m bench.architectures FILE.csv [model types]

It adds a row as soon as it has one, and skips those that the file holds, so an interrupted survey resumes.
"""

import copy
import csv
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bench import tiny_models
from sparse_attn import conversion_report, convert

TOLERANCE = 1e-4  # Of each output's largest value.


class Row(NamedTuple):
    model_type: str
    verdict: str  # equal, other weights, refused, WRONG, no attention, not built or not run.
    error: str = ""
    gates_run: int = 0
    gates: int = 0
    note: str = ""


def survey(model_type: str) -> Row:
    row = None
    try:
        for stock in tiny_models.candidates(model_type):
            row = _judge(model_type, stock)
            if row.verdict != "not run":
                break
    except Exception as error:  # From Transformers, since `_judge` catches what a converted model raises.
        return row or Row(model_type, "not built", note=_brief(error))
    assert row is not None
    return row


def _judge(model_type: str, stock: nn.Module) -> Row:
    if not conversion_report(stock).dense:
        return Row(model_type, "no attention")
    sparse, untouched = copy.deepcopy(stock), copy.deepcopy(stock)
    try:
        report = conversion_report(convert(sparse))
    except (TypeError, ValueError) as error:
        changed = conversion_report(sparse).sparse
        return Row(model_type, "WRONG" if changed else "refused", note=str(error).split(". ")[0])
    ran: set[str] = set()
    for name, module in sparse.named_modules():
        module.register_forward_hook(lambda *_, name=name: ran.add(name))
    errors: list[float] = []
    # A part that the whole model did not reach, such as a vision tower, is then called on its own.
    for name, part in stock.named_modules():
        missed = (gate for gate in report.sparse if gate not in ran and f".{gate}".startswith(f".{name}"))
        if isinstance(part, transformers.PreTrainedModel) and any(missed):
            try:
                errors += _compare(part, sparse.get_submodule(name))
            except Exception as error:
                return Row(model_type, "WRONG", note=_brief(error))
    owners = {gate: gate.partition(".sparse_gates")[0] for gate in report.sparse}
    reached = ran & owners.keys()
    if skipped := [gate for gate, owner in owners.items() if owner in ran and gate not in ran]:
        return Row(model_type, "WRONG", note=f"{skipped[0]} was passed over")
    if not reached:
        return Row(model_type, "not run", gates=len(owners), note="no guessed input reaches its attention")
    dense = sorted({note.split()[0] for note in report.dense.values()})
    verdict = "equal" if all(error <= TOLERANCE for error in errors) else "WRONG"
    if verdict == "WRONG" and len(reached) == len(owners):
        outputs = list(_compare(copy.deepcopy(untouched), convert(untouched), weights=False))
        verdict = "other weights" if outputs and max(outputs) <= TOLERANCE else verdict
    note = f"stays dense: {', '.join(dense)}" if dense else ""
    return Row(model_type, verdict, f"{max(errors):.0e}", len(reached), len(owners), note)


def _compare(stock: Any, sparse: Any, weights: bool = True) -> Iterator[float]:
    """With the first input that the stock model takes, under its default implementation and "eager"."""
    inputs = next((inputs for inputs in tiny_models.guesses(stock) if _expected(stock, inputs)), None)
    if inputs is None:
        return
    padded = []
    if "input_ids" in inputs:
        padded.append({**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])})
        padded[0]["attention_mask"][1, -3:] = 0
    eager: dict[str, Any] = {**inputs, "output_attentions": True} if weights else inputs
    for calls in ([inputs, *padded], [eager, *padded]):
        for call in calls:
            if expected := _expected(stock, call):
                for x, y in zip(_outputs(sparse, call), expected, strict=True):
                    yield float(((x - y).abs().max() / y.abs().max().clamp(min=1e-6)).nan_to_num(torch.inf))
        stock.set_attn_implementation("eager")
        sparse.set_attn_implementation("eager")


def _expected(stock: nn.Module, inputs: dict[str, Any]) -> list[Tensor]:
    """Nothing, if the stock model does not take these inputs."""
    try:
        outputs = _outputs(stock, inputs)
    except Exception:
        return []
    return outputs if all(x.isfinite().all() for x in outputs) else []


@torch.no_grad()
def _outputs(model: nn.Module, inputs: dict[str, Any]) -> list[Tensor]:
    """Padding may read no key at all, and then the stock implementations differ among themselves."""
    torch.manual_seed(2)
    result, real = model(**inputs), inputs.get("attention_mask")
    if isinstance(result, dict) and "output_attentions" not in inputs:
        result = {key: value for key, value in result.items() if "attentions" not in key}
    leaves = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
    return [x[real.bool()] if real is not None and x.shape[:2] == real.shape else x for x in leaves]


def _brief(error: Exception) -> str:
    """Only the kind of an error, whose text may name paths."""
    return type(error).__name__


def main(path: Path, model_types: list[str]) -> None:
    if not path.exists():
        path.write_text(",".join(Row._fields) + "\n")
    done = {row["model_type"] for row in csv.DictReader(path.read_text().splitlines())}
    for model_type in model_types or tiny_models.class_names():
        if model_type not in done:
            row = survey(model_type)
            with path.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    if not os.environ.get("HF_HUB_OFFLINE"):
        sys.exit("Set HF_HUB_OFFLINE=1, since some default configs would download a backbone's.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    main(Path(sys.argv[1]), sys.argv[2:])

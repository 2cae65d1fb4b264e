"""`sparsify`: calibration, training within a budget, and resuming."""

import itertools
import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_attn.ops import checks
from sparse_attn.sparsifying import checkpoint as checkpoints
from sparse_attn.sparsifying.batches import Batches, digest
from sparse_attn.sparsifying.divergence import Batch, Divergence
from sparse_attn.sparsifying.optimizer import Optimizer
from sparse_attn.sparsifying.progress import Report, SparsifyProgress, reporting
from sparse_attn.sparsifying.pruner import SEARCHES, Pruner, Score, pace, trainable

_Model = TypeVar("_Model", bound=nn.Module)
_HOLDING_SHARE, _CALIBRATING_SHARE = 0.015, 0.04  # Of max_seconds.
_SECONDS_PER_SAVE = 120


def sparsify(
    model: _Model,
    batches: Iterable[Batch],
    max_seconds: float | None = None,
    *,
    max_steps: int | None = None,
    tolerance: float = 0.02,
    divergence: Divergence | None = None,
    held_out: Iterable[Batch] | None = None,
    learning_rate: float = 1e-3,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | Report = True,
) -> _Model:
    """Removes as many edges of a converted model as it can, in place, while its outputs stay as they were.

    It calibrates a margin for each head, and then trains those margins and the weights to imitate the model
    as it came, with all edges open. It returns the model in eval(), as the sparsest one that held the
    tolerance on the held-out batches. It warns if training could not hold it.

    It trains the weights that need a gradient, apart from embedding tables. So a model that PEFT has wrapped
    trains its LoRA alone, and a frozen one only its margins.

    Args:
        model: What `convert` returned.
        batches: Dicts of the model's arguments, which are repeated as needed. They need no labels.
        max_seconds: The time for the whole run. Calibration takes a few passes, however little this is.
        max_steps: The number of training steps, of one batch each. 0 only calibrates. Without either limit,
            the run takes ten minutes.
        tolerance: The divergence from the dense model that is allowed.
        divergence: A function of the output, the dense output and the batch, which gives a scalar. For logits
            the default is the KL divergence, in nats a token. For other outputs it is half the squared error
            over the squared size, which is about one minus the cosine.
        held_out: Batches on which to check the tolerance. By default, up to a fifth of `batches`.
        learning_rate: The most that a weight moves in a step, as a share of its tensor's typical size.
        checkpoint: A file that is written every two minutes, and at an interruption. The same call then
            resumes from it, and the limits count the earlier time and steps.
        progress: Whether to show progress, or a function that takes each `SparsifyProgress`.
    """
    if max_seconds is None:
        max_seconds = 600 if max_steps is None else math.inf
    seconds = checks.check_number("max_seconds", max_seconds, 0, 1e9 if max_steps is None else math.inf)
    steps = math.inf if max_steps is None else checks.check_integer("max_steps", max_steps, 0)
    rate = checks.check_number("learning_rate", learning_rate, 0, 1)
    if not callable(progress):
        checks.check_flags(progress=progress)
    weights = trainable(model)
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    weights = {name: weight for name, weight in weights.items() if id(weight) not in tables}
    with torch.inference_mode(False), reporting(progress) as report:
        pruner = Pruner(model, weights, tolerance, divergence)
        run = _Run(pruner, seconds, steps, None if checkpoint is None else Path(checkpoint), report)
        try:
            run.train(run.start(Batches(batches), held_out, rate))
            score = pruner.finish(trained=run.step > 0)
        finally:
            try:
                run.save()
            finally:
                pruner.restore_best()
        run.tell("done", score)
    return model


class _Run:
    def __init__(
        self, pruner: Pruner, seconds: float, steps: float, path: Path | None, report: Report
    ) -> None:
        self.pruner, self.max_seconds, self.max_steps = pruner, seconds, steps
        self.path, self.report = path, report
        self.step, self.began, self.reserve = 0, time.monotonic(), 0.0
        self.has_begun = False

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def share(self) -> float:
        """Of the budget for training, which leaves time for the last search."""
        if self.step >= self.max_steps or self.seconds() >= self.max_seconds - self.reserve:
            return 1.0
        return max(self.step / self.max_steps, self.seconds() / (self.max_seconds - self.reserve))

    def tell(self, phase: str, score: Score) -> None:
        self.report(SparsifyProgress(phase, self.step, self.seconds(), self.share(), *score))

    def start(self, batches: Batches, held_out: Iterable[Batch] | None, rate: float) -> Iterator[Batch]:
        """Calibrates or resumes, and returns the batches to train on."""
        pruner, saved = self.pruner, None if self.path is None else checkpoints.load(self.path)
        if held_out is None and len(batches.first) == 1:
            message = "With one batch none can be held out, so the tolerance holds only on that one"
            warnings.warn(message, UserWarning, stacklevel=3)
        candidates = batches.candidates() if held_out is None else Batches(held_out, "held_out").first
        if saved is not None:
            self._resume(saved)
        began = time.monotonic()
        if saved is None:
            pruner.hold_out(candidates, _HOLDING_SHARE * self.max_seconds)
        else:
            pruner.hold_out(saved["held_out"])
        self.reserve = SEARCHES * (time.monotonic() - began)
        stream = batches.training([batch for batch, _ in pruner.held_out])
        self.optimizer = Optimizer(pruner.weights, rate)
        if saved is None:
            stream, calibrating = itertools.tee(stream)
            pruner.calibrate(calibrating, _CALIBRATING_SHARE * self.max_seconds)
        else:
            self.optimizer.load_state_dict(saved["optimizer"])
        self.has_begun = True
        self.save()
        self.tell("calibrated", Score(*pruner.best["score"]))
        return itertools.islice(stream, self.step, None)

    def train(self, stream: Iterator[Batch]) -> None:
        pruner, saved_at = self.pruner, self.seconds()
        average, margins = Score(*pruner.best["score"]), list(pruner.log_margins.values())
        while (share := self.share()) < 1 and (batch := next(stream, None)) is not None:
            loss, score = pruner.loss(batch)
            gradients = torch.autograd.grad(loss, [*margins, *pruner.weights.values()], allow_unused=True)
            for margin, gradient in zip(margins, gradients, strict=False):
                margin.grad = gradient
            self.optimizer.step(gradients[len(margins) :], pace(self.step, share))
            pruner.step(self.step, share)
            self.step += 1
            if pruner.is_due(self.step):
                pruner.evaluate()
            if math.isfinite(score.divergence):
                average = Score(*(0.9 * old + 0.1 * new for old, new in zip(average, score, strict=True)))
            self.tell("training", average)
            if self.seconds() - saved_at > _SECONDS_PER_SAVE:
                self.save()
                saved_at = self.seconds()

    def save(self) -> None:
        if self.path is None or not self.has_begun:
            return
        state = {
            "tolerance": self.pruner.tolerance,
            "model": self._model(),
            "held_out": [dict(batch) for batch, _ in self.pruner.held_out],
            "pruner": self.pruner.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": self.step,
            "seconds": self.seconds(),
        }
        checkpoints.save(self.path, state)

    def _resume(self, saved: dict[str, Any]) -> None:
        """The model may be the dense one, or the one that the interrupted call left."""
        state = saved["pruner"]
        known = [_digest(weights) for weights in (state["dense"], state["best"]["weights"])]
        other = (
            "model" if saved["model"] != self._model() or _digest(self.pruner.weights) not in known else ""
        )
        if other := other or ("tolerance" if saved["tolerance"] != self.pruner.tolerance else ""):
            raise ValueError(f"{self.path} belongs to a run with another {other}. Choose another checkpoint")
        self.pruner.load_state_dict(state)
        self.step, self.began = saved["step"], self.began - saved["seconds"]

    def _model(self) -> list[Any]:
        """Its layers, the shapes of the weights that are trained, and a digest of the others."""
        pruner = self.pruner
        fixed = {name: w for name, w in pruner.model.named_parameters() if name not in pruner.weights}
        return [
            list(pruner.layers),
            {name: list(w.shape) for name, w in pruner.weights.items()},
            _digest(fixed),
        ]


def _digest(weights: Mapping[str, Tensor]) -> str:
    """A new adapter starts at random, and calibration replaces the gates' biases."""
    return digest({name: w for name, w in weights.items() if "lora_" not in name and "gate_bias" not in name})

"""`sparsify` for the Trainer of Transformers. `import sparse_attn` does not load this file."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
from transformers import TrainerCallback

from sparse_attn._gates import Site
from sparse_attn.graphs.watching import Place, Run, Watcher, watch
from sparse_attn.sparsifying import checkpoint
from sparse_attn.sparsifying.batches import Batches
from sparse_attn.sparsifying.divergence import Batch, Divergence
from sparse_attn.sparsifying.pruner import Pruner, Score, trainable

__all__ = ["SparsifyCallback"]


class SparsifyCallback(TrainerCallback):
    """Lets a Trainer do the training of `sparsify`, with its own optimiser, schedule, logs and checkpoints.

    The callback calibrates before the first step, and replaces the model's loss by that of `sparsify`. So the
    model learns to keep its outputs, and not to fit the labels. After the last step it is the sparsest model
    that held the tolerance. The logs gain its `density` and `divergence`.

    Args:
        model: What `convert` returned, with its dense weights.
        held_out: A few batches, as dicts of the model's arguments, that the Trainer does not train on.
        tolerance: As in `sparsify`.
        divergence: As in `sparsify`.
    """

    score: Score | None = None
    """The `density` and the `divergence` of the finished model, on the held-out batches."""

    def __init__(
        self,
        model: nn.Module,
        held_out: Iterable[Batch],
        *,
        tolerance: float = 0.02,
        divergence: Divergence | None = None,
    ) -> None:
        self._pruner = Pruner(model, trainable(model), tolerance, divergence)
        self._held_out = Batches(held_out, "held_out").first
        self._replacement, self._replacing = _Replacement(self._pruner), ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._replacing.close()  # An error may have ended the last run within a step.
        if parts["model"] is not self._pruner.model:
            raise ValueError("SparsifyCallback and the Trainer must be given the same model")
        if args.world_size > 1 or args.n_gpu > 1 or args.deepspeed:
            raise ValueError("SparsifyCallback trains on one device. Start one process, which sees only that")
        if args.gradient_checkpointing:
            raise ValueError("SparsifyCallback cannot train under gradient_checkpointing. Turn that off")
        if state.global_step:
            path = _state_file(args, state)
            if not path.is_file() or (saved := checkpoint.load(path)) is None:
                raise ValueError(
                    f"{path} is missing. Resume from a checkpoint that this callback helped to write"
                )
            self._pruner.load_state_dict(saved)
        self._pruner.hold_out(self._held_out)
        if not state.global_step:
            self._pruner.calibrate(parts["train_dataloader"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._replacing.enter_context(watch(self._pruner.model, self._replacement))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._replacing.close()
        self._pruner.step(state.global_step, state.global_step / state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._pruner.is_due(state.global_step):
            self._pruner.evaluate()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs and (scores := self._replacement.scores):
            means = Score(*map(fmean, zip(*scores, strict=True)))._asdict()
            logs.update(means)
            state.log_history[-1].update(means)
            scores.clear()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        checkpoint.save(_state_file(args, state), self._pruner.state_dict())

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._replacing.close()
        self.score = self._pruner.finish(trained=True)


class _Replacement(Watcher):
    """Answers the Trainer's call of the model with the pruner's loss."""

    what, depth = "SparsifyCallback", 4

    def __init__(self, pruner: Pruner) -> None:
        self.pruner = pruner
        self.scores: list[Score] = []

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        loss, score = self.pruner.loss({key: x for key, x in kwargs.items() if key != "num_items_in_batch"})
        self.scores.append(score)
        return {"loss": loss}

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        return inner


def _state_file(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", "sparsify.pt")

"""The one training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from crl.job import Job, generators
from crl.soap import Soap
from crl.step import Anneal, Loss, Step

Figures = dict[str, float]

_WARM_UP_STEPS = 20
_SETBACKS_ALLOWED = 3
_CPU = torch.device("cpu")


def check_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or one such as "cuda:1", got {name!r}.')
    if device.type == "cpu":
        return _CPU
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f'device is {name!r}, but torch sees {count} GPUs. Use device="cpu".')
    torch.cuda.init()
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@contextmanager
def isolated(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds a fit, shields it from the caller's modes and dtype, and leaves their generators as they were.

    Within it, new tensors are made on `device`.
    """
    gpus = [device.index] if device.type == "cuda" else []
    with (
        device if device != torch.get_default_device() else nullcontext(),
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus)):
            generator.manual_seed(int(seed) % 2**64)
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def constant(_: float) -> float:
    return 1.0


def hold_then_decay(fraction: float) -> float:
    return min(1.0, 2 * (1 - fraction))


class Memory(Protocol):
    """What a loss carries from step to step, besides the module. A checkpoint must hold it too."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


@dataclass
class _Phase:
    """How far a phase has come."""

    rate: float
    lowest: float
    best: dict[str, Tensor]
    good: dict[str, Tensor]
    scores: list[float] = field(default_factory=list)
    step: int = 0
    setbacks: int = 0
    over: bool = False


class Trainer:
    """Runs the phases of one fit, and records them.

    After a loss or gradient that is not finite, it goes back to the last good weights with half the learning
    rate. If that keeps happening it keeps those weights, sets `stop_reason`, and skips all later phases.
    Looking means waiting for the device, so it notices up to 20 steps late, but before it keeps any weights.
    """

    def __init__(self, label: str = "", job: Job | None = None) -> None:
        self.label, self.job = label, job or Job()
        self.history: list[dict[str, float | str]] = []
        self.steps = 0
        self.stop_reason: str | None = None

    def run(
        self,
        phase: str,
        module: nn.Module,
        loss: Loss,
        evaluate: Callable[[], Figures],
        *,
        steps: int,
        rate: float,
        schedule: Callable[[float], float] = hold_then_decay,
        anneal: Anneal | None = None,
        keep_best: bool = True,
        finished: Callable[[Sequence[float]], bool] | None = None,
        memory: Memory | None = None,
    ) -> int:
        """Trains `module`, leaves it in `eval()`, and returns the number of steps taken.

        Args:
            loss, anneal: As `Step` takes them.
            evaluate: Figures on held-out data, among them a "score", which is better when lower.
            schedule: From the fraction of the phase done to the factor on `rate`.
            keep_best: Ends with the weights that scored best, which may be those that it began with.
            finished: Given the scores so far, says whether to end early.
        """
        job, step = self.job, Step(module, loss, anneal, self.job)
        if saved := job.journal and job.journal.begin():
            state = self._resume(saved, module, step.optimizer, memory)
        else:
            start = _snapshot(module)
            state = _Phase(rate, self._evaluate(module, evaluate)["score"], start, start)
        if job.bars:
            job.bars.begin(self.label + phase, state.step)
        if state.over:
            return state.step

        interval = max(10, min(100, steps // 20))
        while state.step < steps and not self.stop_reason:
            fraction = state.step / steps
            pace = state.rate * min((state.step + 1) / _WARM_UP_STEPS, schedule(fraction))
            finite = step.take(fraction, pace)
            state.step, self.steps = state.step + 1, self.steps + 1
            if job.bars:
                job.bars.advance()
            due = state.step % interval == 0 or state.step == steps
            if due and (finite := finite and step.all_finite()):
                figures = self._evaluate(module, evaluate)
                if finite := math.isfinite(figures["score"]):
                    state.good = _snapshot(module)
                    if not figures["score"] > state.lowest:
                        state.best, state.lowest = state.good, figures["score"]
                    state.scores.append(figures["score"])
                    self.history.append({"phase": phase, "step": self.steps, **figures})
                    if finished and finished(state.scores):
                        break
                    if job.journal and job.journal.due:
                        job.journal.keep(self._checkpoint(state, step.optimizer, memory))
            if not finite:
                module.load_state_dict(state.good)
                state.rate, state.setbacks = state.rate / 2, state.setbacks + 1
                step.reset()
                if state.setbacks > _SETBACKS_ALLOWED:
                    self.stop_reason = (
                        f'the loss was not finite {state.setbacks} times in the phase "{phase}"'
                    )
        state.good, state.best, state.over = state.best if keep_best else state.good, {}, True
        module.eval().load_state_dict(state.good)
        if job.journal:
            job.journal.keep(self._checkpoint(state, None, memory))
        return state.step

    def _evaluate(self, module: nn.Module, evaluate: Callable[[], Figures]) -> Figures:
        """Ranks that differed by a rounding must not take different turns."""
        module.eval()
        with torch.no_grad():
            figures = evaluate()
        return {**figures, "score": self.job.mean(torch.tensor(figures["score"], dtype=torch.float64)).item()}

    def _checkpoint(self, state: _Phase, optimizer: Soap | None, memory: Memory | None) -> dict[str, Any]:
        """It is taken only where the module holds the weights `good`."""
        return {
            "phase": vars(state),
            "trainer": [self.history, self.steps, self.stop_reason],
            "generators": [generator.get_state() for generator in generators()],
            "optimizer": optimizer and optimizer.state_dict(),
            "memory": memory and memory.state_dict(),
        }

    def _resume(
        self, saved: dict[str, Any], module: nn.Module, optimizer: Soap, memory: Memory | None
    ) -> _Phase:
        state = _Phase(**saved["phase"])
        module.eval().load_state_dict(state.good)
        self.history, self.steps, self.stop_reason = saved["trainer"]
        if not state.over:
            optimizer.load_state_dict(saved["optimizer"])
        if memory is not None:
            memory.load_state_dict(saved["memory"])
        for generator, reached in zip(generators(), saved["generators"], strict=False):
            generator.set_state(reached)
        return state


def _snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}

"""The one training loop."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from rich.progress import Progress
from torch import Tensor, nn

from crl.soap import Soap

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


class Trainer:
    """Runs the phases of one fit, and records them.

    After a loss or gradient that is not finite, it goes back to the last good weights with half the learning
    rate. If that keeps happening it keeps those weights, sets `stop_reason`, and skips all later phases.
    """

    def __init__(self, label: str = "", progress: Progress | None = None) -> None:
        self.label, self.progress = label, progress
        self.history: list[dict[str, float | str]] = []
        self.steps = 0
        self.stop_reason: str | None = None

    def run(
        self,
        phase: str,
        module: nn.Module,
        loss: Callable[[float], Tensor],
        evaluate: Callable[[], Figures],
        *,
        steps: int,
        rate: float,
        schedule: Callable[[float], float] = hold_then_decay,
        keep_best: bool = True,
        finished: Callable[[Sequence[float]], bool] | None = None,
    ) -> int:
        """Trains `module`, leaves it in `eval()`, and returns the number of steps taken.

        Args:
            loss: Draws a batch and returns its loss. Like `schedule`, it gets the fraction of the phase done.
            evaluate: Figures on held-out data, among them a "score", which is better when lower.
            keep_best: Ends with the weights that scored best, which may be those that it began with.
            finished: Given the scores so far, says whether to end early.
        """
        optimizer, setbacks, step = Soap(module.parameters()), 0, 0
        scores: list[float] = []
        best = good = _snapshot(module)
        module.eval().zero_grad()
        with torch.no_grad():
            lowest = evaluate()["score"]
        interval = max(10, min(100, steps // 20))
        task = None if self.progress is None else self.progress.add_task(self.label + phase, total=steps)
        while step < steps and not self.stop_reason:
            pace = rate * min((step + 1) / _WARM_UP_STEPS, schedule(step / steps))
            finite = _descend(module, optimizer, loss, step / steps, pace)
            step, self.steps = step + 1, self.steps + 1
            if finite and (step % interval == 0 or step == steps):
                module.eval()
                with torch.no_grad():
                    figures = evaluate()
                if finite := math.isfinite(figures["score"]):
                    good = _snapshot(module)
                    if not figures["score"] > lowest:
                        best, lowest = good, figures["score"]
                    scores.append(figures["score"])
                    self.history.append({"phase": phase, "step": self.steps, **figures})
                    if finished and finished(scores):
                        break
            if not finite:
                module.load_state_dict(good)
                rate, setbacks = rate / 2, setbacks + 1
                optimizer = Soap(module.parameters())
                if setbacks > _SETBACKS_ALLOWED:
                    self.stop_reason = f'the loss was not finite {setbacks} times in the phase "{phase}"'
            if self.progress is not None and task is not None:
                self.progress.update(task, completed=step)
        if self.progress is not None and task is not None:
            self.progress.update(task, completed=step, total=step)
        module.load_state_dict(best if keep_best else good)
        module.eval()
        return step


def _descend(
    module: nn.Module, optimizer: Soap, loss: Callable[[float], Tensor], fraction: float, rate: float
) -> bool:
    if not module.training:
        module.train()
    value = loss(fraction)
    value.backward()
    gradient = optimizer.collect()
    norm = gradient.norm().item()
    if not math.isfinite(value.item() + norm):
        return False
    if norm > 1:
        gradient /= norm
    optimizer.step(rate)
    return True


def _snapshot(module: nn.Module) -> dict[str, Tensor]:
    return copy.deepcopy(module.state_dict())

"""What surrounds a fit, whichever model it is: its progress bars, checkpoint, ranks and CUDA graphs."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich import progress
from rich.console import Console
from torch import Tensor

from crl import capture
from crl.saving.journal import Journal
from sparse_attn._distributed import mean_over_ranks

_SECONDS_TO_ESTIMATE = 8.0


class Job:
    """The default is silent, keeps no checkpoint, runs alone and captures nothing."""

    def __init__(
        self,
        journal: Journal | None = None,
        ranks: int = 1,
        bars: "Bars | None" = None,
        recorder: capture.Recorder | None = None,
    ) -> None:
        self.journal, self.ranks, self.bars, self.graphs = journal, ranks, bars, capture.Graphs(recorder)

    def share(self, count: int) -> int:
        """This rank's part of a batch."""
        return math.ceil(count / self.ranks)

    def mean(self, values: Tensor) -> Tensor:
        return values if self.ranks == 1 else mean_over_ranks(values)

    def own_draws(self) -> AbstractContextManager:
        """Ranks draw their own batches within it, and the same numbers outside."""
        return nullcontext() if self.ranks == 1 else _reseeded()


class Bars:
    """One bar for the whole fit. A log, which cannot show it move, gets the estimate and the phases."""

    def __init__(self, expected_steps: int) -> None:
        columns = (
            progress.TextColumn("{task.description:<32}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
        )
        self.display = progress.Progress(*columns, console=Console(stderr=True))
        self.task = self.display.add_task("Preparing", total=1, left="")
        self.expected, self.done, self.timed, self.start = expected_steps, 0, 0, time.monotonic()
        self.announced, self.logged = False, ""

    def begin(self, name: str, resumed_steps: int) -> None:
        self.done += resumed_steps
        self.display.update(self.task, description=name)
        self._log(name)

    def advance(self) -> None:
        self.done, self.timed = self.done + 1, self.timed + 1
        if self.timed % 10 == 0:
            self.expected = max(self.expected, round(1.05 * self.done))
            ready = time.monotonic() - self.start > _SECONDS_TO_ESTIMATE
            self.display.update(self.task, completed=self.done / self.expected, left=self._left() * ready)
            if ready and not self.announced:
                self.announced = True
                self._log("Training")

    def _log(self, name: str) -> None:
        if self.announced and name != self.logged and not self.display.console.is_terminal:
            self.logged = name
            self.display.console.print(f"{name} ({self._left()})", markup=False, highlight=False)

    def _left(self) -> str:
        seconds = (time.monotonic() - self.start) / max(self.timed, 1) * (self.expected - self.done)
        return f"about {math.ceil(seconds / 60)} min left"


@contextmanager
def start_job(
    problem: Any,
    expected_steps: int,
    verbose: bool,
    checkpoint: str | os.PathLike[str] | None,
    distributed: bool,
) -> Iterator[Job]:
    """`problem` is a tree of the data and the settings."""
    if distributed and not (dist.is_available() and dist.is_initialized()):
        raise ValueError("distributed=True needs torch.distributed.init_process_group, as under torchrun.")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
    journal = None if checkpoint is None else Journal(Path(checkpoint), [problem, ranks], rank == 0)
    bars = Bars(expected_steps) if verbose and rank == 0 else None
    # Several ranks reseed their generators and exchange gradients within a step, which a graph cannot hold.
    job = Job(journal, ranks, bars, capture.recorder_for(torch.get_default_device()) if ranks == 1 else None)
    with nullcontext() if bars is None else bars.display:
        try:
            yield job
        finally:
            job.graphs.clear()
        if bars is not None:
            bars.display.update(bars.task, description="Fitted", completed=1, left="")


def describe(estimator: Any, *data: Any) -> list[Any]:
    """All on which a fit's result depends."""
    return [
        {name: value for name, value in estimator.get_params().items() if name not in ("verbose", "device")},
        data,
    ]


def generators() -> list[torch.Generator]:
    """Those that a fit draws from, within `isolated`."""
    device = torch.get_default_device()
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]


@contextmanager
def _reseeded() -> Iterator[None]:
    seed = int(torch.randint(2**62, ())) + dist.get_rank()
    states = [(generator, generator.get_state()) for generator in generators()]
    for generator, _ in states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)

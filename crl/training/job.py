"""What surrounds the loop, whichever model it trains: its callbacks, ranks and CUDA graphs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from crl.training import capture
from crl.training.checkpoint import Checkpoint
from crl.training.phase import Callback
from crl.training.progress import ProgressBar
from crl.training.ranks import Ranks


class Job:
    """The default is silent, keeps no checkpoint, runs alone and captures nothing."""

    def __init__(
        self,
        callbacks: Sequence[Callback] = (),
        ranks: Ranks | None = None,
        recorder: capture.Recorder | None = None,
    ) -> None:
        self.ranks, self.graphs = ranks or Ranks(), capture.Graphs(recorder)
        self.callbacks = [self.ranks, *callbacks]

    def alone(self) -> "Job":
        """With the same progress bar and checkpoint, for a phase that each rank runs whole, on the CPU."""
        return Job(self.callbacks[1:])


@contextmanager
def start_job(
    problem: Any,
    expected_steps: int,
    verbose: bool,
    checkpoint: str | os.PathLike[str] | None,
    distributed: bool,
) -> Iterator[Job]:
    """`problem` is a tree of the data and the settings."""
    ranks, callbacks = Ranks(distributed), list[Callback]()
    with ExitStack() as stack:
        if checkpoint is not None:  # Before the bar, which counts the steps that are resumed.
            callbacks.append(Checkpoint(Path(checkpoint), [problem, ranks.count], writes=ranks.is_first))
        if verbose and ranks.is_first:
            callbacks.append(bar := ProgressBar(expected_steps))
            stack.enter_context(bar.shown())
        # Several ranks reseed their generators and exchange gradients within a step, which no graph can hold.
        recorder = capture.recorder_for(torch.get_default_device()) if ranks.count == 1 else None
        job = Job(callbacks, ranks, recorder)
        stack.callback(job.graphs.clear)
        yield job

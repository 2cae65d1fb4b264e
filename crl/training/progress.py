"""Shows how far a fit has come, and how long it will take."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from crl.training.phase import Callback, Phase

_SECONDS_TO_ESTIMATE = 8.0


class ProgressBar(Callback):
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

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self.display:
            yield
            self.display.update(self.task, description="Fitted", completed=1, left="")

    def before_phase(self, phase: Phase) -> None:
        self.done += phase.step
        self.display.update(self.task, description=phase.title)
        self._log(phase.title)

    def after_step(self, phase: Phase) -> None:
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

"""Tells the user how far `sparsify` has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class SparsifyProgress(NamedTuple):
    """What `sparsify` passes to a `progress` function."""

    phase: str
    """"calibrated", "training" after each step, or "done"."""
    step: int
    seconds: float
    share: float
    """How much of the budget is spent, from 0 to 1."""
    density: float
    """The edges, as a share of the pairs that the masks allow."""
    divergence: float
    """In training, this and the density are moving averages. Otherwise they are of the held-out batches."""

    def __str__(self) -> str:
        return f"{self.phase}: {self.density:.1%} of the edges, at a divergence of {self.divergence:.3g}"


Report = Callable[[SparsifyProgress], None]


@contextmanager
def reporting(progress: bool | Report) -> Iterator[Report]:
    """A bar in a terminal or notebook, and otherwise a line for each tenth of the budget."""
    if callable(progress):
        yield progress
        return
    if not progress:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console, tenths = Console(stderr=True, highlight=False), 0
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("calibrating", total=1)

        def report(now: SparsifyProgress) -> None:
            nonlocal tenths
            bar.update(task, description=str(now), completed=now.share)
            is_due = not (console.is_terminal or console.is_jupyter) and int(10 * now.share) > tenths
            if is_due or now.phase != "training":
                tenths = int(10 * now.share)
                console.print(f"{now.seconds:.0f} s, step {now.step}, {now}", soft_wrap=True)

        yield report

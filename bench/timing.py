"""Times contenders in turns, so that a drift in the machine's speed falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping


def in_turns(
    steps: Mapping[str, Callable[[], object]], seconds: float = 2.0, calls: int = 1
) -> dict[str, float]:
    """Each one's median seconds a call. A turn has `calls`, for steps whose cost comes in a cycle."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 5:
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(calls):
                step()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}

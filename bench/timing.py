"""Times contenders in turns, so that a drift in the machine's speed falls on all of them."""

import time
from collections.abc import Callable, Mapping


def in_turns(
    steps: Mapping[str, Callable[[], object]],
    seconds: float = 2.0,
    calls: int = 1,
    settles: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Each one's seconds a call, turn by turn. A turn has `calls`, for costs that come in a cycle.

    If it `settles`, an untimed call comes first, which pays for giving back the last contender's memory.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 5:
        for name, step in steps.items():
            if settles:
                step()
            start = clock()
            for _ in range(calls):
                step()
            times[name].append((clock() - start) / calls)
    return times

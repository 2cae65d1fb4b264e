"""Notices angles that wrap, whose mean across the jump would point the opposite way."""

from collections.abc import Callable

import numpy as np

from crl.validation import Floats

# Each one's start and length. The direction of an axis, such as an animal's body, repeats after half a turn.
_CIRCLES = [(start, length) for length in (2 * np.pi, 180.0, 360.0) for start in (-length / 2, 0.0)]
_SLACK = 2e-3  # Of the circle. π is often rounded up.


def find_circle(column: Floats) -> tuple[float, float] | None:
    """The range within which the column wraps, if its jumps are ordinary steps but for a whole turn."""
    known = column[~np.isnan(column)]
    if len(known) < 3:
        return None
    low, high = known.min(), known.max()
    for start, length in _CIRCLES:
        if (
            start - _SLACK * length <= low
            and high <= start + (1 + _SLACK) * length
            and high - low > 0.6 * length
        ):
            steps = np.abs(np.diff(known))
            across, others = length - steps[steps > length / 2], steps[steps <= length / 2]
            if (
                len(across)
                and len(others)
                and np.median(across) <= min(length / 3, 3 * np.quantile(others, 0.9))
                and np.median(others) < length / 3
            ):
                return start, length
    return None


def around_circles(change: Callable[[Floats], Floats], values: Floats) -> Floats:
    """Applies `change` to `[time, column]` with the angles unwrapped, and wraps them again."""
    circles = {n: circle for n, column in enumerate(values.T) if (circle := find_circle(column))}
    if circles:
        values = values.copy()
    for n, (_, length) in circles.items():
        known = ~np.isnan(values[:, n])
        values[known, n] = np.unwrap(values[known, n], period=length)
    values = change(values)
    for n, (start, length) in circles.items():
        values[:, n] = (values[:, n] - start) % length + start
    return values

"""Cuts a recording's weights into stretches of one regime, and transitions."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm

from crl.mechanisms.following import Course

TRANSITION = "transition"
_PURE = 0.8  # The weight from which a regime counts as holding.
_JUMP = 0.25  # The weight that changes hands in a frame, from which it is no drift.


def tabulate(course: Course, labels: list[Any]) -> pd.DataFrame:
    """The columns are those of `MechanismMoE.segments`."""
    frames, leaders = np.arange(len(course.weights)), course.weights.argmax(1)
    top = course.weights[frames, leaders]
    jumps = np.abs(np.diff(course.weights, axis=0, prepend=course.weights[:1])).sum(1) / 2 > _JUMP
    drifting = (1 - course.pure.sum(1)).clip(0, 1)
    mixed = (top < _PURE) & (drifting > 0.5)
    runs = np.cumsum(jumps | np.diff(mixed, prepend=False))
    # A blend is a transition only if it ends with another leader. Otherwise it is its leader, held in doubt.
    between = mixed & (
        leaders[np.searchsorted(runs, runs)] != leaders[np.searchsorted(runs, runs, "right") - 1]
    )
    kinds = np.where(between, len(labels), leaders)
    chances = np.where(between, drifting * norm.cdf(1, top, course.std[frames, leaders].clip(1e-6)), top)
    starts = np.flatnonzero(np.diff(np.where(between, -2 - runs, kinds), prepend=-1))
    ends, names = np.append(starts[1:], len(kinds)), np.array([*labels, TRANSITION], object)
    origin, goal = (
        pd.Series(np.where(between[starts], names[leaders[rows]], None), dtype=object)
        for rows in (starts, ends - 1)
    )
    confidence = np.add.reduceat(chances, starts) / (ends - starts)
    columns = {"start": starts, "end": ends, "regime": names[kinds[starts]], "confidence": confidence}
    return pd.DataFrame(columns | {"from": origin, "to": goal})

"""Cuts a recording's weights into stretches of one regime, and transitions."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm

from crl.mechanisms.following import Course

TRANSITION = "transition"
_PURE = 0.8  # The weight from which a regime counts as holding.


def tabulate(course: Course, labels: list[Any]) -> pd.DataFrame:
    """The columns are those of `MechanismMoE.segments`."""
    frames, leaders = np.arange(len(course.weights)), course.drift.argmax(1)
    holds = norm.cdf(course.drift[frames, leaders], _PURE, course.std[frames, leaders].clip(1e-6))
    drifting = (1 - course.pure.sum(1)).clip(0)
    chances = np.column_stack([course.pure, drifting * (1 - holds)])
    chances[frames, leaders] += drifting * holds
    kinds = chances.argmax(1)
    starts = np.flatnonzero(np.diff(kinds, prepend=-1))
    ends, names = np.append(starts[1:], len(kinds)), np.array([*labels, TRANSITION], object)
    # A transition runs between the regimes that lead just before and just after it.
    sides = (course.weights[rows.clip(0, len(kinds) - 1)].argmax(1) for rows in (starts - 1, ends))
    origin, goal = (pd.Series(np.where(kinds[starts] == len(labels), names[side], None), dtype=object) for side in sides)
    confidence = np.add.reduceat(chances[frames, kinds], starts) / (ends - starts)
    columns = {"start": starts, "end": ends, "regime": names[kinds[starts]], "confidence": confidence}
    return pd.DataFrame(columns | {"from": origin, "to": goal})

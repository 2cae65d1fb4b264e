"""Maps found parameters to a quantity in physical units, from a few recordings in which that is known."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from crl.validation import Floats, as_floats

_LEAST_KNOWN, _MOST_LEFT_OUT_SINGLY = 3, 100
_WORTH_A_BLEND = 0.8  # All parameters together must leave at most this share of the best one's error.


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Call it on the result of `transform`, to get the quantity for every trajectory.

    Attributes
    ----------
    parameters : list of int
        Those that it reads.
    error : float
        The root mean square error of each known value, when it is predicted from the others.
    spread : float
        The standard deviation of the known values. An error near it means that no parameter follows them.
    """

    parameters: list[int]
    error: float
    spread: float
    _logarithmic: bool
    _line: LinearRegression
    _count: int

    def __call__(self, params: Any) -> Floats:
        params = as_floats(params, "params")
        if params.ndim != 2 or params.shape[1] != self._count:
            raise ValueError(f"params must have shape [trajectory, {self._count}], got {list(params.shape)}.")
        found = self._line.predict(params[:, self.parameters])
        return np.exp(found) if self._logarithmic else found

    def __repr__(self) -> str:
        names = ", ".join(map(str, self.parameters))
        return (
            f"{'Exponential' if self._logarithmic else 'Linear'} in parameter {names}, with an error of "
            f"{self.error:.3g} where the known values spread by {self.spread:.3g}."
        )


def calibrate(params: Floats, values: Any, choices: list[int]) -> Calibration:
    """Takes the line or exponential that best predicts each known value from the others."""
    values = as_floats(values, "values", missing=True)
    if values.shape != params.shape[:1]:
        raise ValueError(f"values must have one number for each of {len(params)} trajectories, or NaN.")
    x, y = params[~np.isnan(values)], values[~np.isnan(values)]
    if len(y) < _LEAST_KNOWN or not np.ptp(y):
        raise ValueError(
            f"Calibrating takes at least {_LEAST_KNOWN} known values, which must not all be equal."
        )
    if not choices:
        raise ValueError("The fit uses no such parameter, so there is nothing to calibrate. See used_.")
    blends = [choices] if 1 < len(choices) <= len(y) - 3 else []
    splits = LeaveOneOut() if len(y) <= _MOST_LEFT_OUT_SINGLY else 10
    candidates = []
    for own, logarithmic in product([[n] for n in choices] + blends, [False, True][: 1 + (y > 0).all()]):
        target = np.log(y) if logarithmic else y
        found = cross_val_predict(LinearRegression(), x[:, own], target, cv=splits)
        error = float(np.sqrt(np.mean(((np.exp(found.clip(max=300)) if logarithmic else found) - y) ** 2)))
        line = LinearRegression().fit(x[:, own], target)
        candidates.append(Calibration(own, error, float(y.std()), logarithmic, line, params.shape[1]))
    return min(candidates, key=lambda each: each.error / (_WORTH_A_BLEND if len(each.parameters) > 1 else 1))

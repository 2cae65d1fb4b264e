"""What held-out recordings say about a fit of either kind: its errors, its bands, and what is ordinary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from crl.parameters.fitted import Band, Fitted, Reading
from crl.parameters.measurements import Mask, Measurements, root_mean_square
from crl.parameters.pca import fill_by_pca
from crl.storage.encoding import Tree
from crl.validation import Floats

_LEVEL = 0.95
_WIDTH = float(norm.ppf((1 + _LEVEL) / 2))
_LEAST_LIMIT, _DEVIATIONS = 2.0, 4.0  # Of the misfit: as a multiple, and in spreads of its logarithm.
_MARGIN, _LEAST_RANGE = 1.0, 3.0  # Of a parameter: beyond the fitted values, and to either side of 0.
_MOST_VALUES_FILLED, _MOST_ROWS_FILLED = 6000, 400


class Fold(NamedTuple):
    model: Fitted
    train: Measurements
    held: Measurements
    places: np.ndarray  # Of the held-out trajectories, among all.


@dataclass(frozen=True, eq=False)
class Norms:
    """What is ordinary for a recording that the fit has not seen."""

    misfit: float  # The median.
    limit: float  # The multiple of that from which a recording is outside.
    lowest: Floats  # [parameter]
    highest: Floats
    widening: float  # What a forecast's band needs to cover as much as it says.

    def to_tree(self) -> Tree:
        return {
            "misfit": self.misfit,
            "limit": self.limit,
            "lowest": self.lowest,
            "highest": self.highest,
            "widening": self.widening,
        }

    def judge(self, reading: Reading, data: Measurements) -> tuple[Reading, Mask]:
        """With the misfit as a multiple of the usual, and wider spreads. Also says which are outside."""
        misfit = np.nan_to_num(reading.misfit / self.misfit, nan=np.inf)
        beyond = np.maximum(self.lowest - reading.params, reading.params - self.highest).clip(0)
        chance = np.sqrt(1 + 3 / np.array([np.isfinite(x).sum() for x in data.values]))
        outside = (misfit > self.limit * chance) | beyond.any(1)
        std = (reading.std * misfit.clip(1, 1e6)[:, None]).clip(max=1)
        return Reading(reading.params, np.maximum(std, outside[:, None] * (1 + beyond)), misfit), outside


def find_norms(folds: Sequence[Fold], params: Floats) -> Norms:
    """`params` are those of the fitted recordings."""
    logs = np.log(np.concatenate([model.read(held).misfit for model, _, held, _ in folds]).clip(1e-6))
    median = np.median(logs)
    spread = 1.48 * np.median(np.abs(logs - median))
    limit = np.exp(max(_DEVIATIONS * spread, np.quantile(logs - median, 0.99, method="lower")))
    ratios = []
    for model, _, held, _ in folds:
        rows = (held := _some(held, len(folds))).later_halves()
        ratios.append(_shares_of_band(held, model.fill(held.hide(rows), _WIDTH), rows))
    known = np.concatenate(ratios)
    return Norms(
        float(np.exp(median)),
        float(max(_LEAST_LIMIT, limit)),
        np.minimum(params.min(0) - _MARGIN, -_LEAST_RANGE),
        np.maximum(params.max(0) + _MARGIN, _LEAST_RANGE),
        float(np.quantile(known, _LEVEL)) if len(known) else 1.0,
    )


def compare_with_pca(folds: Sequence[Fold]) -> tuple[Floats, Floats]:
    """[variable]: the errors of the model and of PCA, where each third of the points is hidden in turn."""
    own, simple = [], []
    for model, train, held, _ in folds:
        held = _some(held, len(folds))
        thrice = held.select(np.tile(np.arange(len(held)), 3))
        rows = [mask for phase in range(3) for mask in held.every(3, phase)]
        own.append(thrice.errors(model.fill(thrice.hide(rows), 0).mean, rows))
        simple.append(thrice.errors(fill_by_pca(train, thrice.hide(rows), model.sizes.params), rows))
    first, second = (np.array(list(map(root_mean_square, np.concatenate(x).T))) for x in (own, simple))
    return first, second


def width_for(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, got {level!r}.")
    return float(norm.ppf((1 + level) / 2))


def _some(held: Measurements, folds: int) -> Measurements:
    held = held.until([_MOST_ROWS_FILLED] * len(held))
    usable = np.flatnonzero([np.isfinite(x).any() for x in held.values])
    total = np.cumsum([held.values[n].size for n in usable])
    return held.select(usable[: max(4, np.count_nonzero(total * folds <= _MOST_VALUES_FILLED))])


def _shares_of_band(data: Measurements, band: Band, rows: list[Mask]) -> Floats:
    """How far each hidden value lies from the mean, where the band's edge is 1."""
    error, above_lower, above_upper = (data.errors(found, rows) for found in band)
    reach = np.where(error > 0, error - above_upper, above_lower - error)
    return np.abs(error[reach > 0]) / reach[reach > 0]

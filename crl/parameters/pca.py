"""The simplest model of curves, which every fit is held against: their principal components."""

import numpy as np

from crl.parameters.measurements import Measurements
from crl.validation import Floats

_MOST_TIMES, _MOST_RECORDINGS, _ROUNDS = 100, 400, 30
_WHOLE = 0.9  # A recording that covers this share of the longest one's time is taken as whole.


def fill_by_pca(train: Measurements, shown: Measurements, size: int) -> list[Floats]:
    """Every point of `shown`, by probabilistic PCA of the curves of `train` at their usual times."""
    train = train.select(range(min(len(train), _MOST_RECORDINGS)))
    ends = np.array([t[-1] - t[0] for t in train.times])
    own_origins = np.ptp([t[0] for t in train.times]) > ends.max()
    clocks = [t - own_origins * t[0] for t in train.times]
    whole = [t for t, end in zip(clocks, ends, strict=True) if end >= _WHOLE * ends.max()]
    count = min(_MOST_TIMES, int(np.median([len(t) for t in whole])))
    grid = np.median([np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(t)), t) for t in whole], 0)

    spread, slack = train.spread(), (1 - _WHOLE) * ends.max() / 3
    table = np.array([_at(grid, t, x / spread) for t, x in zip(clocks, train.values, strict=True)])
    table[[(grid < t[0] - slack) | (grid > t[-1] + slack) for t in clocks]] = np.nan
    if 2 * len(whole) > len(table):  # Those that end early are then seldom typical.
        table = table[ends >= _WHOLE * ends.max()]
    table = _completed(table.reshape(len(table), -1), size)
    mean, centred = table.mean(0).reshape(count, -1), (table - table.mean(0)) / np.sqrt(len(table))
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    noise = (sizes[size:] ** 2).sum() / max(1, centred.shape[1] - size) + 1e-12
    curves = np.concatenate([mean[None], (sizes[:size, None] * axes[:size]).reshape(-1, *mean.shape)])

    filled = []
    for t, x in zip(shown.times, shown.values, strict=True):
        usual, *shapes = (_at(t - own_origins * t[0], grid, curve) for curve in curves)
        seen, basis = np.isfinite(x), np.array(shapes)
        gram = basis[:, seen] @ basis[:, seen].T + noise * np.eye(len(basis))
        scores = np.linalg.solve(gram, basis[:, seen] @ (x / spread - usual)[seen])
        filled.append(spread * (usual + np.tensordot(scores, basis, 1)))
    return filled


def _completed(table: Floats, size: int) -> Floats:
    """Fills in the curves that end early, by turns with the components that they then give."""
    missing = np.isnan(table)
    table = np.where(missing, np.ma.masked_invalid(table).mean(0).filled(0), table)
    for _ in range(_ROUNDS if missing.any() else 0):
        left, sizes, right = np.linalg.svd(table - table.mean(0), full_matrices=False)
        table[missing] = (table.mean(0) + left[:, :size] * sizes[:size] @ right[:size])[missing]
    return table


def _at(wanted: Floats, times: Floats, values: Floats) -> Floats:
    """A variable without any value stays NaN."""
    columns = [(x, np.isfinite(x)) for x in values.T]
    return np.column_stack(
        [np.interp(wanted, times[seen], x[seen]) if seen.any() else np.nan * wanted for x, seen in columns]
    )

"""Scores of found parameters, latents, weights and graphs against the true ones."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import linear_sum_assignment

__all__ = [
    "GraphScores",
    "correlation_matrix",
    "graph_scores",
    "match_parameters",
    "mixing_correlation",
    "nonlinear_mcc",
    "pearson_mcc",
    "r2_matrix",
]

_Floats = NDArray[np.float64]

_HIDDEN_UNITS = 32
_MAX_SAMPLES = 5000
_HELD_OUT_SHARE = 0.1
_MIN_SAMPLES = 20  # R² needs two held-out points
_N_CANDIDATE_KINKS = 128
_MIN_POINTS_PAST_KINK = 3  # with fewer, noise sets the slope that the network extrapolates


class GraphScores(NamedTuple):
    """How well found edges match true ones. Each score lies in [0, 1]."""

    precision: float
    recall: float
    f1: float


def nonlinear_mcc(true: ArrayLike, found: ArrayLike, *, seed: int = 0) -> float:
    """Score how well each true parameter follows from a single found one, from 0 to 1.

    This is the mean over the rows of `r2_matrix`, whose arguments it takes, of each row's maximum
    ("Disentangling Dynamical Systems", appendix F.1). One found parameter may serve several true ones,
    and spare ones cost nothing.

    Examples
    --------
    >>> true = np.random.default_rng(0).uniform(size=(1000, 2))
    >>> round(nonlinear_mcc(true, np.exp(true[:, ::-1])), 3)
    1.0
    """
    return float(r2_matrix(true, found, seed=seed).max(axis=1).mean())


def r2_matrix(true: ArrayLike, found: ArrayLike, *, seed: int = 0) -> _Floats:
    """Predict each true parameter from each found one with a small network, and return the held-out R².

    Every pair gets its own network with one hidden layer of 32 ReLU units. At most 5,000 samples are
    used, and 10% of those are held out.

    Parameters
    ----------
    true : array, ``[sample, n_true]``
    found : array, ``[sample, n_found]``
        At least 20 samples. With fewer than several hundred, the scores are noisy.
    seed : int
        Chooses the samples and the split. No global generator is used.

    Returns
    -------
    array, ``[n_true, n_found]``
        Values in [0, 1]. A constant column, or a fit that is worse than the mean, scores 0.
    """
    targets, sources = _check_samples(true, found)
    if len(targets) < _MIN_SAMPLES:
        raise ValueError(
            f"A held-out R² needs at least {_MIN_SAMPLES} samples, got {len(targets)}. "
            "Score more trajectories, or use a rank correlation."
        )

    samples = np.random.default_rng(seed).permutation(len(targets))[:_MAX_SAMPLES]
    targets, sources = _rescale(targets[samples]), _rescale(sources[samples])
    n_train = len(samples) - round(_HELD_OUT_SHARE * len(samples))
    held_out = targets[n_train:]
    varies = np.ptp(held_out, axis=0) > 0

    r2 = np.zeros((targets.shape[1], sources.shape[1]))
    for j, source in enumerate(sources.T):
        predicted = _fit_and_predict(source[:n_train], targets[:n_train], source[n_train:])
        error = np.mean((predicted - held_out) ** 2, axis=0)
        r2[varies, j] = 1 - error[varies] / held_out.var(axis=0)[varies]
    return np.maximum(r2, 0)


def match_parameters(r2: ArrayLike) -> NDArray[np.intp]:
    """Give each true parameter a found one of its own, so that the sum of their scores is greatest.

    `r2` is ``[n_true, n_found]``, as from `r2_matrix`. The result is ``[n_true]``, and ``found[:, result]``
    lines up with ``true``.

    Examples
    --------
    >>> match_parameters([[0.1, 0.9, 0.8], [0.2, 0.7, 0.1]]).tolist()
    [2, 1]
    """
    scores = _check_matrix(r2, "r2", "true parameter")
    n_true, n_found = scores.shape
    if n_found < n_true:
        raise ValueError(
            f"Cannot match {n_true} true parameters one to one with {n_found} found ones. "
            "Fit more parameters, or pass r2.T to match the found ones to the true."
        )
    return linear_sum_assignment(scores, maximize=True)[1]


def pearson_mcc(true: ArrayLike, found: ArrayLike) -> float:
    """The mean absolute correlation between true and found latents, after matching them one to one.

    This is the TRACE poster's MCC. Unlike `nonlinear_mcc`, it counts a curved relation as an error. The
    arguments are those of `correlation_matrix`.

    Examples
    --------
    >>> true = np.random.default_rng(0).normal(size=(1000, 2))
    >>> round(pearson_mcc(true, -3 * true[:, ::-1]), 3)
    1.0
    """
    scores = np.abs(correlation_matrix(true, found))
    return float(scores[np.arange(len(scores)), match_parameters(scores)].mean())


def mixing_correlation(true: ArrayLike, found: ArrayLike) -> float:
    """The correlation over time between true and found weights ``[time, regime]``, as a mean over regimes.

    Regimes whose true weight never changes are left out. It ignores offsets, so report the error too.
    """
    if np.shape(true) != np.shape(found):
        raise ValueError(f"true has shape {list(np.shape(true))} and found has {list(np.shape(found))}.")
    correlations = correlation_matrix(true, found).diagonal()[np.ptp(true, axis=0) > 0]
    if not len(correlations):
        raise ValueError("The true weights never change, so nothing correlates with them. Use the error.")
    return float(correlations.mean())


def correlation_matrix(true: ArrayLike, found: ArrayLike) -> _Floats:
    """Pearson correlations of ``[sample, n_true]`` with ``[sample, n_found]``. A constant column scores 0."""
    centred = [part - part.mean(axis=0) for part in map(_rescale, _check_samples(true, found))]
    targets, sources = (part / np.maximum(np.linalg.norm(part, axis=0), 1e-300) for part in centred)
    return np.clip(targets.T @ sources, -1, 1)


def graph_scores(true: ArrayLike, found: ArrayLike) -> GraphScores:
    """Compare two boolean arrays of equal shape, pooling all of their edges.

    Precision is 1 if no edge was found, and recall is 1 if there is none to find. So F1 is 1 if both
    arrays are without edges, and 0 if only one is.

    Examples
    --------
    >>> graph_scores([True, True, False], [True, True, True])
    GraphScores(precision=0.6666666666666666, recall=1.0, f1=0.8)
    """
    true, found = np.asarray(true), np.asarray(found)
    for name, graphs in (("true", true), ("found", found)):
        if graphs.dtype != bool:
            raise TypeError(
                f"{name} must be boolean, got {graphs.dtype}. Threshold it first, as in {name} > 0.5."
            )
    if true.shape != found.shape:
        raise ValueError(
            f"true has shape {list(true.shape)} and found has shape {list(found.shape)}. "
            "Select the same states and columns from both."
        )
    n_true, n_found, n_shared = (int(np.count_nonzero(edges)) for edges in (true, found, true & found))
    return GraphScores(
        precision=n_shared / n_found if n_found else 1.0,
        recall=n_shared / n_true if n_true else 1.0,
        f1=2 * n_shared / (n_true + n_found) if n_true + n_found else 1.0,
    )


def _fit_and_predict(source: _Floats, targets: _Floats, new_source: _Floats) -> _Floats:
    """Fit one ReLU network from `source` to each column of `targets`, and evaluate it at `new_source`.

    With a single input, a hidden unit is nothing but the place of a kink. So the hidden layer is found
    by a search over places and the output layer by least squares, and there is no descent to converge.
    """
    kinks = _candidate_kinks(source)
    units = _activations(source, kinks)
    # The triangular factor has the same inner products as the data, in far fewer rows.
    factor = np.linalg.qr(np.column_stack([units, targets]), mode="r")
    units, targets = np.split(factor, [units.shape[1]], axis=1)
    new_units = _activations(new_source, kinks)

    predicted = np.empty((len(new_source), targets.shape[1]))
    for i, target in enumerate(targets.T):
        chosen = _choose_units(units, target, n_samples=len(source))
        predicted[:, i] = new_units[:, chosen] @ np.linalg.lstsq(units[:, chosen], target, rcond=None)[0]
    return predicted


def _candidate_kinks(source: _Floats) -> _Floats:
    """Return quantiles that lie closer in rank towards the tails, where the samples lie further apart."""
    inner = np.sort(source)[_MIN_POINTS_PAST_KINK:-_MIN_POINTS_PAST_KINK]
    levels = (1 - np.cos(np.linspace(0, np.pi, _N_CANDIDATE_KINKS))) / 2
    return np.unique(np.quantile(inner, levels, method="nearest"))


def _activations(source: _Floats, kinks: _Floats) -> _Floats:
    """Return the columns of the output bias, a straight line, and one unit for each kink."""
    return np.column_stack([np.ones_like(source), source, np.maximum(source[:, None] - kinks, 0)])


def _choose_units(units: _Floats, target: _Floats, n_samples: int) -> list[int]:
    """Add the column that most lowers the squared error, one at a time, and keep the best set on the way.

    "Best" is by the Bayesian information criterion, which leaves idle the units that would fit noise.
    """
    floor = 1e-22 * np.sum(units**2, axis=0)  # below this, what is left of a column is rounding error
    chosen: list[int] = []
    errors = []
    # The bias is no hidden unit, and the straight line takes two: relu(x) - relu(-x).
    for n_chosen in range(_HIDDEN_UNITS):
        norms = np.sum(units**2, axis=0)
        usable = np.flatnonzero(norms > floor)
        if not len(usable):
            break
        gains = (target @ units[:, usable]) ** 2 / norms[usable]
        best = int(usable[0 if n_chosen < 2 else gains.argmax()])
        direction = units[:, best] / np.sqrt(norms[best])
        units = units - np.outer(direction, direction @ units)
        target = target - direction * (direction @ target)
        chosen.append(best)
        errors.append(target @ target)

    # Each unit spends a kink and a weight. The cap leaves small samples some freedom to show their noise.
    n_weights = 2 * np.arange(1, min(len(chosen), n_samples // 4) + 1)
    log_errors = np.log(np.maximum(errors[: len(n_weights)], 1e-24))
    return chosen[: np.argmin(n_samples * log_errors + n_weights * np.log(n_samples)) + 1]


def _rescale(columns: _Floats) -> _Floats:
    """Bring each column into [-1, 1], so that no tolerance depends on the units."""
    centred = columns - np.median(columns, axis=0)
    scale = np.abs(centred).max(axis=0)
    return centred / np.where(scale > 0, scale, 1)


def _check_samples(true: ArrayLike, found: ArrayLike) -> tuple[_Floats, _Floats]:
    targets, sources = _check_matrix(true, "true", "sample"), _check_matrix(found, "found", "sample")
    if len(targets) != len(sources):
        raise ValueError(
            f"true has {len(targets)} samples and found has {len(sources)}. Give the same ones in both."
        )
    return targets, sources


def _check_matrix(values: ArrayLike, name: str, rows: str) -> _Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}.")
    if array.ndim != 2 or array.size == 0:
        hint = f" For a single column, pass {name}[:, None]." if array.ndim == 1 else ""
        raise ValueError(f"{name} must be a matrix with a row for each {rows}, got {array.shape}.{hint}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity. Drop or repair those rows.")
    return array.astype(np.float64)

"""Short formulas for the fitted dynamics, by sparse regression on each variable's learnt parents."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LinearRegression, orthogonal_mp
from sklearn.metrics import r2_score
from sklearn.preprocessing import PolynomialFeatures

from crl.parameters.arguments import Schema
from crl.parameters.fitted import Fitted
from crl.parameters.measurements import Measurements
from crl.validation import Floats

_MOST_SAMPLES, _MOST_PARENTS_SQUARED, _SHORTLIST = 5000, 12, 24
_MOST_ROWS, _MOST_TRAJECTORIES = 20_000, 200
_OFTEN = 0.02  # An edge makes a parent if it is there in this share of the steps.
_LEAST_SHARE = 0.01  # Of the variance, that a term must explain.
_HELD_OUT = 4  # Every so many trajectories, one is.


class Equation(NamedTuple):
    """The rate of change of one variable, in the user's units. Print it.

    Attributes
    ----------
    variable : str
    terms : dict from products, such as ``"x * parameter_0"``, to their coefficients
        The constant is ``"1"``, and ``"u[t-2]"`` is an input of two frames before.
    explained : float
        The share of the rate's variance that the formula explains, in recordings that it was not fitted to.
    """

    variable: str
    terms: dict[str, float]
    explained: float

    @property
    def formula(self) -> str:
        parts = [f"{size:.3g}" + f" * {term}" * (term != "1") for term, size in self.terms.items()]
        return f"d({self.variable})/dt = " + (" + ".join(parts).replace("+ -", "- ") or "0")

    def __repr__(self) -> str:
        return f"{self.formula}  (explains {max(0, self.explained):.0%})"


def find_equations(
    model: Fitted, data: Measurements, schema: Schema, max_terms: int, unit: float = 1.0
) -> list[Equation]:
    """`unit` is the formulas' unit of time, in that of the data."""
    enough = 1 + int(np.searchsorted(np.cumsum([len(t) for t in data.times]), _MOST_ROWS))
    data = data.select(range(min(len(data), enough, _MOST_TRAJECTORIES)))
    parents, params = np.concatenate(model.graphs(data)).mean(0) >= _OFTEN, model.read(data).params
    samples, variables, drives = model.rates(data), schema.variables, schema.drives
    samples = samples._replace(
        rates=samples.rates * unit,
        states=samples.states * unit ** np.arange(samples.states.shape[2]),
        times=None if samples.times is None else samples.times / unit,
    )
    rows = np.random.default_rng(0).permutation(len(samples.rates))[:_MOST_SAMPLES]
    owner, features, orders = samples.owner[rows], len(variables) // len(parents), samples.states.shape[2]
    known = np.hstack([part[rows].reshape(len(rows), -1) for part in (samples.states, samples.inputs)])
    delays = samples.inputs.shape[2]
    drives = [name + f"[t-{delay}]" * (delay > 0) for name in drives for delay in range(delays)]
    names = np.array([name + "'" * order for name in variables for order in range(orders)] + drives, object)
    held = np.isin(owner, np.unique(owner)[::_HELD_OUT])
    equations = []
    for n, variable in enumerate(variables):
        by_token, by_param, by_input = np.split(
            parents[n // features], len(parents) + np.array([0, params.shape[1]])
        )
        own = np.append(by_token.repeat(features * orders), by_input.repeat(delays))
        columns, labels = known[:, own], list(names[own])
        if samples.times is not None:
            columns, labels = np.column_stack([columns, samples.times[rows]]), [*labels, "time"]
        library, terms = _library(columns, labels, params[owner], np.flatnonzero(by_param))
        equations.append(
            Equation(
                variable,
                *_regress(library, terms, samples.rates[rows, n], None if held.all() else held, max_terms),
            )
        )
    return equations


def _library(
    columns: Floats, labels: list[str], params: Floats, used: np.ndarray
) -> tuple[Floats, list[str]]:
    """Products of up to two parents, each alone and times one parameter."""
    products = PolynomialFeatures(2 if len(labels) <= _MOST_PARENTS_SQUARED else 1).fit(columns)
    factors = [[labels[n] for n in np.repeat(range(len(labels)), powers)] for powers in products.powers_]
    scales = [([], np.ones(len(params))), *(([f"parameter_{n}"], params[:, n]) for n in used)]
    library = np.hstack([products.transform(columns) * values[:, None] for _, values in scales])
    return library[:, 1:], [" * ".join(name + term) for name, _ in scales for term in factors][1:]


def _regress(
    library: Floats, terms: list[str], rate: Floats, held: np.ndarray | None, most: int
) -> tuple[dict[str, float], float]:
    """Matching pursuit makes a shortlist, from which the least useful terms are dropped or exchanged."""
    fitted, tried = (slice(None), slice(None)) if held is None else (~held, held)
    spread, y = library[fitted].std(0), rate[fitted] - rate[fitted].mean()
    varies = np.flatnonzero(spread > 1e-12 * np.abs(library).max(0))
    if not len(varies) or not y.any():
        return {"1": float(rate.mean())} if rate.any() else {}, 1.0 if not y.any() else 0.0
    design = (library[fitted] - library[fitted].mean(0))[:, varies] / spread[varies] / len(y) ** 0.5
    y = y / np.linalg.norm(y)
    if len(varies) > _SHORTLIST:
        listed = np.flatnonzero(orthogonal_mp(design, y, n_nonzero_coefs=_SHORTLIST, precompute=True))
    else:
        listed = np.arange(len(varies))
    gram, pull = design.T @ design + 1e-9 * np.eye(len(varies)), design.T @ y
    shortlists = []
    while len(listed):
        listed = listed if len(listed) > most else _exchanged(listed, gram, pull)
        inverse = np.linalg.inv(gram[np.ix_(listed, listed)])
        sizes = inverse @ pull[listed]
        shortlists += [(listed, sizes @ pull[listed])] * (len(listed) <= most)
        listed = np.delete(listed, (sizes**2 / inverse.diagonal()).argmin())
    listed = max([(listed, 0), *shortlists], key=lambda each: each[1] - _LEAST_SHARE * len(each[0]))[0]
    if not len(chosen := varies[listed]):
        return {"1": float(rate.mean())}, 0.0
    scaled = library[:, chosen] / spread[chosen]
    line = LinearRegression().fit(scaled[fitted], rate[fitted])
    found = {terms[n]: float(size) for n, size in zip(chosen, line.coef_ / spread[chosen], strict=True)}
    constant = line.intercept_ if line.intercept_**2 > _LEAST_SHARE * rate.var() else 0.0
    explained = float(r2_score(rate[tried], scaled[tried] @ line.coef_ + constant))
    return ({"1": float(constant)} if constant else {}) | found, explained


def _exchanged(listed: np.ndarray, gram: Floats, pull: Floats) -> np.ndarray:
    """Each term in turn gives way to the one that adds most to the others. Dropping alone can go astray."""
    for _ in range(2 * len(listed)):
        others = listed[1:]
        blends = np.linalg.solve(gram[np.ix_(others, others)], gram[others])
        fresh = gram.diagonal() - (gram[others] * blends).sum(0)
        gains = np.where(fresh > 1e-6, (pull - pull[others] @ blends) ** 2 / fresh.clip(1e-6), -1)
        listed = np.append(others, gains.argmax() if gains.max() >= 0 else listed[0])
    return np.sort(listed)

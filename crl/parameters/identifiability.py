"""Which parameters a sparse causal graph tells apart.

These are the graphical criteria of "Disentangling Dynamical Systems" (equations 4 and 6). Parameter i is
identifiable, up to an invertible map of its own value, if it is the only parameter that is a parent of
every one of its children.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import linear_sum_assignment

__all__ = ["Identifiability", "agreed_identifiability", "identifiability"]

_Bools = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Identifiability:
    """The verdict on each parameter. Print it to read it in words.

    Attributes
    ----------
    identifiable : bool array, ``[parameter]``
        The graphs tell the parameter apart from all others.
    unused : bool array, ``[parameter]``
        The parameter has no edge in any graph. It is neither identifiable nor mixed with another.
    undecided : bool array, ``[parameter]``
        The parameter has edges, but none that counts as evidence. It may be mixed with any used parameter.
    mixed_with : bool array, ``[parameter, parameter]``
        ``mixed_with[i, j]`` says that the estimate of i may depend on j as well: as in every graph, the
        row depends on the column. It holds where j acts wherever i does, since replacing i by a function
        of both then costs no edge. It is not symmetric: if j also acts without i, the estimate of j is
        free of i. The diagonal is False.
    """

    identifiable: _Bools
    unused: _Bools
    undecided: _Bools
    mixed_with: _Bools

    def describe(self, names: Sequence[str] | None = None) -> str:
        """Return the verdict as one line for each parameter, under `names` or else by number."""
        n_parameters = len(self.identifiable)
        if names is None:
            names = self._numbered()
        if len(names) != n_parameters:
            raise ValueError(f"Got {len(names)} names for {n_parameters} parameters. Give one name each.")
        return "\n".join(f"{name}: {self.describe_one(i, names)}" for i, name in enumerate(names))

    def __str__(self) -> str:
        return self.describe()

    def describe_one(self, i: int, names: Sequence[str] | None = None) -> str:
        """Return the verdict on parameter `i`, without its own name."""
        names = self._numbered() if names is None else names
        if self.identifiable[i]:
            return "identifiable"
        if self.unused[i]:
            return "unused (it has no edges)"
        if self.undecided[i]:
            return "cannot tell (its edges are too rare or too inconsistent to count)"
        return "may be mixed with " + ", ".join(compress(names, self.mixed_with[i]))

    def _numbered(self) -> list[str]:
        return [f"parameter {i}" for i in range(len(self.identifiable))]


def identifiability(graphs: ArrayLike, *, local: bool = True, min_frequency: float = 0.0) -> Identifiability:
    """Apply the graphical criterion to one graph, or to the local graphs of many states.

    Parameters
    ----------
    graphs : bool array, ``[..., token, parameter]``
        The edges from parameters to tokens. Leading axes count states. Leave out the columns of tokens
        and of inputs.
    local : bool
        If True, each state's graph is evidence of its own (equation 6). If False, a token's parents are
        the union over all states (equation 4), which can only identify fewer parameters.
    min_frequency : float in [0, 1]
        A token's set of parents counts as evidence only if it occurs in at least this share of the states.
        Raise it for learnt graphs, where one wrongly missing edge would certify a parameter. Rarer sets
        still belong to the union, so raising it never identifies more.

    Examples
    --------
    >>> taut, slack = [[True, True]], [[False, True]]
    >>> print(identifiability([taut, slack]).describe(["spring", "damping"]))
    spring: may be mixed with damping
    damping: identifiable
    """
    _check_frequency(min_frequency)
    edges = _flatten_states(_check_graphs(graphs, "graphs"))
    possible = edges if local else np.broadcast_to(edges.any(axis=0), edges.shape)
    return _judge(edges, possible, min_frequency)


def agreed_identifiability(restarts: Iterable[ArrayLike], *, min_frequency: float = 0.05) -> Identifiability:
    """Apply the local criterion to the evidence that is frequent and that all restarts share.

    In each state, a parameter counts as a token's parent if every restart has the edge, and as no parent
    if none has. A disputed edge is evidence for neither.

    Parameters
    ----------
    restarts : bool arrays, each ``[..., token, parameter]``
        The graphs that independent fits give for the same states. Each may order its parameters in its
        own way: they are matched to those of the first so that the most edges coincide.
    min_frequency : float in [0, 1]
        A token's pattern of agreed and disputed parents counts only if it occurs in at least this share
        of the states.

    Returns
    -------
    Identifiability
        In the first restart's order. A parameter is unused only if it is so in every restart.
    """
    _check_frequency(min_frequency)
    checked = [_check_graphs(graphs, f"restarts[{i}]") for i, graphs in enumerate(restarts)]
    if not checked:
        raise ValueError("restarts is empty. Pass a list that holds the graphs of each restart.")
    shapes = [graphs.shape for graphs in checked]
    if len(set(shapes)) > 1:
        raise ValueError(
            f"The restarts' graphs differ in shape: {shapes}. Fit every restart with the same number of "
            "parameters, and take their graphs on the same states."
        )

    first, *others = map(_flatten_states, checked)
    certain = possible = first
    for other in others:
        matched = _match_columns(other, first)
        certain, possible = certain & matched, possible | matched
    return _judge(certain, possible, min_frequency)


def _judge(certain: _Bools, possible: _Bools, min_frequency: float) -> Identifiability:
    """Tell i from j wherever i is certainly a token's parent and j cannot be.

    Both arrays are ``[state, token, parameter]``, and `possible` includes `certain`.
    """
    evidence = [
        _frequent_rows(np.concatenate([certain[:, token], possible[:, token]], axis=1), min_frequency)
        for token in range(certain.shape[1])
    ]
    present, maybe_present = np.split(np.concatenate(evidence), 2, axis=1)
    told_apart = present.T @ ~maybe_present

    used = np.asarray(possible.any(axis=(0, 1)))
    has_evidence = np.asarray(present.any(axis=0))
    mixed_with = np.outer(used, used) & ~told_apart
    np.fill_diagonal(mixed_with, False)
    return Identifiability(
        identifiable=has_evidence & ~mixed_with.any(axis=1),
        unused=~used,
        undecided=used & ~has_evidence,
        mixed_with=mixed_with,
    )


def _frequent_rows(rows: _Bools, min_frequency: float) -> _Bools:
    # One packed key a row sorts far faster than np.unique(rows, axis=0).
    packed = np.ascontiguousarray(np.packbits(rows, axis=1))
    keys = packed.view(f"S{packed.shape[1]}")[:, 0]
    _, index, counts = np.unique(keys, return_index=True, return_counts=True)
    return rows[index[counts / len(rows) >= min_frequency]]


def _match_columns(graphs: _Bools, reference: _Bools) -> _Bools:
    """Reorder the parameters of `graphs` to share the most edges with `reference`."""
    parameters = range(graphs.shape[-1])
    overlap = [[np.count_nonzero(reference[..., i] & graphs[..., j]) for j in parameters] for i in parameters]
    return graphs[..., linear_sum_assignment(overlap, maximize=True)[1]]


def _flatten_states(graphs: _Bools) -> _Bools:
    return graphs.reshape(-1, *graphs.shape[-2:])


def _check_graphs(graphs: ArrayLike, name: str) -> _Bools:
    array = np.asarray(graphs)
    if array.ndim < 2 or array.size == 0:
        raise ValueError(
            f"{name} must have shape [..., token, parameter] with no empty axis, got {list(array.shape)}."
        )
    if array.dtype != bool:
        raise TypeError(f"{name} must be boolean, got {array.dtype}. Threshold it first, as in graphs > 0.5.")
    return array


def _check_frequency(min_frequency: float) -> None:
    if not isinstance(min_frequency, Real):
        raise TypeError(f"min_frequency must be a number, got {min_frequency!r}.")
    if not 0 <= min_frequency <= 1:
        raise ValueError(f"min_frequency is a share of the states, from 0 to 1, got {min_frequency}.")

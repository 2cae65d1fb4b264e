"""Checks the names of variables, and the edges between them that users forbid or require."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Edges = Sequence[tuple[str | int, str | int]]  # Pairs of a source and a target, by name or by index.

_MOST_SHOWN = 40


def check_names(names: Any, count: int, what: str) -> list[str] | None:
    """One distinct string for each of `count` variables, or None. `what` is the argument's name."""
    if names is None:
        return None
    if isinstance(names, str | bytes | set | frozenset) or not np.iterable(names):
        raise TypeError(f"{what} must be a list of strings, got {names!r}.")
    names = list(names)
    if odd := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"{what} must hold strings, but holds {odd[0]!r}.")
    if len(names) != count:
        raise ValueError(f"{what} has {len(names)} entries, but there are {count} variables to name.")
    if (repeated := pd.Index(names).duplicated()).any():
        raise ValueError(f"{what} holds {names[repeated.argmax()]!r} twice. Give each variable its own name.")
    return [str(name) for name in names]


def column_names(X: Any) -> list[str] | None:
    """The columns of a DataFrame or of a list of them, if they are distinct strings and the same in all."""
    frames = [X] if isinstance(X, pd.DataFrame) else X
    if not isinstance(frames, list | tuple) or not frames:
        return None
    if not all(isinstance(frame, pd.DataFrame) for frame in frames):
        return None
    first, *others = (frame.columns.tolist() for frame in frames)
    if not all(isinstance(name, str) for name in first) or len(set(first)) < len(first):
        return None
    for n, columns in enumerate(others, 1):
        if columns != first and set(columns) == set(first):
            raise ValueError(
                f"DataFrame {n} has the columns {_shown(columns)}, and the first has {_shown(first)}. "
                "Put them in the same order."
            )
    return first if all(columns == first for columns in others) else None


def edge_rules(
    forbid: Any, require: Any, sources: Sequence[str], targets: Sequence[str]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Turns two lists of (source, target) pairs into the forbidden and the required edges, [target, source].

    A variable is a name, or an index into `sources` or `targets`.
    """
    forbidden = _marked(forbid, "forbid", list(sources), list(targets))
    required = _marked(require, "require", list(sources), list(targets))
    if (both := forbidden & required).any():
        target, source = np.argwhere(both)[0]
        raise ValueError(
            f"The edge from {sources[source]!r} to {targets[target]!r} is both forbidden and required. "
            "Take it out of forbid or out of require."
        )
    return forbidden, required


def _marked(pairs: Any, what: str, sources: list[str], targets: list[str]) -> NDArray[np.bool_]:
    edges = np.zeros((len(targets), len(sources)), bool)
    for source, target in edge_pairs(pairs, what):
        row, column = _find(target, targets), _find(source, sources)
        if row is not None and column is not None:
            edges[row, column] = True
            continue
        start = f"{what} holds {(source, target)!r}, but"
        if _find(source, targets) is not None and _find(target, sources) is not None:
            raise ValueError(
                f"{start} an edge cannot run that way. A pair is (source, target): "
                f"did you mean {(target, source)!r}?"
            )
        role, variable, names = ("source", source, sources) if column is None else ("target", target, targets)
        if isinstance(variable, str) and names.count(variable) > 1:
            raise ValueError(f"{start} two {role}s are named {variable!r}. Give each its own name.")
        raise ValueError(
            f"{start} {variable!r} is no {role}. "
            f"Choose from {_shown(names)}, or give an index from 0 to {len(names) - 1}."
        )
    return edges


def edge_pairs(pairs: Any, what: str) -> list[tuple[str | int, str | int]]:
    """The setting `forbid` or `require` as plain values, which can be saved."""
    if pairs is None:
        return []
    if isinstance(pairs, str | bytes | dict) or not np.iterable(pairs) or iter(pairs) is pairs:
        raise TypeError(f"{what} must be a list of (source, target) pairs, got {pairs!r}.")
    if _is_pair(pairs):
        raise TypeError(f"{what} must be a list of pairs. For one edge, write {what}=[{tuple(pairs)!r}].")
    for pair in pairs:
        if not _is_pair(pair):
            raise TypeError(f"{what} holds {pair!r}, which is no (source, target) pair of names or indices.")
    return [(_plain(source), _plain(target)) for source, target in pairs]


def _is_pair(pair: Any) -> bool:
    ordered = isinstance(pair, tuple | list) or (isinstance(pair, np.ndarray) and pair.ndim == 1)
    return (
        ordered
        and len(pair) == 2
        and all(isinstance(end, str | Integral) and not isinstance(end, bool) for end in pair)
    )


def _plain(variable: Any) -> str | int:
    return str(variable) if isinstance(variable, str) else int(variable)


def _find(variable: str | int, names: list[str]) -> int | None:
    if isinstance(variable, str):
        return names.index(variable) if names.count(variable) == 1 else None
    return variable if 0 <= variable < len(names) else None


def _shown(names: list[str]) -> str:
    more = len(names) - _MOST_SHOWN
    return f"{names[:_MOST_SHOWN]} and {more} more" if more > 0 else str(names)

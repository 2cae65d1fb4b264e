"""Notices where the trial columns that were found would join the rows of several subjects."""

import re
import shlex

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.keys import Keys
from crl.io.names import fold
from crl.io.numbers import is_missing, is_number
from crl.io.table import Table

_SUBJECT = re.compile(
    r"(animal|mouse|rat|monkey|fish|fly|bird|participant|patient|individual|specimen|subject|subj)"
    r"( ?(id|no\.?|number|name|#))?"
)
_LEAST_ROWS = 6  # Fewer rows would make no recording of their own.


def check_that_trials_are_whole(table: Table, keys: Keys) -> None:
    """A label that changes within a trial may name another subject, or a phase. Only the user knows."""
    rows = len(table.columns[0])
    if rows < 2 * _LEAST_ROWS:
        return
    trials = np.zeros(rows, np.intp)
    for cells in keys.labels(table):
        trials = pd.factorize(trials * (rows + 1) + _codes(cells))[0]
    starts = np.flatnonzero(np.diff(trials, prepend=-1))
    recurs = trials.max() + 1 < len(starts) <= rows / _LEAST_ROWS  # Such as trials 1, 2, 1, 2, in blocks.
    for n, cells in enumerate(table.columns):
        named = _SUBJECT.fullmatch(fold(table.names[n])) is not None
        # A running clock shows that the rows of a trial follow on from each other.
        text = bool(keys.trial) and keys.time is None and _is_text(cells)
        # Looking at two cells spares most measurements the full test.
        steady = recurs and (is_missing(cells[1]) or str(cells[0]) == str(cells[1]))
        if n in keys.columns or not (named or steady or text):
            continue
        labels = _codes(cells)
        pairs = pd.factorize(trials * (rows + 1) + labels)[0]
        if pairs.max() == trials.max() or np.median(np.bincount(pairs)) < _LEAST_ROWS:
            continue
        by_block = steady and np.isin(np.flatnonzero(np.diff(labels)) + 1, starts).all()
        if by_block or ((named or text) and _come_once_or_in_turn(pairs, trials)):
            raise _refusal(table, keys, table.names[n])


def _codes(cells: np.ndarray) -> NDArray[np.intp]:
    """An empty cell continues the label above it, as in merged cells."""
    codes, labels = pd.factorize(cells, use_na_sentinel=False)
    filled = np.array([not is_missing(label) for label in labels])[codes]
    return codes[np.maximum.accumulate(np.where(filled, np.arange(len(codes)), 0))]


def _is_text(cells: np.ndarray) -> bool:
    """Marks of events, which leave the first row empty, are no labels."""
    return isinstance(cells[0], str | bytes) and not (is_missing(cells[0]) or is_number(cells[0]))


def _come_once_or_in_turn(pairs: NDArray[np.intp], trials: NDArray[np.intp]) -> bool:
    """Subjects fill a block each, or alternate row by row. States such as stance and swing come and go."""
    changes = np.count_nonzero(np.diff(pairs[np.argsort(trials, kind="stable")]))
    return bool(changes == pairs.max() or changes > 0.9 * len(pairs))


def _refusal(table: Table, keys: Keys, name: str) -> ValueError:
    found = [f"--trial {shlex.quote(table.names[n])}" for n in keys.trial]
    apart = " ".join([f"--trial {shlex.quote(name)}", *found])
    together = f"say {' '.join(found)}" if found else "name what to model with --columns"
    return ValueError(
        f"{table.source}: {name!r} changes within what would be one recording. If each of its values is a "
        f"recording of its own, say {apart}. If not, {together}."
    )

"""Notices where the trials that were found would join the rows of several recordings."""

import re
import shlex

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.cells import Cells, as_text, is_missing, is_text, read_labels
from crl.io.keys import Keys
from crl.io.names import fold, matching
from crl.io.numbers import NUMBER
from crl.io.plan import Layout
from crl.io.table import LEAST_FRAMES, Table
from crl.io.vocabulary import PHASE, SUBJECT


def check_that_trials_are_whole(table: Table, keys: Keys, layout: Layout) -> None:
    """A label that changes within a trial may name another subject, or a phase. Only the user knows."""
    rows, trials = table.rows, keys.trials.codes
    if rows < 2 * LEAST_FRAMES:
        return
    starts = np.flatnonzero(np.diff(trials, prepend=-1))
    recurs = trials.max() + 1 < len(starts) <= rows / LEAST_FRAMES  # Such as trials 1, 2, 1, 2, in blocks.
    ignored = matching(layout.ignore, table.names)
    for n, cells in enumerate(table.columns):
        named = SUBJECT.fullmatch(fold(table.names[n])) is not None
        # A running clock shows that the rows of a trial follow on from each other.
        text = not keys.clock.timed and (bool(keys.trial) or keys.clock.times is None) and _is_worded(cells)
        text = text and not PHASE.fullmatch(fold(table.names[n]))
        # Looking at two cells spares most measurements the full test.
        steady = recurs and not read_labels(cells[:2])[0].any()
        if n in keys.columns or table.names[n] in ignored or not (named or steady or text):
            continue
        labels = read_labels(cells)[0]
        pairs = pd.factorize(trials * (rows + 1) + labels)[0]
        if pairs.max() == trials.max() or np.median(np.bincount(pairs)) < LEAST_FRAMES:
            continue
        by_block = steady and np.isin(np.flatnonzero(np.diff(labels)) + 1, starts).all()
        if by_block or ((named or text) and _come_once_or_in_turn(pairs, trials)):
            raise _refusal(table, keys, table.names[n])


def check_breaks(table: Table, keys: Keys, layout: Layout) -> None:
    """Without a clock, nothing shows whether time went by where a table is interrupted."""
    if keys.clock.times is not None:
        return
    for row, (empty_rows, titled) in table.breaks.items():
        if keys.trials.codes[row] != keys.trials.codes[row - 1]:
            continue
        if titled and layout.arrangement is None:
            raise table.error(
                row,
                "the table goes on below a line of text. If another recording begins here, say --layout "
                "blocks. If it is the same one, say --layout long.",
            )
        if empty_rows and not titled and layout.empty_rows is None:
            raise table.error(
                row,
                "an empty row comes before this one, and there is no time column. If a frame was lost "
                "there, say --empty-rows missing. If not, say --empty-rows skip, or --layout blocks to begin "
                "a new recording.",
            )


def _is_worded(cells: Cells) -> bool:
    """Marks of events, which leave the first row empty, are no labels."""
    first = as_text(cells[:1])[0].as_py()
    return is_text(cells) and not (is_missing(first) or re.match(NUMBER, first))


def _come_once_or_in_turn(pairs: NDArray[np.intp], trials: NDArray[np.intp]) -> bool:
    """Subjects fill a block each, or alternate row by row. States such as stance and swing come and go."""
    changes = np.count_nonzero(np.diff(pairs[np.argsort(trials, kind="stable")]))
    return bool(changes == pairs.max() or changes > 0.9 * len(pairs))


def _refusal(table: Table, keys: Keys, name: str) -> ValueError:
    found = [f"--trial {shlex.quote(table.names[n])}" for n in keys.trial]
    apart = " ".join([f"--trial {shlex.quote(name)}", *found])
    together = " ".join(found) or f"--ignore {shlex.quote(name)}"
    return ValueError(
        f"{table.source}: {name!r} changes within what would be one recording. If each of its values is a "
        f"recording of its own, say {apart}. If not, say {together}."
    )

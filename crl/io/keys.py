"""Finds the columns that place a row: its time, its frame and its trial."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io.cells import Cells, as_text, matches, read_labels
from crl.io.clocks import Clock, ClockFinder
from crl.io.names import fold, matching
from crl.io.plan import Column, Layout, Plan, Reason, Role
from crl.io.table import LEAST_FRAMES, Table
from crl.io.vocabulary import SUBJECT, TRIAL
from crl.validation import Floats


class Trials(NamedTuple):
    codes: NDArray[np.intp]  # Each row's place in `labels`, which are in the order of the table.
    labels: list[str]


class Keys(NamedTuple):
    """What says when, and in which trial, each row of a table was recorded."""

    columns: dict[int, Column]  # By their place in the table. Spare clocks and counters are among them.
    clock: Clock
    trial: list[int]
    trials: Trials

    @property
    def reserved(self) -> set[int]:
        """The columns that cannot be measurements. A drive that is set once a trial can mark the trials."""
        return {n for n, column in self.columns.items() if column.reason != Reason.TIME_RESTARTS}


def find_keys(table: Table, layout: Layout, earlier: Plan | None) -> Keys:
    """An option decides first, then an earlier plan, and then what the table itself suggests."""
    taken = {
        table.find(name) for name in (*layout.modelled, *matching(layout.ignore + layout.labels, table.names))
    }
    free = [n for n in range(len(table.names)) if n not in taken and table.find(layout.time or "") != n]
    trial = _trial_columns(table, free, layout)
    if not layout.trial and table.trials is None:
        trial |= dict.fromkeys(_planned(table, free, earlier, Role.TRIAL), Reason.EARLIER_PLAN)
        trial = dict(sorted(trial.items()))
    free = [n for n in free if n not in trial]
    trials = _group([table.columns[n] for n in trial] if table.trials is None else [table.trials], table.rows)

    time, reason = table.find(layout.time or ""), Reason.OPTION
    if time is not None:
        free.append(time)
    elif layout.time != "none" and (planned := _planned(table, free, earlier, Role.TIME)):
        time, reason = planned[-1], Reason.EARLIER_PLAN
    clock = ClockFinder(table, free, layout, trials.codes).find(time, reason)

    if layout.arrangement == "blocks":
        trials = _group(
            [np.array(trials.labels, object)[trials.codes]] * bool(trial) + [_blocks(table, clock)],
            table.rows,
        )
    elif not trial and table.trials is None and clock.times is not None:
        restarts = np.flatnonzero(np.diff(clock.times) < 0) + 1
        if (marker := _column_that_marks(table, restarts)) is not None:
            trial, trials = {marker: Reason.TIME_RESTARTS}, _group([table.columns[marker]], table.rows)
        elif len(restarts) and all(row in table.breaks for row in restarts.tolist()):
            trials = _group([_blocks(table, clock)], table.rows)
    if not layout.trial and table.trials is None and clock.timed:
        others = [n for n in free if n not in clock.roles and n not in trial]
        if (subject := _column_that_parts(table, others, trials.codes, np.asarray(clock.times))) is not None:
            trial = dict(sorted({**trial, subject: Reason.TIME_RESTARTS}.items()))
            trials = _group([table.columns[n] for n in trial], table.rows)
    roles = clock.roles | {n: (Role.TRIAL, why) for n, why in trial.items()}
    return Keys({n: Column(table.names[n], *role) for n, role in roles.items()}, clock, list(trial), trials)


def _planned(table: Table, free: list[int], earlier: Plan | None, role: Role) -> list[int]:
    """A made-up name says only where a column stood, which need not hold for another file."""
    names = {fold(name) for name in earlier.names(role)} if earlier and table.named else set()
    return [n for n in free if fold(table.names[n]) in names]


def _trial_columns(table: Table, free: list[int], layout: Layout) -> dict[int, Reason]:
    if layout.trial or table.trials is not None:
        return {n: Reason.OPTION for name in layout.trial if (n := table.find(name)) is not None}
    return {
        n: Reason.NAME
        for n in free
        if TRIAL.fullmatch(fold(table.names[n])) and _holds_labels(table.columns[n])
    }


def _holds_labels(cells: Cells) -> bool:
    """Cells that do not differ in every row. Fractions must come in runs, unlike a rounded measurement."""
    codes, labels = read_labels(cells)
    fractions = matches(as_text(cells[:200]), r"^-?\d*[.,]\d*[1-9]\d*$").any()
    return len(labels) <= max(1, len(codes) / 2) and not (
        fractions and np.count_nonzero(np.diff(codes)) >= len(labels)
    )


def _group(keys: list[Cells], rows: int) -> Trials:
    codes, labels = np.zeros(rows, np.intp), [()]
    for key in keys:
        own, texts = read_labels(key)
        codes, pairs = pd.factorize(codes * len(texts) + own)
        labels = [(*labels[pair // len(texts)], texts[pair % len(texts)]) for pair in pairs]
    return Trials(codes, [":".join(label) for label in labels])


def _blocks(table: Table, clock: Clock) -> NDArray[np.intp]:
    """Numbers the stretches between which time starts again, or without a clock, the table is interrupted."""
    starts = np.zeros(table.rows, np.intp)
    starts[list(table.breaks) if clock.times is None else np.flatnonzero(np.diff(clock.times) < 0) + 1] = 1
    return starts.cumsum() + 1


def _column_that_parts(table: Table, free: list[int], trials: NDArray[np.intp], times: Floats) -> int | None:
    """Where time goes back or repeats within a trial: the one label, such as the animal, that mends that."""

    def runs_on(codes: NDArray[np.intp]) -> bool:
        order = np.argsort(codes, kind="stable")
        return not ((np.diff(times[order]) <= 0) & (np.diff(codes[order]) == 0)).any()

    if runs_on(trials):
        return None
    mending = []
    for n in free:
        if SUBJECT.fullmatch(fold(table.names[n])) or (trials.any() and _begins_with_a_run(table.columns[n])):
            pairs = pd.factorize(trials * table.rows + read_labels(table.columns[n])[0])[0]
            mending += [n] * bool(np.median(np.bincount(pairs)) >= LEAST_FRAMES and runs_on(pairs))
    named = [n for n in mending if SUBJECT.fullmatch(fold(table.names[n]))]
    return found[0] if len(found := named or mending) == 1 else None


def _begins_with_a_run(cells: Cells) -> bool:
    return not read_labels(cells[:LEAST_FRAMES])[0].any()


def _column_that_marks(table: Table, restarts: NDArray[np.intp]) -> int | None:
    if 0 < len(restarts) < 0.4 * table.rows:
        marking = []
        for n, cells in enumerate(table.columns):
            # Looking at the first trial spares the measurements the full test.
            if restarts[0] == 1 or not read_labels(cells[: min(restarts[0], 200)])[0].any():
                codes = read_labels(cells)[0]
                if np.array_equal(np.flatnonzero(np.diff(codes)) + 1, restarts) and len(
                    set(codes[[0, *restarts]])
                ) > len(restarts):
                    marking.append(n)
        # A name or a whole number labels a trial better than a weight does.
        return min(
            marking,
            key=lambda n: matches(as_text(table.columns[n].take(restarts)), r"^-?\d*[.,]\d*[1-9]").any(),
            default=None,
        )
    return None

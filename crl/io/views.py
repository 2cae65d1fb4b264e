"""The two ways in which a model may want the recordings: evenly spaced, or as they were recorded."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from crl.io.dataset import Dataset
from crl.io.notes import Kind
from crl.io.plan import Layout
from crl.io.reading import read_dataset
from crl.io.table import LEAST_FRAMES

_SHORT, _LONG = 30, 200  # Rows. In a short recording each one counts, and a long one is seldom a plain curve.
_MOST_LOST = 0.1  # Of the rows of longer ones.
_FEW_COLUMNS, _MANY_COLUMNS = 6, 32  # Rollouts are tried up to the first, and possible up to the second.
_MOST_ROWS = 2_000_000
_ALTERATIONS = (
    Kind.UNEVEN_TIMES,
    Kind.SHORT_GAPS,
    Kind.LONG_GAPS,
    Kind.SHORT_PIECES,
    Kind.ROWS_IN_GAPS,
    Kind.INCOMPLETE_ENDS,
)


class Views(NamedTuple):
    even: Dataset | None
    recorded: Dataset | None
    obstacle: str  # Why one of them is None.


def read_views(
    sources: Any,
    layout: Layout,
    least: int = LEAST_FRAMES,
    only_even: bool = False,
    only_recorded: bool = False,
    both: bool = False,
) -> Views:
    """Resamples, unless that harms the data. With `both`, it adds the recorded view where that may serve."""

    def as_recorded() -> Dataset:
        return read_dataset(sources, replace(layout, resample=False))

    if layout.rate or layout.window:
        data = read_dataset(sources, layout, least=least)
        return Views(data, data if both or only_recorded else None, "the settings ask for it")
    if only_recorded or not layout.resample:
        return Views(None, as_recorded(), "the settings ask for it")
    try:
        even = read_dataset(sources, layout, least=least)
    except ValueError:
        if only_even or len((recorded := as_recorded()).columns) > _MANY_COLUMNS or _rows(recorded) > _LONG:
            raise
        return Views(None, recorded, "resampling would lose much of them")
    plan = even.plan
    if only_even:
        return Views(even, None, "the settings ask for it")
    if len(even.columns) > _MANY_COLUMNS or plan.rows_read > _MOST_ROWS:
        return Views(even, None, "the recordings are too large for rollouts")
    altered = any(plan.counts.get(kind) for kind in _ALTERATIONS)
    if not altered and not (both and len(even.columns) <= _FEW_COLUMNS):
        return Views(
            even, None, f"there are over {_FEW_COLUMNS} variables" if both else "the settings ask for it"
        )
    recorded = as_recorded()
    short = _rows(recorded) < _SHORT and len(even.columns) <= _FEW_COLUMNS
    if altered and (short or plan.rows_used < (1 - _MOST_LOST) * recorded.plan.rows_used):
        return Views(None, recorded, "resampling would change or lose measurements")
    return Views(even, recorded if both else None, "the settings ask for it")


def _rows(data: Dataset) -> float:
    return float(np.median([len(t) for t in data.times]))

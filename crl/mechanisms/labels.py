"""Reads the regimes as users give them: for each sequence, for each frame, or as a table of intervals."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.mechanisms.sequences import Sequences

UNLABELLED = -1
_INTERVAL_COLUMNS = ("start", "end", "regime")


class Labels(NamedTuple):
    names: NDArray[Any]  # Sorted.
    codes: NDArray[np.intp]  # [frame]: its place among the names, or `UNLABELLED`.


class Stretches(NamedTuple):
    """The parts of some sequences that stay in one regime."""

    sequences: Sequences
    regimes: NDArray[np.intp]
    sources: NDArray[np.intp]  # The sequence that each is a part of.


def as_several(X: Any, regimes: Any, inputs: Any) -> tuple[Any, Any, Any]:
    """One recording [time, column] becomes a list of one, unless the labels are those of sequences."""
    if getattr(X, "ndim", None) != 2:
        return X, regimes, inputs
    by_frame = regimes is not None and not _is_table(regimes)
    if by_frame and (not hasattr(regimes, "__len__") or len(regimes) != len(X)):
        return X, regimes, inputs
    return [X], [regimes] if by_frame else regimes, None if inputs is None else [inputs]


def read_labels(regimes: Any, lengths: NDArray[np.intp]) -> Labels:
    if _is_table(regimes):
        return _number(_from_intervals(regimes, lengths))
    entries = regimes.tolist() if hasattr(regimes, "tolist") else regimes
    if isinstance(entries, str) or not hasattr(entries, "__len__") or len(entries) != len(lengths):
        raise ValueError(
            f"regimes needs a label for each of {len(lengths)} sequences, or a label for each of their "
            "frames."
        )
    cells, repeats = list[Any](), list[int]()
    for n, (entry, length) in enumerate(zip(entries, lengths, strict=True)):
        own = [entry] if _is_one(entry) else entry.tolist() if hasattr(entry, "tolist") else list(entry)
        if _is_one(entry) and _is_absent(entry):
            raise TypeError(f"regimes[{n}] is {entry!r}. Give that sequence a label, or leave it out.")
        if not _is_one(entry) and len(own) != length:
            raise ValueError(f"regimes[{n}] has {len(own)} labels, but its sequence has {length} frames.")
        cells += own
        repeats += [length] if _is_one(entry) else [1] * length
    names, codes = _number(pd.Series(cells, dtype=object).to_numpy())
    return Labels(names, np.repeat(codes, repeats))


def cut(sequences: Sequences, codes: NDArray[np.intp], least: int) -> Stretches:
    """Leaves out the unlabelled frames, and stretches of under `least`."""
    owners = np.repeat(np.arange(len(sequences.lengths)), sequences.lengths)
    starts = np.flatnonzero((np.diff(codes, prepend=-2) != 0) | (np.diff(owners, prepend=-1) != 0))
    lengths = np.diff(starts, append=len(codes))
    kept = (codes[starts] != UNLABELLED) & (lengths >= least)
    frames = slice(None) if kept.all() else np.repeat(kept, lengths)
    parts = Sequences(sequences.rows[frames], sequences.inputs[frames], lengths[kept])
    return Stretches(parts, codes[starts][kept], owners[starts][kept])


def _is_table(regimes: Any) -> bool:
    return isinstance(regimes, pd.DataFrame)


def _is_one(entry: Any) -> bool:
    return isinstance(entry, str) or not np.iterable(entry)


def _is_absent(label: Any) -> bool:
    return bool(pd.isna(label)) or (isinstance(label, str) and not label.strip())


def _number(cells: NDArray[Any]) -> Labels:
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise TypeError(
            "regimes must hold strings or integers, for each sequence or for each frame."
        ) from None
    # A column of integers with gaps has become one of floats.
    labels = [
        int(x) if isinstance(x, float | np.floating) and float(x).is_integer() else x
        for x in distinct.tolist()
    ]
    present = [label for label in labels if not _is_absent(label)]
    if not present:
        raise ValueError("No frame has a label. To find the regimes without labels, set n_regimes.")
    for label in present:
        if not isinstance(label, str if isinstance(present[0], str) else Integral):
            raise TypeError(f"regimes holds {label!r}. The labels must be all strings, or all integers.")
    names = sorted(set(present))
    places = {name: n for n, name in enumerate(names)}
    return Labels(
        np.array(names), np.array([*(places.get(x, UNLABELLED) for x in labels), UNLABELLED])[codes]
    )


def _from_intervals(table: pd.DataFrame, lengths: NDArray[np.intp]) -> NDArray[Any]:
    """A label for each frame. An interval reaches from `start` up to, but not including, `end`."""
    table = table.rename(columns=lambda name: str(name).strip().lower())
    needed = [*_INTERVAL_COLUMNS, *["sequence"] * (len(lengths) > 1)]
    if absent := [name for name in needed if name not in table]:
        raise ValueError(f"A table of intervals needs the columns {needed}, and lacks {absent[0]!r}.")
    cells, firsts = np.full(lengths.sum(), None, object), np.cumsum(lengths) - lengths
    rows = table.assign(sequence=table.get("sequence", 0))[["sequence", *_INTERVAL_COLUMNS]]
    for n, (*numbers, regime) in enumerate(rows.itertuples(index=False)):
        if not all(isinstance(x, Real) and float(x).is_integer() for x in numbers):
            raise ValueError(f"Interval {n} has {numbers}. Its sequence, start and end must count from 0.")
        sequence, start, end = map(int, numbers)
        if not (0 <= sequence < len(lengths) and 0 <= start < end <= lengths[sequence]):
            raise ValueError(
                f"Interval {n}, frames {start} to {end} of sequence {sequence}, is empty or not in X."
            )
        own = cells[firsts[sequence] + start : firsts[sequence] + end]
        if clash := set(own) - {None, regime}:
            raise ValueError(f"Interval {n}, of {regime!r}, overlaps one of {clash.pop()!r}. Part them.")
        own[:] = regime
    return cells

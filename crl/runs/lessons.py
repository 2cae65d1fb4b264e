"""What `crl mixing` learns from: folders of steady recordings, labelled frames, or recordings alone."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crl.io import Dataset
from crl.io.annotations import Intervals
from crl.io.files import find_files
from crl.io.names import fold, listed, natural_order
from crl.io.notes import Notes
from crl.mechanisms.estimator import MOST_REGIMES
from crl.runs import mixing

_OVERHANG = 1.05  # An interval may end a little after its recording, but not in another unit.


class Lesson(NamedTuple):
    """Just one of `regimes`, `label`, `intervals` and `n_regimes` is given."""

    files: list[str]
    regimes: list[tuple[str, str]]  # Pairs of a name and a source.
    label: str | None = None
    intervals: Path | None = None
    unlabelled: tuple[str, ...] = ()  # The labels that stand for none.
    n_regimes: int | None = None

    @property
    def sources(self) -> list[str]:
        return self.files or [source for _, source in self.regimes]


def check_names(names: list[str], how: str) -> list[str]:
    if not 2 <= len(names) <= MOST_REGIMES:
        raise ValueError(f"A mixture needs 2 to {MOST_REGIMES} regimes, and there are {len(names):,}. {how}")
    if len(set(header := mixing.header(names))) < len(header):
        raise ValueError(f"The table's columns would be {', '.join(header)}. Rename the regime that clashes.")
    return names


def label_files(regimes: list[tuple[str, str]]) -> tuple[list[str], dict[Path, str]]:
    """The regimes' names, and the regime of each file."""
    names = check_names(
        list(dict.fromkeys(name for name, _ in regimes)), "Give --regime NAME=FILES for each."
    )
    labels = dict[Path, str]()
    for name, source in regimes:
        for file in find_files([source], Notes()):
            if labels.setdefault(file.path.resolve(), name) != name:
                raise ValueError(f"{file.path} is in two regimes. Each file must stay in one throughout.")
    return names, labels


def by_file(data: Dataset, names: list[str], labels: dict[Path, str]) -> list[str]:
    owners = {name: labels[path.resolve()] for name, path in data._files.items() if path}
    if empty := [name for name in names if name not in owners.values()]:
        raise ValueError(f"No usable recording is left of the regime {empty[0]!r}. See the notes above.")
    return [owners[name] for name in data.groups]


def by_frame(
    data: Dataset, intervals: Intervals | None, unlabelled: tuple[str, ...]
) -> tuple[list[str], list[list[Any]]]:
    """The names, and a label or None for each frame of `data.X`.

    Spellings that differ only in case are one.
    """
    if intervals is not None:
        _check_intervals(intervals, data)
    steps = []
    for piece, rows in data._windows():
        nearest = (
            np.interp(piece.times[rows], piece.frame_times, np.arange(len(piece.frames)))
            .round()
            .astype(np.intp)
        )
        if intervals is None:
            steps.append(data._regimes[piece.recording][piece.frames[nearest]])
        else:
            places = piece.frames[nearest] if intervals.in_frames else piece.frame_times[nearest].round(9)
            steps.append(_cover(intervals, _own(intervals, data, piece.recording), places))
    counts = Counter(label for own in steps for label in own[pd.notna(own)])
    usual = {fold(label): label for label, _ in reversed(counts.most_common())} | dict.fromkeys(
        map(fold, unlabelled)
    )
    spelling = {label: usual[fold(label)] for label in counts}
    names = sorted({name for name in spelling.values() if name is not None}, key=natural_order)
    check_names(names, "Check --label." if intervals is None else f"Check {intervals.source}.")
    return names, [[spelling.get(label) for label in own] for own in steps]


def _own(intervals: Intervals, data: Dataset, recording: str) -> NDArray[np.bool_]:
    """An interval may name a recording as the tables do, by its file, or by its trial."""
    named = pd.notna(intervals.regimes)
    if intervals.recordings is None:
        return named
    path = data._files[recording]
    spellings = {recording, recording.partition(":")[2], *([path.name, str(path)] if path else [])} - {""}
    return named & np.isin([fold(name or "") for name in intervals.recordings], list(map(fold, spellings)))


def _check_intervals(intervals: Intervals, data: Dataset) -> None:
    names, used = list(data._files), pd.isna(intervals.regimes)
    if intervals.recordings is None and len(names) > 1:
        raise ValueError(
            f"There are several recordings, so {intervals.source} needs a column named recording."
        )
    for name in names:
        places = [
            p.frames if intervals.in_frames else p.frame_times for p in data._pieces if p.recording == name
        ]
        first, last, own = min(map(min, places)), max(map(max, places)), _own(intervals, data, name)
        used |= own
        if own.any() and (
            intervals.ends[own].max() > first + _OVERHANG * (last - first) + 1
            or intervals.ends[own].max() <= first
        ):
            unit = "rows" if intervals.in_frames or not data.rate else "s"
            raise ValueError(
                f"{intervals.source} ends at {intervals.ends[own].max():g}, but {name} runs from {first:g} "
                f"to {last:g} {unit}. Give start and end in seconds, or name the columns start_frame and "
                "end_frame."
            )
    if not used.all() and intervals.recordings is not None:
        raise ValueError(
            f"{intervals.source} names the recording {intervals.recordings[used.argmin()]!r}, but there are "
            f"only {listed(names, 8)}."
        )


def _cover(intervals: Intervals, own: NDArray[np.bool_], places: np.ndarray) -> NDArray[Any]:
    labels = np.full(len(places), None, object)
    for start, end, regime in zip(
        intervals.starts[own], intervals.ends[own], intervals.regimes[own], strict=True
    ):
        inside = (places >= start) & (places < end)
        if clash := [
            other for other in set(labels[inside]) if other is not None and fold(other) != fold(regime)
        ]:
            raise ValueError(
                f"In {intervals.source}, {regime!r} from {start:g} overlaps {clash[0]!r}. Part them."
            )
        labels[inside] = regime
    return labels

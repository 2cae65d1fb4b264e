"""Vehicle tracks in the format of the UAVDT benchmark."""

import re
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from pathlib import Path

import numpy as np

from crl.io.formats.base import Format, Head, from_recording
from crl.io.formats.text import Source, read_lines
from crl.io.notes import Kind, Notes
from crl.io.recording import Recording
from crl.io.table import Table
from crl.validation import check_positive

_SEPARATORS = ',;"'
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_COLUMNS = 9  # Frame, track, left, top, width, height, out of view, occlusion, category.
_LONGEST_GAP, _RATE = 15, 30.0


def read_uavdt(path: Source, *, rate: float = _RATE) -> dict[int, Recording]:
    """Reads each track as the velocity of its box's centre, in pixels a second, with y downwards.

    A gap of up to 15 frames is interpolated. A track with a longer one keeps its longest stretch, and one
    with a single frame is left out. The centres themselves are in `Recording.position`.
    """
    check_positive("rate", rate)
    return _read_tracks(path, rate, Notes())


def _read_tracks(path: Source, rate: float, notes: Notes) -> dict[int, Recording]:
    boxes: dict[int, dict[int, tuple[float, float]]] = {}
    lines = read_lines(path, comments=(), separators=_SEPARATORS)
    titles = len(list(takewhile(_is_title, (line.words for line in lines))))
    notes.add(Kind.TITLES, str(path), titles, line=lines[0].number)
    for line in lines[titles:]:
        frame, track, left, top, width, height, *_ = line.numbers(_COLUMNS)
        if not all(number.is_integer() and abs(number) < 2**53 for number in (frame, track)):
            raise line.error("the frame and the track, in the first two columns, must be whole numbers.")
        centre = left + width / 2, top + height / 2
        if boxes.setdefault(int(track), {}).setdefault(int(frame), centre) != centre:
            raise line.error(f"track {track:.0f} already has another box in frame {frame:.0f}.")
    recordings = {}
    for number, centres in sorted(boxes.items()):
        frames = np.sort(list(centres))
        frames = max(np.split(frames, np.flatnonzero(np.diff(frames) > _LONGEST_GAP + 1) + 1), key=len)
        name, kept = f"{Path(path).stem}:{number}", len(frames) * (len(frames) > 1)
        notes.add(Kind.BROKEN_TRACKS, name, len(centres) - kept)
        notes.add(Kind.SHORT_GAPS, name, frames[-1] + 1 - frames[0] - len(frames))
        if kept:
            every, known = np.arange(frames[0], frames[-1] + 1), np.array([centres[n] for n in frames])
            position = np.stack([np.interp(every, frames, axis) for axis in known.T], 1)
            recordings[number] = Recording(
                np.gradient(position, 1 / rate, axis=0), ("vx", "vy"), rate, position
            )
    if not recordings:
        raise ValueError(f"{path} holds no track of two frames or more.")
    return recordings


def _is_uavdt(head: Head) -> bool:
    split = (re.sub(f"[{_SEPARATORS}]", " ", line).split() for line in head.lines)
    rows = list(dropwhile(_is_title, filter(None, split)))
    boxes = [words for words in rows if not _is_title(words)]  # A remark among them is then an error.
    return bool(boxes) and 2 * len(boxes) > len(head.lines) and all(map(_is_box, boxes))


def _is_title(words: list[str]) -> bool:
    """A row of as many names as columns makes the file an ordinary table."""
    return len(words) < _COLUMNS and not all(map(_NUMBER.fullmatch, words))


def _is_box(words: list[str]) -> bool:
    if len(words) != _COLUMNS or not all(map(_NUMBER.fullmatch, words)):
        return False
    *box, hidden, occlusion, category = map(float, words)
    flags = hidden in range(4) and occlusion in range(5) and category in range(1, 4)
    return flags and all(map(float.is_integer, box))


def _tables(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    tracks = _read_tracks(path, _RATE, notes)
    return (from_recording(path, str(number), track) for number, track in tracks.items())


UAVDT = Format((".txt",), _is_uavdt, _tables)

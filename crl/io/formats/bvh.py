"""Biovision motion capture (BVH)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path

import numpy as np

from crl.io.formats.base import Format, Found, Head, from_recording
from crl.io.formats.pose import describe, turn
from crl.io.formats.text import Line, Source, read_lines
from crl.io.notes import Notes
from crl.io.recording import Recording
from crl.validation import Floats

_CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]
_KEYWORDS = ("{", "}", "ROOT", "JOINT", "End", "OFFSET", "CHANNELS")
_COMMENTS = ("#", "//")
_LONGEST_COMMENT = 2**20


@dataclass
class _Joint:
    name: str
    parent: "_Joint | None"
    offset: list[float] | None = None
    columns: dict[str, int] = field(default_factory=dict)


def read_bvh(path: Source, *, up: str | None = None) -> Recording:
    """Reads a motion as the positions of the joints, without the root's position and heading.

    Parameters
    ----------
    path : path
    up : "y" or "z", optional
        The file's vertical axis. By default it is found from the legs and the floor.
    """
    lines = read_lines(path, _COMMENTS)
    keywords = [line.words[0].upper() for line in lines]
    if "HIERARCHY" not in keywords or "MOTION" not in keywords[keywords.index("HIERARCHY") :]:
        raise ValueError(f"{path} must hold a HIERARCHY and then a MOTION. Is it a whole BVH file?")
    start = keywords.index("HIERARCHY")
    motion = keywords.index("MOTION", start)
    root, *joints = _hierarchy([each for line in lines[start : motion + 1] for each in _statements(line)])
    values, rate = _motion(lines[motion:], sum(len(joint.columns) for joint in (root, *joints)))

    position, orientation = _place(root, values)
    turns, places = {root.name: orientation}, {root.name: np.zeros_like(position)}
    rest = {root.name: np.zeros((1, 3))}
    for joint in joints:
        assert joint.parent is not None
        (offset, rotation), parent = _place(joint, values), joint.parent.name
        places[joint.name] = places[parent] + (turns[parent] @ offset[..., None])[..., 0]
        turns[joint.name] = turns[parent] @ rotation
        rest[joint.name] = rest[parent] + offset[:1]
    del places[root.name], rest[root.name]
    return describe(places, rest, position, orientation, rate, up)


def _statements(line: Line) -> list[Line]:
    """The format is a stream of words, so a line may hold several statements, and a comment after them."""
    words = re.sub(r"([{}])", r" \1 ", " ".join(line.words)).split()
    statements: list[list[str]] = []
    for word in takewhile(lambda word: not word.startswith(_COMMENTS), words):
        naming = statements and statements[-1][0].upper() in ("ROOT", "JOINT") and word != "{"
        if not statements or statements[-1][0] in "{}" or (word in _KEYWORDS and not naming):
            statements.append([])
        statements[-1].append(word)
    return [line._replace(words=words) for words in statements]


def _place(joint: _Joint, values: Floats) -> tuple[Floats, Floats]:
    """A joint's offset and rotation in its parent's frame. Position channels replace the offset at rest."""
    offset = np.full((len(values), 3), joint.offset)
    for n, axis in enumerate("xyz"):
        if axis + "position" in joint.columns:
            offset[:, n] = values[:, joint.columns[axis + "position"]]
    turning = {name[0]: column for name, column in joint.columns.items() if name.endswith("rotation")}
    return offset, turn("".join(turning), values[:, list(turning.values())])


def _hierarchy(lines: list[Line]) -> list[_Joint]:
    """The joints, nearest to the root first. `lines` run from HIERARCHY to MOTION."""
    joints: dict[str, tuple[int, _Joint]] = {}
    stack: list[_Joint] = []
    columns = 0
    for line in lines[1:-1]:
        keyword, words = line.words[0].upper(), line.words[1:]
        if keyword in (("JOINT", "END") if stack else () if joints else ("ROOT",)):
            name = f"{stack[-1].name} end" if keyword == "END" else " ".join(words)
            if name in joints:
                raise line.error(f"there are two joints named {name[:40]!r}. Rename one.")
            stack.append(_Joint(name, stack[-1] if stack else None))
            joints[name] = len(stack), stack[-1]
        elif stack and keyword == "OFFSET":
            stack[-1].offset = line.numbers(3, skip=1)
        elif stack and keyword == "CHANNELS" and not stack[-1].columns:
            names = [word.lower() for word in words[1:]]
            if words[:1] != [str(len(names))] or len(set(names) & set(_CHANNELS)) < len(names):
                raise line.error("expected a count, and as many channels, such as Xposition or Zrotation.")
            stack[-1].columns = {name: columns + n for n, name in enumerate(names)}
            columns += len(names)
        elif stack and keyword == "}":
            if stack.pop().offset is None:
                raise line.error("the joint that ends here has no OFFSET.")
        elif keyword != "{":
            raise line.error(f"did not expect {line.words[0][:40]!r} here. A file holds one skeleton.")
    if stack or len(joints) < 2:
        raise lines[-1].error("the motion starts before a whole skeleton, with a joint beside its root.")
    return [joint for _, joint in sorted(joints.values(), key=lambda entry: entry[0])]


def _motion(lines: list[Line], columns: int) -> tuple[Floats, float]:
    """`lines` start with MOTION."""
    header = [line._replace(words=" ".join(line.words).lower().split(":")) for line in lines[1:3]]
    if [line.words[0].strip() for line in header] != ["frames", "frame time"]:
        raise lines[0].error('expected "Frames:" and "Frame Time:" on the next lines.')
    (frames,), (interval,) = (line.numbers(1, skip=1) for line in header)
    if not interval > 1e-9:
        raise header[1].error("the time between frames must be positive.")
    if frames != len(lines) - 3 or frames == 0:
        raise header[0].error(f"it announces {frames:g} frames, and {len(lines) - 3} follow. Is it cut off?")
    return np.array([line.numbers(columns) for line in lines[3:]]), float(f"{1 / interval:.5g}")


def _is_bvh(head: Head) -> bool:
    """Programs put comments and titles of any kind first."""
    if head.is_text and all(line.startswith(_COMMENTS) for line in head.lines[:-1]):
        head = Head(head.path, _LONGEST_COMMENT)
    words = [
        line.split()[0].upper() for line in head.lines if line.strip() and not line.startswith(_COMMENTS)
    ]
    return words[:1] == ["HIERARCHY"] or ("HIERARCHY", "ROOT") in pairwise(words)


def _tables(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    yield lambda layout: from_recording(path, "", read_bvh(path, up=layout.up), states_rate=True)


BVH = Format((".bvh",), _is_bvh, _tables)

"""Biovision motion capture (BVH)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from crl.io.formats.base import Format, Head, from_recording
from crl.io.formats.pose import describe, turn
from crl.io.formats.text import Line, Source, read_lines
from crl.io.notes import Notes
from crl.io.recording import Recording
from crl.io.table import Table
from crl.validation import Floats

_CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]


@dataclass
class _Joint:
    name: str
    parent: "_Joint | None"
    offset: list[float] | None = None
    columns: dict[str, int] = field(default_factory=dict)


def read_bvh(path: Source) -> Recording:
    """Reads a motion as the positions of the joints, without the root's position and heading. Y is up."""
    lines = read_lines(path)
    keywords = [line.words[0].upper() for line in lines]
    if keywords[0] != "HIERARCHY" or "MOTION" not in keywords:
        raise ValueError(f"{path} must start with HIERARCHY and hold a MOTION. Is it a whole BVH file?")
    motion = keywords.index("MOTION")
    root, *joints = _hierarchy(lines[: motion + 1])
    values, rate = _motion(lines[motion:], sum(len(joint.columns) for joint in (root, *joints)))

    position, orientation = _place(root, values)
    turns, places = {root.name: orientation}, {root.name: np.zeros_like(position)}
    for joint in joints:
        assert joint.parent is not None
        (offset, rotation), parent = _place(joint, values), joint.parent.name
        places[joint.name] = places[parent] + (turns[parent] @ offset[..., None])[..., 0]
        turns[joint.name] = turns[parent] @ rotation
    return describe({joint.name: places[joint.name] for joint in joints}, position, orientation, rate)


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
        keyword, words = line.words[0].upper(), [word for word in line.words[1:] if word != "{"]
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
    return bool(head.lines) and head.lines[0].upper().startswith("HIERARCHY")


def _tables(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    yield from_recording(path, "", read_bvh(path), states_rate=True)


BVH = Format((".bvh",), _is_bvh, _tables)

"""Acclaim motion capture: a skeleton (ASF) and its motions (AMC)."""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crl.io.dropouts import flag_dropouts
from crl.io.formats.base import Format, Head, from_recording
from crl.io.formats.pose import describe, turn
from crl.io.formats.text import Line, Source, read_lines
from crl.io.notes import Notes
from crl.io.recording import Recording
from crl.io.table import Table
from crl.validation import Floats, check_positive

_CMU_RATE = 120.0  # The format states no rate, and most files come from the CMU database.
_SKELETON = re.compile(r"^:(bonedata|root|units)", re.IGNORECASE | re.MULTILINE)
_MOTION = re.compile(
    r"^\s*:(fully-specified|degrees|radians)|^\s*\d+\s*^\s*root\s", re.IGNORECASE | re.MULTILINE
)
_CHANNELS = ("tx", "ty", "tz", "rx", "ry", "rz", "l")


class Bone(NamedTuple):
    channels: list[str]
    axes: Floats  # [3, 3], in which its channels turn.
    span: Floats  # From its start to its end, at rest.


class Skeleton(NamedTuple):
    bones: dict[str, Bone]  # In the file's order, from "root".
    parents: dict[str, str]  # Each bone after its parent.

    def move(self, channels: Mapping[str, Floats], rate: float) -> Recording:
        """`channels` holds ``[time, channel]`` for each bone that has any, with angles in degrees."""
        root = channels["root"]
        turns, ends = {"root": self._turn("root", root)}, {"root": np.zeros((len(root), 3))}
        for name, parent in self.parents.items():
            turns[name] = turns[parent] @ self._turn(name, channels.get(name, root[:, :0]))
            ends[name] = ends[parent] + turns[name] @ self.bones[name].span
        moves = dict(zip(self.bones["root"].channels, root.T, strict=True))
        position = np.stack([moves.get(f"t{axis}", np.zeros(len(root))) for axis in "xyz"], 1)
        return describe({name: ends[name] for name in self.parents}, position, turns["root"], rate)

    def _turn(self, name: str, values: Floats) -> Floats:
        bone = self.bones[name]
        turning = [n for n, channel in enumerate(bone.channels) if channel[0] == "r"][::-1]
        return (
            bone.axes @ turn("".join(bone.channels[n][1] for n in turning), values[:, turning]) @ bone.axes.T
        )


def read_amc(path: Source, skeleton: Source | None = None, *, rate: float = _CMU_RATE) -> Recording:
    """Reads a motion as the positions of the bones' ends, without the root's position and heading.

    Parameters
    ----------
    path : path
    skeleton : path, optional
        The ASF file. For ``16_15.amc`` the default is ``16_15.asf`` or ``16.asf`` beside it, or else the
        only one there.
    rate : float
        Frames a second, which the format does not state. The default is that of the CMU database.
    """
    check_positive("rate", rate)
    body, channels = read_motion(path, skeleton)
    return body.move(channels, float(rate))


def read_motion(path: Source, skeleton: Source | None = None) -> tuple[Skeleton, dict[str, Floats]]:
    """The skeleton, and each bone's channels, with angles in degrees."""
    lines = read_lines(path)
    body = read_asf(skeleton or _find_skeleton(Path(path)))
    counts = {name: len(bone.channels) for name, bone in body.bones.items() if bone.channels}
    frames = _frames([line for line in lines if not line.words[0].startswith(":")], counts)
    if not frames:
        raise ValueError(f"{path} holds no frame. Is it an AMC file?")
    channels = {name: np.array([frame[name] for frame in frames]) for name in counts}
    if any(line.words[0].upper() == ":RADIANS" for line in lines):
        for name, values in channels.items():
            values[:, [channel[0] == "r" for channel in body.bones[name].channels]] *= 180 / np.pi
    return body, channels


def read_asf(path: Source) -> Skeleton:
    sections: dict[str, list[Line]] = {}
    section: list[Line] = []
    for line in read_lines(path):
        line = line._replace(words=[word.lower() for word in line.words])
        if line.words[0].startswith(":"):
            section = sections.setdefault(line.words[0][1:], [])
        else:
            section.append(line)
    for name in ("root", "bonedata", "hierarchy"):
        if not sections.get(name):
            raise ValueError(f"{path} has no :{name} section. Is it a whole ASF file?")
    unit = 180 / np.pi if any(line.words == ["angle", "rad"] for line in sections.get("units", [])) else 1.0
    root = _fields(sections["root"], "order")
    bones = {"root": Bone(_channels(root["order"]), np.eye(3), np.zeros(3))}
    for n, line in enumerate(sections["bonedata"]):
        if line.words == ["begin"]:
            rest = takewhile(lambda line: line.words != ["end"], sections["bonedata"][n:])
            fields = _fields(list(rest), "name", "direction", "length", "axis")
            bones[fields["name"].words[-1]] = _bone(fields, unit)
    parents = _parents(sections["hierarchy"], bones)
    if (loose := set(bones) - {"root", *parents}) or not parents:
        raise ValueError(f"{path}: the hierarchy leaves out {sorted(loose) or 'every bone'}. Is it cut off?")
    return Skeleton(bones, parents)


def _fields(lines: list[Line], *needed: str) -> dict[str, Line]:
    fields = {line.words[0]: line for line in lines}
    if missing := [name for name in needed if name not in fields]:
        raise lines[0].error(f"this block has no {missing[0]!r}.")
    return fields


def _channels(line: Line) -> list[str]:
    if not line.words[1:] or not set(line.words[1:]) <= set(_CHANNELS):
        raise line.error(f"expected channels among {', '.join(_CHANNELS)}.")
    return line.words[1:]


def _bone(fields: dict[str, Line], unit: float) -> Bone:
    *words, order = fields["axis"].words
    if sorted(order) != list("xyz"):
        raise fields["axis"].error("expected three angles and their order, such as XYZ.")
    angles = dict(zip("xyz", fields["axis"]._replace(words=words).numbers(3, skip=1), strict=True))
    axes = turn(order[::-1], unit * np.array([[angles[axis] for axis in order[::-1]]]))[0]
    span = np.array(fields["direction"].numbers(3, skip=1)) * fields["length"].numbers(1, skip=1)
    return Bone(_channels(fields["dof"]) if "dof" in fields else [], axes, span)


def _parents(lines: list[Line], bones: dict[str, Bone]) -> dict[str, str]:
    children: dict[str, list[str]] = {}
    placed = {"root"}
    for line in lines:
        if line.words not in (["begin"], ["end"]):
            if unknown := [name for name in line.words if name not in bones]:
                raise line.error(f"there is no bone {unknown[0][:40]!r}.")
            for child in line.words[1:]:
                if child in placed:
                    raise line.error(f"{child!r} already has a place in the hierarchy.")
                placed.add(child)
            children.setdefault(line.words[0], []).extend(line.words[1:])
    parents, queue = {}, ["root"]
    for parent in queue:
        parents.update(dict.fromkeys(children.get(parent, []), parent))
        queue.extend(children.get(parent, []))
    return parents


def _frames(lines: list[Line], counts: dict[str, int]) -> list[dict[str, list[float]]]:
    starts: list[Line] = []
    frames: list[dict[str, list[float]]] = []
    for line in lines:
        name = line.words[0].lower()
        if len(line.words) == 1 and name.isdecimal() and len(name) < 12:
            if starts and int(name) != int(starts[-1].words[0]) + 1:
                raise line.error(f"frame {name} follows frame {starts[-1].words[0]}. Split the file there.")
            starts.append(line)
            frames.append({})
        elif not frames:
            raise line.error("expected a frame's number. Is it an AMC file?")
        elif name not in counts:
            raise line.error(f"the skeleton has no moving bone {name[:40]!r}. Is it the right one?")
        elif name in frames[-1]:
            raise line.error(f"{name!r} comes twice in one frame.")
        else:
            frames[-1][name] = line.numbers(counts[name], skip=1)
    for start, frame in zip(starts, frames, strict=True):
        if missing := [name for name in counts if name not in frame]:
            raise start.error(f"this frame lacks {missing[0]!r}. Is the file cut off?")
    return frames


def _find_skeleton(motion: Path) -> Path:
    beside = {path.stem: path for path in motion.parent.iterdir() if path.suffix.lower() == ".asf"}
    for stem in (motion.stem, motion.stem.rpartition("_")[0], *(beside if len(beside) == 1 else ())):
        if stem in beside:
            return beside[stem]
    raise ValueError(f"Found no skeleton for {motion}. Put its ASF file beside it, or pass skeleton=.")


def _is_motion(head: Head) -> bool:
    return _MOTION.search(head.text) is not None


def is_skeleton(head: Head) -> bool:
    return _SKELETON.search(head.text) is not None


def _tables(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    skeleton, channels = read_motion(path)
    names = [bone for bone, values in channels.items() for _ in values.T]
    # A dropout shows in the angles, and no longer in the positions that are computed from them.
    flag_dropouts(path.stem, np.hstack(list(channels.values())), names, notes)
    yield from_recording(path, "", skeleton.move(channels, _CMU_RATE))


AMC = Format((".amc",), _is_motion, _tables)

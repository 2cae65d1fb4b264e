"""Acclaim motion capture: a skeleton (ASF) and its motions (AMC)."""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from crl.io.dropouts import flag_dropouts
from crl.io.formats.base import Format, Found, Head, from_recording
from crl.io.formats.pose import describe, turn
from crl.io.formats.text import Line, Source, read_lines
from crl.io.notes import Notes
from crl.io.recording import Recording
from crl.validation import Floats, check_positive

_CMU_RATE = 120.0  # Few files state a rate, and most come from the CMU database.
_SKELETON = re.compile(r"^[ \t]*:(bonedata|root|units)", re.IGNORECASE | re.MULTILINE)
_MOTION = re.compile(
    r"^\s*:(fully-specified|degrees|radians|samples-per-second)|^\s*\d+\s*^\s*root\s",
    re.IGNORECASE | re.MULTILINE,
)
_NAMED = re.compile(r"^(?:#!OML:ASF|:ASF-FILE)[ \t]+(.+)", re.IGNORECASE | re.MULTILINE)
_CHANNELS = ("tx", "ty", "tz", "rx", "ry", "rz", "l")


class Bone(NamedTuple):
    channels: list[str]
    axes: Floats  # [3, 3], in which its channels turn and move it.
    direction: Floats
    length: float

    def turn(self, values: Floats) -> Floats:
        turning = [n for n, channel in enumerate(self.channels) if channel[0] == "r"][::-1]
        rotation = turn("".join(self.channels[n][1] for n in turning), values[:, turning])
        return self.axes @ rotation @ self.axes.T

    def pick(self, values: Floats, *channels: str) -> Floats:
        """``[time, len(channels)]``, with zeros for those that it lacks."""
        own = dict(zip(self.channels, values.T, strict=True))
        return np.stack([own.get(channel, np.zeros(len(values))) for channel in channels], 1)


class Skeleton(NamedTuple):
    bones: dict[str, Bone]  # In the file's order, from "root".
    parents: dict[str, str]  # Each bone after its parent.
    position: Floats  # These two place the whole motion in the world.
    orientation: Floats
    radians: bool  # The unit of its angles, and of those of a motion that names none.

    def move(self, channels: Mapping[str, Floats], rate: float, up: str | None = None) -> Recording:
        """`channels` holds ``[time, channel]`` for each bone that has any, with angles in degrees."""
        root, frames = self.bones["root"], channels["root"]
        turns, ends = {"root": self.orientation @ root.turn(frames)}, {"root": np.zeros((len(frames), 3))}
        rest = {"root": np.zeros((1, 3))}
        for name, parent in self.parents.items():
            bone, values = self.bones[name], channels.get(name, frames[:, :0])
            turns[name] = turns[parent] @ bone.turn(values)
            # tx, ty and tz move the bone's start along its axes. l moves its end along the bone.
            shift = bone.pick(values, "tx", "ty", "tz") @ bone.axes.T
            stretch = bone.pick(values, "l") * bone.direction
            moved = (turns[parent] @ shift[..., None] + turns[name] @ stretch[..., None])[..., 0]
            ends[name] = ends[parent] + turns[name] @ (bone.length * bone.direction) + moved
            rest[name] = rest[parent] + self.orientation @ (bone.length * bone.direction)
        position = self.position + root.pick(frames, "tx", "ty", "tz") @ self.orientation.T
        del ends["root"], rest["root"]
        return describe(ends, rest, position, turns["root"], rate, up)


class Motion(NamedTuple):
    skeleton: Skeleton
    channels: dict[str, Floats]  # Each bone's, with angles in degrees.
    rate: float | None


def read_amc(
    path: Source, skeleton: Source | None = None, *, rate: float | None = None, up: str | None = None
) -> Recording:
    """Reads a motion as the positions of the bones' ends, without the root's position and heading.

    Parameters
    ----------
    path : path
    skeleton : path, optional
        The ASF file. For ``16_15.amc`` the default is ``16_15.asf`` or ``16.asf`` beside it, or else the one
        there that the motion names, or the only one there.
    rate : float, optional
        Frames a second. The default is the file's ``:SAMPLES-PER-SECOND``, or else the 120 of the CMU
        database.
    up : "y" or "z", optional
        The file's vertical axis. By default it is found from the legs and the floor.
    """
    if rate is not None:
        check_positive("rate", rate)
    motion = read_motion(path, skeleton)
    return motion.skeleton.move(motion.channels, float(rate or motion.rate or _CMU_RATE), up)


def read_motion(path: Source, skeleton: Source | None = None) -> Motion:
    lines = _lines(path)
    body = read_asf(skeleton or _find_skeleton(Path(path)))
    counts = {name: len(bone.channels) for name, bone in body.bones.items() if bone.channels}
    frames = _frames([line for line in lines if not line.words[0].startswith(":")], counts)
    if not frames:
        raise ValueError(f"{path} holds no frame. Is it an AMC file?")
    channels = {name: np.array([frame[name] for frame in frames]) for name in counts}
    header = {line.words[0].lower(): line for line in lines if line.words[0].startswith(":")}
    if ":radians" in header or (body.radians and ":degrees" not in header):
        for name, values in channels.items():
            values[:, [channel[0] == "r" for channel in body.bones[name].channels]] *= 180 / np.pi
    if (stated := header.get(":samples-per-second")) is None:
        return Motion(body, channels, None)
    if (rate := stated.numbers(1, skip=1)[0]) <= 0:
        raise stated.error("the rate must be positive.")
    return Motion(body, channels, rate)


def _lines(path: Source) -> list[Line]:
    """Commas and parentheses count as spaces, and a comment may end any line."""
    lines = read_lines(path, separators=",()")
    for line in lines:
        if "#" in (text := " ".join(line.words)):
            line.words[:] = text.partition("#")[0].split()
    return lines


def read_asf(path: Source) -> Skeleton:
    sections: dict[str, list[Line]] = {}
    section: list[Line] = []
    for line in _lines(path):
        line = line._replace(words=[word.lower() for word in line.words])
        if line.words[0].startswith(":"):
            section = sections.setdefault(line.words[0][1:], [])
        else:
            section.append(line)
    for name in ("root", "bonedata", "hierarchy"):
        if not sections.get(name):
            raise ValueError(f"{path} has no :{name} section. Is it a whole ASF file?")
    angle = _fields(sections.get("units", [])).get("angle")
    if angle is not None and not angle.words[-1].startswith(("deg", "rad")):
        raise angle.error("expected deg or rad.")
    radians = angle is not None and angle.words[-1].startswith("rad")
    root = _fields(sections["root"], "order")
    bones = {"root": Bone(_channels(root["order"]), np.eye(3), np.zeros(3), 0)}
    for n, line in enumerate(sections["bonedata"]):
        if line.words == ["begin"]:
            rest = takewhile(lambda line: line.words != ["end"], sections["bonedata"][n:])
            fields = _fields(list(rest), "name", "direction", "length", "axis")
            bones[fields["name"].words[-1]] = _bone(fields, radians)
    parents = _parents(sections["hierarchy"], bones)
    if (loose := set(bones) - {"root", *parents}) or not parents:
        raise ValueError(f"{path}: the hierarchy leaves out {sorted(loose) or 'every bone'}. Is it cut off?")
    position, angles = (
        root[n].numbers(3, skip=1) if n in root else [0.0] * 3 for n in ("position", "orientation")
    )
    orientation = _axes(angles, root.get("axis") if any(angles) else None, radians)
    return Skeleton(bones, parents, np.array(position), orientation, radians)


def _fields(lines: list[Line], *needed: str) -> dict[str, Line]:
    fields = {line.words[0]: line for line in lines}
    if missing := [name for name in needed if name not in fields]:
        raise lines[0].error(f"this block has no {missing[0]!r}.")
    return fields


def _channels(line: Line) -> list[str]:
    if not line.words[1:] or not set(line.words[1:]) <= set(_CHANNELS):
        raise line.error(f"expected channels among {', '.join(_CHANNELS)}.")
    return line.words[1:]


def _bone(fields: dict[str, Line], radians: bool) -> Bone:
    axis = fields["axis"]
    axes = _axes(axis._replace(words=axis.words[:-1]).numbers(3, skip=1), axis, radians)
    direction, (length,) = fields["direction"].numbers(3, skip=1), fields["length"].numbers(1, skip=1)
    return Bone(_channels(fields["dof"]) if "dof" in fields else [], axes, np.array(direction), length)


def _axes(angles: list[float], axis: Line | None, radians: bool) -> Floats:
    """The angles are about x, y and z. The line's last word is the order in which they apply."""
    order = "xyz" if axis is None else axis.words[-1]
    if axis is not None and sorted(order) != list("xyz"):
        raise axis.error("expected the order of three angles, such as XYZ.")
    ordered = np.array([[angles["xyz".index(name)] for name in order[::-1]]])
    return turn(order[::-1], np.degrees(ordered) if radians else ordered)[0]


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
    named = [PureWindowsPath(name.strip()).stem for name in _NAMED.findall(Head(motion).text)]
    for stem in (motion.stem, motion.stem.rpartition("_")[0], *named, *(beside if len(beside) == 1 else ())):
        if stem in beside:
            return beside[stem]
    raise ValueError(f"Found no skeleton for {motion}. Put its ASF file beside it, or pass skeleton=.")


def _is_motion(head: Head) -> bool:
    return _MOTION.search(head.text) is not None


def is_skeleton(head: Head) -> bool:
    return _SKELETON.search(head.text) is not None


def _tables(path: Path, key: str | None, notes: Notes) -> Iterator[Found]:
    skeleton, channels, rate = read_motion(path)
    names = [bone for bone, values in channels.items() for _ in values.T]
    # A dropout shows in the angles, and no longer in the positions that are computed from them.
    flag_dropouts(path.stem, np.hstack(list(channels.values())), names, notes)
    yield lambda layout: from_recording(
        path, "", skeleton.move(channels, rate or _CMU_RATE, layout.up), states_rate=rate is not None
    )


AMC = Format((".amc",), _is_motion, _tables)

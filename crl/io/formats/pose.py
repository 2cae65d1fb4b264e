"""Turns a skeleton's joint angles into features that are continuous, and free of place and heading.

Euler angles jump where the pose does not, so the features are the joints' positions instead.
"""

import re
from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation

from crl.io.recording import Recording
from crl.validation import Floats


def turn(axes: str, degrees: Floats) -> Floats:
    """The product of rotations about `axes`, left to right: ``[time, len(axes)]`` to ``[time, 3, 3]``."""
    result = np.tile(np.eye(3), (len(degrees), 1, 1))
    for axis, angles in zip(axes, degrees.T, strict=True):
        result = result @ Rotation.from_euler(axis, angles[:, None], degrees=True).as_matrix()
    return result


def describe(joints: Mapping[str, Floats], root: Floats, orientation: Floats, rate: float) -> Recording:
    """`joints` are relative to the root, nearest first, and y is up."""
    positions = np.stack(list(joints.values()), 1)
    across = _across(joints, orientation)
    heading = np.arctan2(-across[:, 2], across[:, 0])
    facing = positions @ Rotation.from_euler("y", heading[:, None]).as_matrix()
    columns = tuple(f"{name}.{axis}" for name in joints for axis in ("left", "up", "forward"))
    return Recording(facing.reshape(len(root), -1), columns, rate, root)


def _across(joints: Mapping[str, Floats], orientation: Floats) -> Floats:
    """From right to left, between the first pair of mirrored joints. Without any, the root's x axis."""
    named = {name.lower(): position for name, position in joints.items()}
    for name, left in named.items():
        mirrored = (
            name.replace("left", "right") if "left" in name else re.sub(r"(^|_|:)l|(?<=[._])l$", r"\1r", name)
        )
        if mirrored != name and mirrored in named:
            across = left - named[mirrored]
            if (np.hypot(across[:, 0], across[:, 2]) > 0).all():
                return across
    return orientation[:, :, 0]

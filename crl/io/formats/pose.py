"""Turns a skeleton's joint angles into features that are continuous, and free of place and heading.

Euler angles jump where the pose does not, so the features are the joints' positions instead.
"""

import re
from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation

from crl.io.recording import Recording
from crl.validation import Floats, check_choice

Joints = Mapping[str, Floats]  # Each one's position, ``[time, 3]``.

_Z_TO_Y = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_LEG = re.compile("leg|thigh|femur|knee|shin|calf|tibia|ankle|foot|toe", re.IGNORECASE)
_NEAR_THE_FLOOR = 0.15  # As a share of the distance from the root to the farthest joint.


def turn(axes: str, degrees: Floats) -> Floats:
    """The product of rotations about `axes`, left to right: ``[time, len(axes)]`` to ``[time, 3, 3]``."""
    result = np.tile(np.eye(3), (len(degrees), 1, 1))
    for axis, angles in zip(axes, degrees.T, strict=True):
        result = result @ Rotation.from_euler(axis, angles[:, None], degrees=True).as_matrix()
    return result


def describe(
    joints: Joints, rest: Joints, root: Floats, orientation: Floats, rate: float, up: str | None
) -> Recording:
    """`joints` are relative to the root, nearest first. `rest` holds them with every angle at zero."""
    if up is not None:
        check_choice("up", up, ("y", "z"))
    up = up or ("z" if _z_is_up(joints, rest, root) else "y")
    if up == "z":
        joints = {name: position @ _Z_TO_Y.T for name, position in joints.items()}
        orientation = _Z_TO_Y @ orientation
    positions = np.stack(list(joints.values()), 1)
    across = _across(joints, orientation)
    heading = np.arctan2(-across[:, 2], across[:, 0])
    facing = positions @ Rotation.from_euler("y", heading[:, None]).as_matrix()
    columns = tuple(f"{name}.{axis}" for name in joints for axis in ("left", "up", "forward"))
    return Recording(facing.reshape(len(root), -1), columns, rate, root, up)


def _z_is_up(joints: Joints, rest: Joints, root: Floats) -> bool:
    """No format says which axis is up. It is y, unless two of three signs speak for z.

    The signs are the way that the legs point at rest, the same in the motion, and a floor at zero. None
    serves alone: some skeletons have no natural pose at rest, people lie down, and roots may stay in place.
    """
    legs = [name for name in joints if _LEG.search(name)]
    along_z = sum(
        np.abs([pose[name] for name in legs or pose]).mean((0, 1)).argmax() == 2 for pose in (rest, joints)
    )
    positions = np.stack(list(joints.values()), 1)
    near = _NEAR_THE_FLOOR * np.linalg.norm(positions, axis=2).max()
    lowest = np.median(np.abs(root + positions.min(1).clip(max=0)), 0)
    _, floor_y, floor_z = (lowest < near) & (np.median(root, 0) > lowest)
    if floor_y != floor_z:
        return bool(floor_z and along_z)
    return along_z == 2 and bool(legs or floor_z)


def _across(joints: Joints, orientation: Floats) -> Floats:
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

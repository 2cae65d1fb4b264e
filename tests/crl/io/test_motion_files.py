"""BVH and Acclaim files, in the variants that their definitions allow."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from crl.cli import app
from crl.io import read, read_amc, read_bvh
from tests.crl.io.samples import AMC, ASF, BVH, POSES


@pytest.fixture
def amc(tmp_path):
    def amc(skeleton=ASF, motion=AMC, **options):
        (tmp_path / "1.asf").write_text(skeleton)
        (tmp_path / "1_01.amc").write_text(motion)
        return read_amc(tmp_path / "1_01.amc", **options)

    return amc


def test_angles_are_in_the_skeletons_unit_unless_the_motion_names_one(amc):
    skeleton = ASF.replace("deg", "rad").replace("0 90 0", f"0 {np.pi / 2} 0")
    for motion in (AMC, AMC.replace(":DEGREES", "").replace("-90", str(-np.pi / 2))):
        np.testing.assert_allclose(amc(skeleton, motion).values, POSES, atol=1e-12)


def test_bones_move_along_their_axes_and_stretch(amc):
    motion = AMC.replace("lleg 0 0", "lleg 3 0 0").replace("lleg 0 -90", "lleg 0 -90 0.5")
    legs = amc(ASF.replace("dof rx rz", "dof tx rz l"), motion).values[:, 6:]
    np.testing.assert_allclose(legs, [[1, -2, -3], [1, 0, 2.5]], atol=1e-12)


def test_the_root_places_the_whole_motion(amc):
    recording = amc(ASF.replace(":bonedata", "axis xyz\nposition 7 0 0\norientation 0 90 0\n:bonedata"))
    np.testing.assert_allclose(recording.position, [[7, 9, 0], [11, 9, -3]], atol=1e-12)
    np.testing.assert_allclose(recording.values, POSES, atol=1e-12)


def test_comments_commas_and_parentheses(amc):
    skeleton = ASF.replace("direction 0 -1 0", "direction (0, -1, 0) # down")
    np.testing.assert_allclose(amc(skeleton, AMC.replace("-90", "-90 #up")).values, POSES, atol=1e-12)


def test_a_stated_rate(amc, tmp_path):
    frames = "".join(f"{n}\nroot 0 9 0 0 0 0\nlleg {n % 3}1 {n % 2}1\n" for n in range(1, 21))
    motion = ":SAMPLES-PER-SECOND 60\n" + frames
    assert (amc(motion=motion).rate, amc(motion=motion, rate=50).rate) == (60, 50)
    assert read(tmp_path / "1_01.amc", file_rate=25).rate == 60
    with pytest.raises(ValueError, match="line 1: the rate must be positive"):
        amc(motion=motion.replace("60", "0"))


def test_a_motion_names_its_skeleton(tmp_path):
    for name, text in {
        "ann b.asf": ASF,
        "bo.asf": "",
        "walk.amc": "#!OML:ASF F:\\lab\\ann b.ASF\n" + AMC,
    }.items():
        (tmp_path / name).write_text(text)
    np.testing.assert_allclose(read_amc(tmp_path / "walk.amc").values, POSES, atol=1e-12)


def body(path, up, pose=(2, 0, 0), height=8, rest=None):
    """Two legs, which swing while the body turns on the spot. `rest` is the up of the offsets alone."""
    turn = {"y": Rotation.identity(), "z": Rotation.from_euler("x", 90, degrees=True)}
    world, own = turn[up], turn[rest or up]

    def words(numbers):
        return " ".join(f"{x:.12f}" for x in numbers)

    def angles(rotation):
        return rotation.as_euler("ZXY", degrees=True)

    turning = "Zrotation Xrotation Yrotation"
    lines = ["HIERARCHY", f"ROOT Hips {{ OFFSET 0 0 0 CHANNELS 6 Xposition Yposition Zposition {turning}"]
    for name, x in (("LeftLeg", 1), ("RightLeg", -1)):
        end = f"End Site {{OFFSET {words(own.apply([0, -8, 0]))}}}"
        lines.append(f"JOINT {name} {{ OFFSET {x} 0 0 CHANNELS 3 {turning} {end} }} # a leg")
    lines += ["}", "MOTION", "Frames: 12", "Frame Time: 0.1"]
    for n in range(12):
        root = Rotation.from_euler("y", 3 * n + 1, degrees=True) * Rotation.from_euler(
            "xyz", pose, degrees=True
        )
        swing = 20 * np.sin(2 * n)
        place = world.apply([30, height, 40]) * bool(height)
        lines.append(words([*place, *angles(world * root * own.inv()), 0, swing, 0, 0, -swing, 0]))
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    "options", [{}, {"height": 0}, {"rest": "y"}, {"pose": (85, 0, 0), "height": 1.5}], ids=str
)
def test_z_up_gives_the_poses_of_y_up(options, tmp_path):
    path = body(tmp_path / "y.bvh", "y", **options)
    expected = read_bvh(path, up="y").values
    np.testing.assert_array_equal(read_bvh(path).values, expected)
    np.testing.assert_allclose(read_bvh(body(tmp_path / "z.bvh", "z", **options)).values, expected, atol=1e-9)


@pytest.mark.parametrize(
    "start", ["# exported\n", "// a, 1\n\n", "Take 3, by Ann\n", "# 1 2 3\n" * 2000], ids=len
)
def test_text_before_the_hierarchy(start, tmp_path):
    path = body(tmp_path / "a.bvh", "y")
    expected = read(path)
    path.write_text(start + path.read_text())
    assert read(path).columns == expected.columns
    np.testing.assert_array_equal(read(path).X, expected.X)


def test_the_plan_holds_the_vertical_axis_and_an_option_overrides_it(amc, tmp_path):
    path = body(tmp_path / "z.bvh", "z")
    assert "The vertical axis is z." in read(path).explain()
    forced, expected = read(path, up="y"), read_bvh(path, up="y")
    places = [expected.columns.index(name) for name in forced.columns]
    np.testing.assert_array_equal(forced.X[0], expected.values[:, places])
    np.testing.assert_array_equal(read(path, like=forced).X, forced.X)
    amc(motion="".join(f"{n}\nroot 0 9 0 0 0 0\nlleg {n % 3}1 {n % 2}1\n" for n in range(1, 21)))
    printed = CliRunner().invoke(app, ["inspect", str(tmp_path / "1_01.amc"), "--up", "z"]).output
    assert "The vertical axis is z." in printed


def test_up_is_checked(tmp_path):
    (tmp_path / "a.bvh").write_text(BVH)
    with pytest.raises(ValueError, match="up must be one of"):
        read_bvh(tmp_path / "a.bvh", up="x")


def test_a_joints_name_may_hold_a_keyword(tmp_path):
    (tmp_path / "a.bvh").write_text(BVH.replace("RightHip", "Tail End"))
    assert "Tail End.up" in read_bvh(tmp_path / "a.bvh").columns


@pytest.mark.parametrize(("title", "spelling", "end"), [("Crossroads 3\n", "{}", ","), ("", "{:.6e}", "")])
def test_tracks_that_another_program_has_saved_again(title, spelling, end, tmp_path):
    boxes = [(n, 1, n * n, 3 * n * n, 20, 10, 1, 1, 1) for n in range(1, 14)]
    lines = (",".join(map(spelling.format, box)) + end + "\n" for box in boxes)
    (path := tmp_path / "a.txt").write_text(title + "".join(lines))
    np.testing.assert_allclose(read(path).X[0][1:-1], np.outer(range(2, 13), [60, 180]))

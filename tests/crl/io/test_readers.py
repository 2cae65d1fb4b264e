import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crl.io import read_amc, read_bvh, read_uavdt
from tests.crl.io.samples import AMC, ASF, BVH, POSES, TRACKS

FILES = {"1.asf": ASF, "1_01.amc": AMC, "a.bvh": BVH, "a.txt": TRACKS}


def read(folder, name, text=None, encoding="utf-8"):
    for other, original in FILES.items():
        (folder / other).write_bytes(
            (text if other == name and text is not None else original).encode(encoding)
        )
    if name == "a.txt":
        return read_uavdt(folder / name)
    return read_bvh(folder / name) if name == "a.bvh" else read_amc(folder / "1_01.amc")


@pytest.mark.parametrize(("name", "rate"), [("1_01.amc", 120), ("a.bvh", 30)])
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\r")])
def test_poses_without_place_or_heading(tmp_path, name, rate, encoding, end):
    recording = read(tmp_path, name, FILES[name].replace("\n", end), encoding)
    np.testing.assert_allclose(recording.values, POSES, atol=1e-12)
    assert recording.position.tolist() == [[0, 9, 0], [3, 9, 4]]
    assert (recording.rate, len(recording.columns)) == (rate, 9)


def test_a_flip_of_euler_angles_is_no_jump(tmp_path):
    plain, flipped = (BVH.replace("0 -90 0", angles) for angles in ("20 -80 10", "200 260 190"))
    np.testing.assert_allclose(
        *(read(tmp_path, "a.bvh", text).values for text in (plain, flipped)), atol=1e-12
    )


def test_radians(tmp_path):
    text = AMC.replace("DEGREES", "RADIANS").replace("-90", str(-np.pi / 2))
    np.testing.assert_allclose(read(tmp_path, "1_01.amc", text).values, POSES, atol=1e-12)


@pytest.mark.parametrize("text", [TRACKS, TRACKS.replace(",", ";"), TRACKS.replace(",7,", ',"7",')])
def test_tracks_bridge_short_gaps_and_end_at_long_ones(tmp_path, text):
    tracks = read(tmp_path, "a.txt", text)
    assert list(tracks) == [7]
    assert tracks[7].position.tolist() == [[2, 1], [3, 1], [4, 1], [5, 1]]
    np.testing.assert_allclose(tracks[7].values, [[30, 0]] * 4)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("1_01.amc", "lleg 0 -90\n", "", r"1_01.amc, line 6: this frame lacks 'lleg'"),
        ("1_01.amc", "-90", "nan", "line 8: 'nan' is not a usable number"),
        ("1_01.amc", "lleg 0 0", "tail 0 0", "no moving bone 'tail'"),
        ("1_01.amc", "\n2\n", "\n5\n", "frame 5 follows frame 1"),
        ("1.asf", "lhip lleg", "lleg lleg", "leaves out"),
        ("1.asf", "lhip lleg", "lhip root", "already has a place"),
        ("1.asf", "length 2", "", "has no 'length'"),
        ("a.bvh", "Frames: 2", "Frames: 3", "announces 3 frames, and 2 follow"),
        ("a.bvh", "0 -90 0", "0", "line 23: expected 9 numbers, but found 7"),
        ("a.bvh", "0.0333333", "0", "must be positive"),
        ("a.bvh", "HIERARCHY", "\0", "not a text file"),
        ("a.txt", "4,7,3", "2,7,3", "already has another box"),
        ("a.txt", "2,7,1", "#N/A,7,1", "line 2: '#N/A' is not a usable number"),
        ("a.txt", TRACKS, " \n", "is empty"),
    ],
)
def test_damage_is_named(tmp_path, name, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, FILES[name].replace(old, new))


def test_a_missing_skeleton_is_named(tmp_path):
    (tmp_path / "a.amc").write_text(AMC)
    with pytest.raises(ValueError, match="pass skeleton="):
        read_amc(tmp_path / "a.amc")


@settings(max_examples=250)
@given(
    st.sampled_from(list(FILES)),
    st.integers(0, 600),
    st.integers(0, 30),
    st.text("01 \n{}:.,-ex", max_size=3),
)
def test_any_edit_gives_finite_values_or_names_the_file(tmp_path, name, start, length, patch):
    start %= len(FILES[name])
    try:
        result = read(tmp_path, name, FILES[name][:start] + patch + FILES[name][start + length :])
        sound = all(np.isfinite(r.values).all() for r in (result.values() if name == "a.txt" else [result]))
    except ValueError as error:
        sound = str(tmp_path) in str(error)
    assert sound


@pytest.mark.parametrize("name", ["accad/Male1_C02_RunToStand.bvh", "cmu-mocap/127_37.amc"])
def test_real_runs_are_smooth_and_upright(recordings, name):
    recording = (read_bvh if name.endswith("bvh") else read_amc)(recordings / name)
    columns = {
        name.lower(): column for name, column in zip(recording.columns, recording.values.T, strict=True)
    }
    height = np.ptp(recording.values[0, 1::3])
    assert np.abs(np.diff(recording.values, axis=0)).max() * recording.rate < 6 * height
    assert columns["head.up"][0] == pytest.approx(0.4 * height, rel=0.3)
    assert columns["leftfoot.left" if name.endswith("bvh") else "lfoot.left"].mean() > 0

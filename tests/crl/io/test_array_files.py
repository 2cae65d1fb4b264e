"""NPZ, HDF5 and MAT files: which arrays are read, what describes them, and what is counted as left out."""

import errno
import zipfile
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from crl.io import read
from crl.io.formats import FORMATS, mat
from crl.io.formats.base import Head
from crl.io.notes import Notes
from crl.io.table import Table

TIME = np.arange(30) / 10
X = np.random.default_rng(0).normal(size=(3, 30, 2))


def tables(path, key=None):
    """Each table's part, names, numbers and rate, and what was left out."""
    reader, notes = next(each for each in FORMATS if each.recognises(Head(path))), Notes()
    found = [each for each in reader.read(path, key, notes) if isinstance(each, Table)]
    return (
        [(each.part, list(each.names), np.stack(each.columns, 1).tolist(), each.rate) for each in found],
        sorted(note.subject for note in notes),
    )


def table(values, part="", names=None, rate=None):
    values = np.reshape(values, (len(values), -1))
    return part, names or [f"column_{n}" for n in range(values.shape[1])], values.tolist(), rate


def save_7(path, variables):
    """A list is a cell array, a dictionary a struct, and a tuple of dictionaries a struct array."""

    def convert(value):
        if isinstance(value, dict):
            return {name: convert(each) for name, each in value.items()}
        if isinstance(value, list):
            return np.fromiter(map(convert, value), object)
        if isinstance(value, tuple):
            return np.array(
                [tuple(convert(each).values()) for each in value], [(n, object) for n in value[0]]
            )
        return value

    scipy.io.savemat(path, convert(variables))


def save_73(path, variables):
    def references(cells):
        return np.array([[put(refs, str(len(refs)), cell).ref] for cell in cells], h5py.ref_dtype)

    def put(group, name, value):
        if isinstance(value, dict | tuple):
            node, kind = group.create_group(name), "struct"
            for field in value if isinstance(value, dict) else ():
                put(node, field, value[field])
            for field in value[0] if isinstance(value, tuple) else ():
                node[field] = references([each[field] for each in value])
        elif isinstance(value, list):
            node, kind = group.create_dataset(name, (len(value), 1), h5py.ref_dtype), "cell"
            node[...] = references(value)
        elif isinstance(value, str):
            codes = np.frombuffer(value.encode("utf-16-le"), "<u2")
            node, kind = group.create_dataset(name, data=codes[:, None]), "char"
        elif scipy.sparse.issparse(value):
            node, kind = group.create_group(name), "double"
            node.update({"data": value.data, "ir": value.indices, "jc": value.indptr})
            node.attrs["MATLAB_sparse"] = value.shape[0]
        elif np.size(value) == 0:
            node, kind = group.create_dataset(name, data=np.array(value.shape, "u8")), "double"
            node.attrs["MATLAB_empty"] = 1
        else:
            node, kind = group.create_dataset(name, data=np.atleast_2d(value).T), "double"
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        refs = file.create_group("#refs#")
        for name, value in variables.items():
            put(file, name, value)


TRIALS = [X[0], X[1, :20], X[2, :10]]
MATLAB = {
    "vectors and text": (
        {"a": X[0, :, 0], "b": X[0, :, 1:], "note": "walking", "nothing": np.zeros((0, 3))},
        [table(X[0], names=["a", "b"])],
        ["note", "nothing"],
    ),
    "names": ({"x": X[0], "names": ["größe", "y"]}, [table(X[0], names=["größe", "y"])], []),
    "a cell of vectors": (
        {"trials": list(X[..., 0])},
        [table(x, f"trials/{n}") for n, x in enumerate(X[..., 0], 1)],
        [],
    ),
    "a cell in a struct": (
        {"s": {"data": TRIALS, "fs": 10.0, "gains": np.eye(2)}},
        [table(x, f"s/data/{n}", rate=10) for n, x in enumerate(TRIALS, 1)],
        ["s/gains"],
    ),
    "a cell with gaps, and a number for each trial": (
        {"trials": [X[0], np.zeros((0, 0)), X[2], "lost"], "mass": np.array([1.0, 2.0])},
        [table(X[0], "trials/1"), table(X[2], "trials/3")],
        ["mass", "trials/2", "trials/4"],
    ),
    "cells in cells": (
        {"people": [[X[0], X[1]], [X[2]]]},
        [table(x, f"people/{n}") for n, x in zip(["1/1", "1/2", "2/1"], X, strict=True)],
        [],
    ),
    "channels in rows, with a cell of times": (
        {"trial": [x.T for x in TRIALS], "time": [TIME[: len(x)] for x in TRIALS]},
        [
            table(np.c_[x, TIME[: len(x)]], f"trial/{n}", ["column_0", "column_1", "time"])
            for n, x in enumerate(TRIALS, 1)
        ],
        [],
    ),
    "a struct array": (
        {"runs": tuple({"data": x, "fs": float(len(x))} for x in TRIALS)},
        [table(x, f"runs/{n}", rate=len(x)) for n, x in enumerate(TRIALS, 1)],
        [],
    ),
    "trials on the first axis": ({"x": X}, [table(X.reshape(90, 2))], []),
    "sparse": ({"x": scipy.sparse.csc_array(X[0].clip(0))}, [table(X[0].clip(0))], []),
}


@pytest.mark.parametrize("save", [save_7, save_73])
@pytest.mark.parametrize("name", MATLAB)
def test_matlab(name, save, tmp_path):
    variables, *expected = MATLAB[name]
    save(tmp_path / "a.mat", variables)
    assert tables(tmp_path / "a.mat") == tuple(expected)


@pytest.mark.parametrize("save", [save_7, save_73])
def test_array_names_a_field_a_struct_or_a_cell(save, tmp_path):
    save(path := tmp_path / "a.mat", {"s": {"pos": X[0], "fs": 5.0}, "c": [X[1, :, 0], X[2, :, 0]]})
    with pytest.raises(ValueError, match="--array"):
        tables(path)
    for key in ("s", "pos", "s.pos", "/s/pos"):
        assert tables(path, key) == ([table(X[0], rate=5)], ["c"])
    assert tables(path, "c/2") == ([table(X[2, :, 0])], ["c/1", "s/fs", "s/pos"])


@pytest.mark.parametrize("name", ["testhdf5_7.4_GLNX86", "testdouble_7.4_GLNX86", "testdouble_4.2c_SOL2"])
def test_files_that_matlab_wrote(name):
    if not (path := Path(scipy.io.__file__).parent / f"matlab/tests/data/{name}.mat").exists():
        pytest.skip("this build of SciPy has no test data")
    np.testing.assert_allclose(read(path).X[0][:, 0], np.arange(9) * np.pi / 4)


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_matlab_objects(version, tmp_path, monkeypatch):
    matio = pytest.importorskip("matio")
    frame = pd.DataFrame({"time": TIME, "x": X[0, :, 0]})
    matio.save_to_mat(path := tmp_path / "a.mat", {"T": frame}, version)
    assert tables(path) == ([table(frame.to_numpy(), names=["time", "x"])], [])
    monkeypatch.setattr(mat, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install mat-io"):
        tables(path)
    matio.save_to_mat(path, {"log": frame, "x": X[0]}, version)
    found, (left,) = tables(path)
    assert found == [table(X[0])]
    assert "pip install mat-io" in left


@pytest.fixture
def hdf5(tmp_path):
    def save(contents, attributes=(), **options):
        with h5py.File(tmp_path / "a.h5", "w", **options) as file:
            file.update(contents)
            for name in attributes:
                file[name].attrs.update(attributes[name])
        return tmp_path / "a.h5"

    return save


def test_attributes_belong_to_their_dataset_or_group(hdf5):
    attributes = {"/": {"Fs": 5, "columns": ["p", "q"]}, "g": {"rate": "7"}}
    attributes |= {"g/x1": {"rate": 9, "names": ["b", "a"]}, "g/video": {"rate": 30}}
    path = hdf5({"g/x1": X[0], "g/x2": X[1], "h/x1": X[2], "g/video": np.arange(4)}, attributes)
    assert tables(path) == (
        [
            table(X[0], "g/x1", ["b", "a"], 9),
            table(X[1], "g/x2", ["p", "q"], 7),
            table(X[2], "h", ["p", "q"], 5),
        ],
        ["g/video"],
    )


def test_vectors_share_a_rate_or_are_refused(hdf5):
    vectors = {"a": X[0, :, 0], "rate": X[0, :, 1]}
    assert tables(hdf5(vectors, {"a": {"fs": 4}})) == ([table(X[0], names=["a", "rate"], rate=4)], [])
    with pytest.raises(ValueError, match="different rates"):
        tables(hdf5(vectors, {"a": {"fs": 4}, "rate": {"fs": 8}}))


def test_units_of_time_and_packed_numbers(hdf5):
    assert read(hdf5({"x": X[0], "t": 1000 * TIME}, {"t": {"units": np.bytes_("ms")}}), rate=10).X[
        0
    ].shape == (30, 2)
    packing = {"scale_factor": 0.5, "add_offset": 1, "_FillValue": -7}
    ((_, _, values, _),), _ = tables(hdf5({"x": np.array([2, -7, 4], "i2")}, {"x": packing}))
    np.testing.assert_array_equal(values, [[2], [np.nan], [3]])


def test_links_share_times_and_never_repeat_a_recording(hdf5):
    links = {
        "b/time": h5py.SoftLink("/a/time"),
        "last": h5py.SoftLink("b"),
        "far": h5py.ExternalLink("b.h5", "x"),
    }
    found, left = tables(hdf5({"a/x": X[0, :, 0], "a/time": TIME, "b/x": X[1, :, 0], **links}))
    assert [(part, dict(zip(names, rows[1], strict=True))) for part, names, rows, _ in found] == [
        ("a", {"time": 0.1, "x": X[0, 1, 0]}),
        ("b", {"time": 0.1, "x": X[1, 1, 0]}),
    ]
    assert left == ["far"]


def test_records_with_text_and_vectors(hdf5):
    records = np.array(
        [(name, x) for name, trial in zip("ab", X, strict=False) for x in trial],
        [("trial", "S2"), ("pos", float, 2)],
    )
    data = read(hdf5({"log": records}))
    assert (data.columns, data.groups) == (("pos_0", "pos_1"), ["a:a", "a:b"])
    np.testing.assert_array_equal(data.X, X[:2])


@pytest.mark.parametrize("size", [512, 1024, 2**15])
def test_a_user_block_of_text(size, hdf5):
    with (path := hdf5({"x": X[0]}, userblock_size=size)).open("r+b") as file:
        file.write(b"1,2\n" * (size // 4))
    assert tables(path) == ([table(X[0])], [])


def test_an_unknown_compression_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (30, 2), "f8", compression=32123, allow_unknown_filter=True)
    with pytest.raises(ValueError, match="compressed with 32123"):
        tables(tmp_path / "a.h5")


@settings(max_examples=60)
@given(
    st.dictionaries(
        st.sampled_from(
            [folder + name for folder in ("", "a/", "b/") for name in ("data", "x", "y", "t", "fs")]
        ),
        st.sampled_from([(), (2,), (30,), (30,), (30, 2), (30, 2), (2, 30, 2)]),
        min_size=1,
        max_size=4,
    )
)
def test_every_array_is_read_or_counted(tmp_path_factory, shapes):
    np.savez(
        path := tmp_path_factory.mktemp("npz") / "a.npz",
        **{name: np.full(shape, n) for n, (name, shape) in enumerate(shapes.items(), 1)},
    )
    refusal, found, left = "--array", [], list(shapes)
    try:
        found, left = tables(path)
    except ValueError as error:
        refusal = str(error)
    assert "--array" in refusal or "has no array" in refusal
    seen = {number for _, _, rows, rate in found for number in (rate, *np.ravel(rows))}
    assert left == sorted(name for n, name in enumerate(shapes, 1) if n not in seen) or not found


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (10**9, 3)}, "more than 200,000,000"),
        ({"x": (3, 10**6)}, "1,000,000 columns"),
        ({"x": (10**7, 30, 3)}, "more than 200,000,000"),
        ({"x": (10**9,), "y": (10**9,)}, "more than 200,000,000"),
        ({"x": (30, 2), "inputs": (30, 10**8)}, "100,000,002 columns"),
    ],
)
def test_an_npz_is_refused_from_its_headers(shapes, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, shape in shapes.items():
            with archive.open(f"{name}.npy", "w") as file:  # Unpacking would find it cut off.
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "|u1", "fortran_order": False, "shape": shape}
                )
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.npz")


def test_a_large_array_that_is_left_out_is_not_unpacked(tmp_path):
    save_73(path := tmp_path / "a.mat", {"data": X[0]})
    with h5py.File(path, "a") as file:
        file.create_dataset("video", (10**4,) * 3, "f8", chunks=True).attrs["MATLAB_class"] = np.bytes_(
            "double"
        )
    assert tables(path) == ([table(X[0])], ["video"])
    with pytest.raises(ValueError, match="columns, of at most"):
        tables(path, "video")


def test_numbers_that_spell_the_type_of_objects(tmp_path):
    np.save(tmp_path / "a.npy", values := np.frombuffer(b"'|O" * 10, "u1"))
    assert tables(tmp_path / "a.npy") == ([table(values)], [])


@pytest.mark.parametrize("options", [{}, {"rate": 50}])
def test_many_trials_are_refused_from_their_shapes(options, tmp_path, monkeypatch):
    monkeypatch.setattr("crl.io.formats.hdf5._read", lambda *_: pytest.fail("It was unpacked."))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["rate"] = 100
        for n in range(5):
            file.create_dataset(f"{n}/x", (10**4, 5000, 2), "f4", chunks=(1, 5000, 2))
    with pytest.raises(ValueError, match="more than 200,000,000 numbers"):
        read(tmp_path / "a.h5", **options)


def test_the_limit_counts_numbers_at_the_runs_rate(hdf5, monkeypatch):
    monkeypatch.setattr("crl.io.formats.arrays.MOST_NUMBERS", X.size // 2)
    assert np.shape(read(hdf5({"x": X, "rate": 10}), rate=5).X) == (3, 15, 2)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "")], ids=repr)
def test_out_of_memory_is_no_damage(error, hdf5, monkeypatch):
    monkeypatch.setattr("crl.io.formats.hdf5._read", Mock(side_effect=error))
    with pytest.raises(MemoryError, match=r"Out of memory while reading .*a\.h5"):
        read(hdf5({"x": X}))


@pytest.mark.parametrize("packed", [False, True])
def test_what_cells_hold_is_sized_before_it_is_unpacked(packed, tmp_path, monkeypatch):
    cells = np.empty(2, object)
    cells[:] = [{"data": X[0]}, {"data": X[1]}]
    scipy.io.savemat(path := tmp_path / "a.mat", {"gain": 2, "trials": cells}, do_compression=packed)
    np.testing.assert_array_equal(read(path).X, X[:2])
    monkeypatch.setattr(mat, "MOST_UNPACKED", X[:2].nbytes)
    monkeypatch.setattr(scipy.io, "loadmat", Mock(side_effect=AssertionError))
    with pytest.raises(ValueError, match="unpacks to more than"):
        read(path)


def test_timestamps_are_the_time_if_there_is_one_for_each_frame(hdf5):
    assert read(hdf5({"data": X[0], "timestamps": TIME})).rate == 10
    data = read(hdf5({"data": X[0], "timestamps": TIME[:3]}))
    assert (data.rate, data.notes) == (None, ["Left out arrays: timestamps"])

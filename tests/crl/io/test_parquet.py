from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from crl.io import read

TIME = np.arange(30) / 10
X = np.random.default_rng(0).normal(size=(30, 2)).round(3)
FRAME = pd.DataFrame(X, columns=["p_0", "p_1"])


@pytest.fixture
def saved(tmp_path):
    def saved(frame, **options):
        frame.to_parquet(tmp_path / "a.parquet")
        return read(tmp_path / "a.parquet", **options)

    return saved


SAME = {
    "a named index": FRAME.set_index(pd.Index(TIME, name="time")),
    "a named range": FRAME.set_index(pd.RangeIndex(0, 3000, 100, name="time (ms)")),
    "fractions": FRAME.set_index(TIME),
    "dates": FRAME.set_index(pd.date_range("2024-01-01", periods=30, freq="100ms", tz="Europe/Paris")),
    "durations": FRAME.set_index(pd.to_timedelta(TIME, "s")),
    "lists": pd.DataFrame({"time": TIME, "p": X.tolist()}),
    "decimals": FRAME.map(lambda x: Decimal(str(x))).assign(time=TIME),
    "a row for the recording": pd.DataFrame({"time": [TIME], "p": [X.tolist()]}),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_recording(name, saved):
    data = saved(SAME[name])
    assert (data.columns, data.rate) == (("p_0", "p_1"), pytest.approx(10))
    np.testing.assert_allclose(data.X, [X], rtol=1e-12)


def test_the_outer_level_of_an_index_marks_trials(saved):
    data = saved(pd.concat({"ann": SAME["fractions"], "bo": -SAME["fractions"]}))
    assert data.groups == ["a:ann", "a:bo"]
    np.testing.assert_array_equal(data.X, [X, -X])


def test_structs_are_opened_and_the_rest_is_named(saved):
    others = {"blobs": [[1.0] * (n % 3) for n in range(30)], "photo": [b"\xff"] * 30}
    frame = pd.DataFrame({"time": TIME, "ball": [{"x": x, "y": y} for x, y in X], **others})
    data = saved(frame.set_index(np.arange(30) ** 2))
    assert data.columns == ("ball.x", "ball.y")
    assert all(name in " ".join(data.notes) for name in ("blobs", "photo", "the index"))
    np.testing.assert_array_equal(data.X, [X])


def test_a_row_for_each_trial(saved):
    frame = pd.DataFrame({"x": [X[:, 0], X[:20, 1]], "mass": [1.0, 2.0]})
    with pytest.raises(ValueError, match="say --array x"):
        saved(frame)
    for data in (saved(frame, array="x"), saved(frame[["x"]]), saved(frame.assign(trial=[0, 1]))):
        assert data.groups == ["a:0", "a:1"]
        assert [x[:, 0].tolist() for x in data.X] == [X[:, 0].tolist(), X[:20, 1].tolist()]

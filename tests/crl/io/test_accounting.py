"""What went in equals what was used plus what was reported."""

from collections import Counter

import numpy as np
import pytest

from crl.io import read
from crl.io.notes import SKIPPED_LINES, UNUSED_ROWS

NAMES = ["trial", "time", "x", "y", "gain", "site", "row"]


def trial_lines(rng, label, size, truth):
    """Returns the lines, with faults, and the rows that hold a time of their own."""
    times = np.arange(size) / 10 + rng.choice([0, 0.02]) * rng.uniform(-1, 1, size)
    rows = np.c_[times, 2 + np.sin(times[:, None] / rng.choice([0.3, 3]) + [0, 1])].round(5)
    for start in rng.integers(size, size=rng.integers(4)):
        rows[start : start + rng.choice([1, 2, 20]), rng.integers(1, 3)] = np.nan
    if size > 60 and rng.random() < 0.5:
        rows = np.delete(rows, slice(30, 30 + rng.choice([1, 25])), 0)
    lines = []
    for time, *values in rows:
        cells = [rng.choice(["", "NA", "-999"]) if np.isnan(value) else value for value in values]
        lines.append([label, time, *cells, 2, "Ulm"])
        fault = rng.choice(
            ["", "repeated_rows", "rows_without_time", "comments", "empty_rows"], p=[0.92, *[0.02] * 4]
        )
        extra = {
            "repeated_rows": lines[-1],
            "rows_without_time": [label, "", 2, 2, 2, "Ulm"],
            "comments": ["# a bump"],
            "empty_rows": [""],
        }
        if fault:
            lines.append(extra[fault])
            truth[fault] += 1
    return lines, rows


def write_folder(rng, folder):
    truth, recorded, total = Counter(), {}, 0
    for file in range(rng.integers(1, 4)):
        titles, footer = rng.integers(3, size=2)
        lines = [*[["Rig 2"]] * titles, NAMES]
        truth.update(titles=titles, footer=footer, headers=1)
        for label, size in enumerate([150, *rng.choice([1, 4, 30, 101], rng.integers(1, 4))]):
            own, recorded[f"f{file}:{label}"] = trial_lines(rng, label, size, truth)
            lines += own
        lines = [[*line, n] if len(line) == 6 else line for n, line in enumerate(lines)] + [
            ["Exported"]
        ] * footer
        separator = rng.choice(list(",;\t"))
        (folder / f"f{file}.csv").write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))
        total += len(lines)
    for name, kind in (("notes.md", "other_files"), ("f0.csv.bak", "backups"), (".DS_Store", "hidden_files")):
        (folder / name).write_text("nothing")
        truth[kind] += 1
    return truth, recorded, total


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("options", [{}, {"rate": 3}, {"resample": False}])
def test_every_row_column_file_and_recording_is_accounted_for(seed, options, tmp_path):
    truth, recorded, total = write_folder(np.random.default_rng(seed), tmp_path)
    data = read(tmp_path, **options)
    counts = Counter(data.plan.counts)
    assert {kind: counts[kind] for kind in truth} == truth
    assert (
        total
        == data.plan.rows_read
        == data.plan.rows_used + sum(counts[kind] for kind in (*SKIPPED_LINES, *UNUSED_ROWS))
    )
    assert sorted(column.name for column in data.plan.columns) == sorted(NAMES)
    assert len(set(data.groups)) + counts["empty_recordings"] == len(recorded)

    # The rows that are said to be used are those that lie within the model's frames.
    reach = 0 if data.rate is None else 1 / data.rate
    near = 0
    for name, times, x in zip(data.groups, data.times, data.X, strict=True):
        rows = recorded[name]
        near += np.count_nonzero((rows[:, 0] >= times[0] - reach) & (rows[:, 0] <= times[-1] + reach))
        if data.rate is None:
            np.testing.assert_array_equal(np.c_[times, x], rows)
        else:
            assert np.isfinite(x).all()
    assert 0 <= near - data.plan.rows_used <= 2 * np.ceil(10 * reach) * len(data.X)

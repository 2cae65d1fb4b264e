"""A column counts as constant only if it changes by no more than rounding."""

import numpy as np
import pytest

from crl.mechanisms.front import Units

SIGNAL, NOISE = np.sin(np.arange(3000) / 3), np.random.default_rng(0).normal(size=3000)


@pytest.mark.parametrize(
    ("scale", "offset", "column"), [(1, 1e9, NOISE), (3e-13, 0, NOISE), (1e-20, 0, SIGNAL)]
)
def test_large_offsets_and_small_units_are_taken_off(scale, offset, column):
    rows = np.c_[SIGNAL, offset + scale * column]
    standard = (column - column.mean()) / column.std()
    np.testing.assert_allclose(Units.fit(rows).remove(rows, "X")[:, 1], standard, atol=1e-4)


@pytest.mark.parametrize(
    "column", [0.1 + 0 * NOISE, 7 + NOISE - NOISE, 1e-16 * NOISE, (7 + 1e-7 * NOISE).astype(np.float32)]
)
def test_rounding_errors_are_not_blown_up(column):
    assert Units.fit(np.c_[SIGNAL, column]).factor.nonzero()[0].tolist() == [0]

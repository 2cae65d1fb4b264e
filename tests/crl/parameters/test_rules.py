"""Edges that a user forbids or requires."""

import numpy as np
import pandas as pd
import pytest

import crl
from crl.systems import simulate

MOTOR = simulate("motor", 12, n_steps=12)
NAMES = list(MOTOR.token_names)
RULES = {
    "forbid": [(NAMES[0], NAMES[1]), ("parameters", NAMES[2]), ("volts", NAMES[3])],
    "require": [(NAMES[3], NAMES[0]), ("volts", NAMES[1])],
}


def assert_obeyed(model):
    graphs = model.local_graphs(MOTOR.states, MOTOR.inputs)
    assert not graphs[..., [1, 2, 2, 3], [0, 4, 5, 6]].any()
    assert graphs[..., [0, 1], [3, 6]].all()


@pytest.mark.parametrize("settings", [{}, {"decoder": "vcd"}, {"decoder": "vcd", "recipe": "paper"}], ids=str)
def test_rules_hold_in_a_fit_and_after_saving(quick, tmp_path, settings):
    model = quick(lag=1, **RULES, **settings).fit(
        MOTOR.states, MOTOR.inputs, names=NAMES, input_names=["volts"]
    )
    model.save(tmp_path / "model")
    assert_obeyed(model)
    assert_obeyed(crl.load(tmp_path / "model"))

    moved = MOTOR.states[:, :1] + np.eye(4)[0]
    before, after = (model.rollout(x, [0.5, 0.5], 1, MOTOR.inputs) for x in (MOTOR.states[:, :1], moved))
    assert np.array_equal(before[..., 1], after[..., 1])


def test_tables_name_their_columns(quick):
    tables = [pd.DataFrame(x, columns=NAMES) for x in MOTOR.states]
    drives = [pd.DataFrame(u, columns=["volts"]) for u in MOTOR.inputs]
    assert_obeyed(quick(lag=1, **RULES).fit(tables, drives))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"forbid": [("nothing", 0)]}, "nothing"),
        ({"forbid": [(0, 0)]}, "its own past"),
        ({"forbid": [(0, 1)], "require": [(0, 1)]}, "both"),
        ({"forbid": [(0, 1)], "decoder": "mlp"}, "edges are direct"),
        ({"forbid": [(0, 1)], "recipe": "paper"}, "edges are direct"),
        ({"encoder": "cnn"}, 'recipe="paper"'),
    ],
)
def test_what_cannot_hold_is_refused(quick, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(MOTOR.states, MOTOR.inputs)

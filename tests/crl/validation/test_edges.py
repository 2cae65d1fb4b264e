import numpy as np
import pandas as pd
import pytest

from crl.validation.edges import check_names, column_names, edge_rules

SOURCES, TARGETS = ["angle", "speed", "torque"], ["angle", "speed"]


def test_names_and_indices_mark_the_same_edges():
    by_name = edge_rules([("torque", "angle")], [["angle", "speed"]], SOURCES, TARGETS)
    by_index = edge_rules(np.array([[2, 0]]), {(0, "speed")}, SOURCES, TARGETS)
    for forbidden, required in (by_name, by_index):
        assert forbidden.tolist() == [[False, False, True], [False, False, False]]
        assert required.tolist() == [[False, False, False], [True, False, False]]
    assert not np.any(edge_rules((), None, SOURCES, TARGETS))


@pytest.mark.parametrize(
    ("forbid", "error", "message"),
    [
        (
            [("Angle", "speed")],
            ValueError,
            r"'Angle' is no source. Choose from \['angle', 'speed', 'torque'\]",
        ),
        ([("torque", "torque")], ValueError, r"'torque' is no target. Choose from \['angle', 'speed'\]"),
        ([(-1, 0)], ValueError, "an index from 0 to 2"),
        ([("speed", "torque")], ValueError, r"did you mean \('torque', 'speed'\)"),
        ([("speed", "angle")], ValueError, "from 'speed' to 'angle' is both forbidden and required"),
        (("torque", "angle"), TypeError, r"write forbid=\[\('torque', 'angle'\)\]"),
        ("torque", TypeError, "list of"),
        (zip(SOURCES, TARGETS, strict=False), TypeError, "list of"),
        ([(0, 1, 2)], TypeError, "no .source, target. pair"),
        ([(True, 0.5)], TypeError, "no .source, target. pair"),
        ([{"angle", "speed"}], TypeError, "no .source, target. pair"),
    ],
)
def test_a_bad_rule_is_explained(forbid, error, message):
    with pytest.raises(error, match=message):
        edge_rules(forbid, [(1, 0)], SOURCES, TARGETS)


def test_a_name_that_two_sources_share_is_refused():
    with pytest.raises(ValueError, match="two sources are named 'a'"):
        edge_rules([("a", "b")], (), ["a", "b", "a"], ["b"])


def test_names_are_distinct_strings_of_the_right_number():
    assert check_names(None, 2, "names") is None
    assert check_names(np.array(TARGETS), 2, "names") == TARGETS
    for names, message in [
        ("ab", "list of"),
        ([0, 1], "strings"),
        (["a"], "1 entries"),
        (["a"] * 2, "twice"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            check_names(names, 2, "names")


def test_only_columns_that_all_frames_share_are_names():
    frame = pd.DataFrame(np.zeros((3, 2)), columns=TARGETS)
    assert column_names(frame) == column_names([frame, frame]) == TARGETS
    unnamed = [np.zeros((1, 3, 2)), [], None, pd.DataFrame(frame.values), frame[["angle", "angle"]]]
    for X in (*unnamed, [frame, frame.values], [frame, frame.add_prefix("left ")]):
        assert column_names(X) is None
    with pytest.raises(ValueError, match="same order"):
        column_names([frame, frame[TARGETS[::-1]]])

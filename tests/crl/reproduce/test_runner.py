import pandas as pd
import pytest

from crl.reproduce import runner

# `dict` stands in for a fit: it returns the case that it was given, and can be sent to another process.
EXPERIMENT = runner.Experiment(dict, [{"weight": 1e-5}, {"weight": 0.1}], 2)


def test_only_the_missing_fits_are_run(tmp_path):
    (table := tmp_path / "sweep.csv").write_text("weight,seed,seconds\n1e-05,1,77\n0.5,0,88\n")
    results = runner.run(EXPERIMENT, table, 1)
    assert results.to_numpy().tolist() == [
        [1e-5, 0, 0],
        [1e-5, 1, 77],
        [0.1, 0, 0],
        [0.1, 1, 0],
        [0.5, 0, 88],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a,b\n1,2\n",
        "weight,seed,seconds\n0.1,1,\n",
        "weight,seed,seconds\n0.1,1,x\n",
        "weight,seed,mine\n0.1,1,2\n",
        "weight,seed,seconds\n0.1,1,1.23456\n",
    ],
)
def test_a_foreign_or_damaged_table_is_left_alone(tmp_path, text):
    (table := tmp_path / "sweep.csv").write_text(text)
    with pytest.raises(ValueError, match="Cannot resume"):
        runner.run(EXPERIMENT, table, 1)
    assert table.read_text() == text


def test_the_summary_shows_median_and_range():
    results = pd.DataFrame({"system": "a", "seed": [0, 1, 2], "mcc": [0.5, 0.99, 0.9]})
    assert runner.summarise(results).to_numpy().tolist() == [["a", "0.9 (0.5–0.99)", 3]]
    assert runner.summarise(results.drop(columns="system")).to_numpy().tolist() == [["0.9 (0.5–0.99)", 3]]


def test_published_figures_stand_beside_their_case():
    results = pd.DataFrame({"weight": [1e-5, 0.1], "seed": 0, "mcc": [0.5, 0.99]})
    table = runner.tabulate(results, EXPERIMENT._replace(published=[({"weight": 0.1}, {"mcc": 0.75})]))
    header, figures, _ = (line.split() for line in table.splitlines())
    assert header == ["weight", "1e-05", "0.1", "published", "(0.1)"]
    assert figures == ["mcc", "0.5", "0.99", "0.75"]

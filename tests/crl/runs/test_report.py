import re
from pathlib import Path

import pandas as pd
import pytest

import crl
from crl.mechanisms.fitting import Fitter
from crl.runs import mixing
from crl.runs.figures import Picture

from ..fits import STEADY, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAMPLES = Path(__file__).parents[1] / "samples"


def reported_loss(model, data, folder, monkeypatch):
    monkeypatch.setattr("crl.runs.mixing_plots.to_picture", lambda _: Picture("", 1))
    mixing.answer(model, data, model.regimes_.tolist(), mixing.Manner()).page.write(folder / "report.html")
    return re.search(r"Held-out loss</td>\s*<td>(.*?)</td>", (folder / "report.html").read_text())[1]


@pytest.mark.parametrize("scores", [[5, 7, 8, 9], [7, 8, 5, 9]], ids=["first", "between"])
def test_the_held_out_loss_is_that_of_the_weights_kept(scores, tmp_path, monkeypatch):
    """The last phase is scored before its first step, and then after 10, 20 and 21."""
    left = iter(scores)
    monkeypatch.setattr(
        Fitter, "_evaluate", lambda _, __, phase: {"score": next(left) if phase.name == "polish" else 1}
    )
    fit("mixing", 63).save(tmp_path / "model")
    model, data = (
        crl.load(tmp_path / "model"),
        crl.io.read(pd.DataFrame(STEADY.observations[0]).add_prefix("x")),
    )
    assert model.history_["score"].iloc[-1] == 9
    assert reported_loss(model, data, tmp_path, monkeypatch) == "5"


def test_a_file_without_that_loss_gives_a_bound(tmp_path, monkeypatch):
    model = crl.load(SAMPLES / "version-1" / "mixing")
    model.history_ = pd.DataFrame({"phase": ["fit", "polish", "polish"], "score": [1, 2, 3]})
    assert reported_loss(model, crl.io.read(SAMPLES / "mixing.csv"), tmp_path, monkeypatch) == "at most 2"

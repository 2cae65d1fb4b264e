"""Recordings as sensors give them: switches, still postures, new people, gaps, and live frames."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ortho_group
from sklearn.metrics import adjusted_rand_score

import crl
from crl import MechanismMoE
from crl.mechanisms import claims
from crl.mechanisms.diagnosis import Check
from crl.mechanisms.following import Course
from crl.mechanisms.segments import tabulate

from .sensors import NAMES, ORDER, person

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, LABELS = person(0)


def quick(latents=3, steps=30, **settings):
    return MechanismMoE(latents, n_restarts=1, max_steps=steps, **settings)


def accuracy(model, x, labels, **options):
    return np.mean(model.regimes_[model.mixing(x, **options).argmax(1)] == labels)


@pytest.fixture(scope="module")
def model():
    return quick().fit(X, LABELS)


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_a_new_person_keeps_every_regime(model, seed):
    x, labels = person(seed)
    found = NAMES[model.mixing(x).argmax(1)]
    assert min(np.mean(found[labels == name] == name) for name in NAMES) > 0.9
    assert model.diagnose(x).outside.mean() < 0.05


@pytest.mark.parametrize("name", ["sit", "stand"])
def test_an_offset_does_not_explain_a_lone_posture_away(model, name):
    assert accuracy(model, X[np.array(name == LABELS)] + 0.05, name) > 0.99


def test_two_postures_are_told_apart_under_an_offset_as_large_as_their_gap(model):
    x, labels = person(0, ["stand", "sit", "stand", "sit"])
    assert accuracy(model, x + np.array([0.5, 0, 0]), labels) > 0.95


def bouts(centres, kinds, leads, seed=0):
    """Evidence and features, ten blocks a span. Each kind of bout has a centre, and its nats a span."""
    rng, kinds = np.random.default_rng(seed), np.repeat(kinds, 150)
    evidence = np.array(leads)[kinds] / 10 + 0.05 * rng.normal(size=(len(kinds), 3))
    return evidence, np.array(centres)[kinds, None] + 0.2 * rng.normal(size=(len(kinds), 4))


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("centres", "leads", "expected"),
    [
        # The second is another kind, and only faintly like 0.
        (
            [0, 2],
            [[0, -15, -40], [0, -4, -40]],
            [0, 1],
        ),
        ([0, 0], [[0, -15, -40], [0, -4, -40]], [0, 0]),  # They are alike.
        ([0, 2], [[0, -5, -40], [0, -4, -40]], [0, 0]),  # The regimes are no farther apart than this.
        ([0, 2], [[0, -60, -40], [0, -20, -40]], [0, 0]),  # Both are clearly 0.
    ],
)
def test_unlike_bouts_share_a_regime_only_if_the_evidence_is_as_good(centres, leads, expected, gaps):
    evidence, features = bouts(centres, [0, 1, 0, 1], leads)
    if gaps:
        features[150:300, 0] = features[400:460] = np.nan
    found = (evidence - claims.penalties(evidence, features, np.eye(4), 10, 1e-3)).reshape(4, -1, 3)
    assert found.sum(1).argmax(1).tolist() == 2 * expected


def test_the_segments_are_the_bouts(model):
    table = model.segments(person(1)[0]).query("end - start > 30")
    assert table["regime"].tolist() == ORDER
    np.testing.assert_allclose(table["start"], 250 * np.arange(8), atol=25)
    assert table["confidence"].min() > 0.8


def test_a_gradual_change_is_a_transition_and_a_steady_blend_is_not():
    share = np.concatenate([np.linspace(0, 1, 101), np.full(50, 0.4)])
    weights = np.column_stack([1 - share, share])
    table = tabulate(Course(weights, 0 * weights + 0.01, 0 * weights), ["a", "b"])
    assert table.drop(columns="confidence").to_numpy().tolist() == [
        [0, 21, "a", None, None],
        [21, 80, "transition", "a", "b"],
        [80, 101, "b", None, None],
        [101, 151, "a", None, None],
    ]
    np.testing.assert_allclose(table["confidence"], [0.9, 1, 0.9, 0.6])


def test_gaps_and_missing_channels(model):
    x, labels = person(1)
    holes = np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x)
    assert accuracy(model, holes, labels) > 0.9
    assert accuracy(model, x * [1, 1, np.nan], labels) > 0.9
    assert np.array_equal(np.isnan(model.transform([holes])[0, :, 0]), np.isnan(holes).any(1))
    holes[600:640] = np.nan
    assert np.isfinite(model.mixing(holes, return_std=True)).all()
    assert np.isfinite(model.mixing(holes[550:700], causal=True, return_std=True)).all()


def test_a_fit_to_gaps_and_to_a_regime_without_a_channel():
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X)
    x[LABELS == "sit", 2] = np.nan
    assert accuracy(quick(steps=3).fit(x, LABELS), *person(1)) > 0.9


def test_labels_by_frame_by_interval_and_by_sequence_give_one_fit():
    labels = np.where(np.arange(len(X)) % 250 < 200, np.searchsorted(NAMES, LABELS), np.nan)
    starts, codes = 250 * np.arange(8), np.searchsorted(NAMES, ORDER)
    fits = [
        quick(steps=3).fit(pd.DataFrame(X), pd.Series(labels)),
        quick(steps=3).fit(X, pd.DataFrame({"Start": starts, "end": starts + 200, "regime": codes})),
        quick(steps=3).fit([X[start : start + 200] for start in starts], codes, groups=[0] * 8),
    ]
    for other in fits[1:]:
        assert other.regimes_.tolist() == fits[0].regimes_.tolist() == [0, 1, 2, 3]
        np.testing.assert_allclose(other.mixing(X[:600]), fits[0].mixing(X[:600]), atol=1e-9)


def test_regimes_are_found_without_labels():
    found = quick(steps=3, n_regimes=4).fit(X).mixing(X).argmax(1)
    assert adjusted_rand_score(LABELS, found) > 0.9
    assert found[[100, 350, 600, 850]].tolist() == [0, 1, 2, 3]


def test_a_faint_direction_among_many_columns_is_kept():
    rng, turn = np.random.default_rng(0), ortho_group.rvs(24, random_state=0)

    def record(levels):
        x = rng.normal(size=(200 * len(levels), 24)) * np.geomspace(3, 0.3, 24)
        x[:, -1] += np.repeat(levels, 200)
        return x @ turn, np.repeat(levels, 200)

    model = quick(2, 3).fit(*record([0, 1] * 6))
    x, labels = record([1, 0, 1])
    assert accuracy(model, x, labels) > 0.95
    x[:, 5] = np.nan
    assert accuracy(model, x, labels) > 0.9


@pytest.mark.parametrize("with_inputs", [False, True])
def test_a_stream_gives_the_causal_weights_however_the_frames_arrive(model, with_inputs):
    x = person(1, frames=40)[0]
    x[[50, 51, 130], 1], x[200:230, 0] = np.nan, np.nan
    drives = np.random.default_rng(0).normal(size=(len(X), 2))
    if with_inputs:
        model = quick(steps=3).fit(X, LABELS, drives)
    inputs = drives[: len(x)] if with_inputs else None
    whole = model.mixing(x, inputs, ["walk", "sit", "hop"], causal=True, return_std=True)
    stream, parts = model.stream(["walk", "sit", "hop"]), []
    for rows in [0, 1, 2, slice(3, 70), *range(70, 110), slice(110, None)]:
        with pytest.raises(ValueError, match="units the same"):
            stream.update(x[0] + 1e12, drives[0] if with_inputs else None)
        parts.append(stream.update(x[rows], None if inputs is None else inputs[rows], return_std=True))
    for n in range(2):
        np.testing.assert_allclose(np.vstack([part[n] for part in parts]), whole[n], atol=1e-4)
    assert stream.n_frames == len(x)


def test_live_weights_follow_a_switch_within_a_span(model):
    found = NAMES[model.mixing(X[:1000], causal=True).argmax(1)]
    settled = np.arange(1000) % 250 > 50
    assert np.mean(found[settled] == LABELS[:1000][settled]) > 0.95


def test_a_regime_that_is_not_active_is_outside(model):
    outside = model.diagnose(X, active=["sit", "walk"]).outside
    assert np.mean(outside == np.isin(LABELS, ["stand", "hop"])) > 0.95


def test_the_score_prefers_the_right_labels_and_is_a_density():
    rng = np.random.default_rng(0)
    x, test = rng.normal(size=(2, 20, 100, 3)) * np.repeat([1, 3], 10)[:, None, None] / 5**0.5
    labels = np.repeat(["calm", "wild"], 10)
    model, truth = quick(steps=150).fit(x, labels), -3 * (np.log(2 * np.pi * np.e * 3 / 5) / 2)
    assert model.score(test, labels) == pytest.approx(truth, abs=0.15)
    assert model.score(test) == pytest.approx(truth, abs=0.15)
    assert model.score(test, labels[::-1]) < truth - 1


def test_the_check_is_saved_and_a_winning_baseline_is_named(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = crl.load(tmp_path / "model")
    np.testing.assert_equal(loaded.diagnose().check, model.diagnose().check)
    np.testing.assert_array_equal(loaded.mixing(X), model.mixing(X))
    assert model.diagnose().check.accuracy.keys() == {"MechanismMoE", "LDA", "HMM"}
    assert model.diagnose().check.accuracy["MechanismMoE"] > 0.9
    truth = np.arange(8) % 4
    check = Check.of(truth, {"MechanismMoE": truth.clip(1), "LDA": truth, "HMM": 0 * truth}, 4, True)
    object.__setattr__(loaded._diagnosis, "check", check)
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded.diagnose()
    said = " ".join(str(each.message) for each in caught)
    assert "LDA labels 100% of the frames right, and the model 75%" in said
    assert "frames of 'hop' go to other regimes" in said

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from sklearn.exceptions import NotFittedError
from typer.testing import CliRunner

import crl
from crl.cli import app
from crl.storage import archive

from .fits import answers, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAMPLES = Path(__file__).with_name("samples")
SAMPLE = SAMPLES / "version-1" / "mixing" / "model.safetensors"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("parameters", {}),
        *(
            ("parameters", {"decoder": name, "recipe": "paper"})
            for name in ("spartan", "transformer", "vcd", "mlp")
        ),
        ("parameters", {"recipe": "paper", "encoder": "cnn", "normalize": "kept"}),
        ("parameters", {"recipe": "paper", "encoder": "least_squares"}),
        *(("mixing", {"encoder": name}) for name in ("invertible", "vae", "convolutional")),
    ],
    ids=str,
)
def test_a_loaded_model_gives_the_same_answers(kind, settings, tmp_path):
    model = fit(kind, 3, settings)
    model.save(tmp_path / "model")
    state = torch.get_rng_state()
    np.testing.assert_equal(answers(crl.load(tmp_path / "model")), answers(model))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["parameters", "mixing"])
@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_a_run_of_each_version_still_gives_its_table(version, kind, tmp_path):
    run = SAMPLES / f"version-{version}" / kind
    result = CliRunner().invoke(app, ["apply", str(run), str(SAMPLES / f"{kind}.csv"), "-o", str(tmp_path)])
    assert result.exit_code == 0, result.output
    found, expected = (pd.read_csv(folder / f"{kind}.csv") for folder in (tmp_path, run))
    # Its weights are estimated anew, and stay within the bands that it had.
    if kind == "mixing" and version < 3:
        assert (abs(found["a"] - expected["a"]) < 1.96 * expected["a_std"]).all()
        expected = expected[["recording", "frame", "time", "outside"]]
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["parameters", "mixing"])
@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_a_stored_model_is_saved_again_whole_under_the_same_keys(version, kind, tmp_path):
    stored = SAMPLES / f"version-{version}" / kind / "model.safetensors"
    crl.load(stored).save(tmp_path / "again")
    (old_kind, old), (new_kind, new) = archive.read(stored), archive.read(tmp_path / "again")
    assert old.pop("settings").items() <= new.pop("settings").items()
    assert (new_kind, new.keys()) == (old_kind, old.keys())
    if version == 1:  # It lacks the settings of the gates.
        owner = new.get("model", new)
        owner["network"] = {name: x for name, x in owner["network"].items() if "_extra_state" not in name}
    for key in old:
        assert archive.fingerprint(new[key]) == archive.fingerprint(old[key]), key


def test_newer_foreign_and_absent_files(tmp_path):
    with safetensors.safe_open(SAMPLE, "np") as file:
        safetensors.numpy.save_file({}, tmp_path / "newer", {**file.metadata(), "version": "99"})
    safetensors.numpy.save_file({"weight": np.zeros(1)}, tmp_path / "foreign")
    torch.save({}, tmp_path / "pickle")
    for name, message in (
        ("newer", "version 99.*Upgrade"),
        ("foreign", "not saved by crl"),
        ("pickle", "damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            crl.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        crl.load(tmp_path / "absent")
    with pytest.raises(NotFittedError):
        crl.ParameterVAE().save(tmp_path / "unfitted")


def test_any_damage_is_noticed(tmp_path):
    whole, rng = SAMPLE.read_bytes(), np.random.default_rng(0)
    for place in rng.integers(len(whole), size=40):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            (tmp_path / "model").write_bytes(content)
            with pytest.raises(ValueError, match="model"):
                crl.load(tmp_path / "model")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    path = Path(shutil.copy(SAMPLE, tmp_path))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        crl.load(path).set_params(seed=5).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [SAMPLE.read_bytes()]


def test_saving_through_a_link_updates_its_target_and_keeps_it_private(tmp_path):
    stored, link = Path(shutil.copy(SAMPLE, tmp_path)), tmp_path / "latest"
    stored.chmod(0o600)
    link.symlink_to(stored.name)
    crl.load(link).set_params(seed=5).save(link)
    assert link.is_symlink()
    assert (crl.load(stored).seed, stat.S_IMODE(stored.stat().st_mode)) == (5, 0o600)


def test_saving_replaces_a_damaged_model_but_no_other_file(tmp_path):
    model, weights = crl.load(SAMPLE), safetensors.numpy.save({"weight": np.zeros(1)})
    others = {"trials.csv": b"t,x\n0,1\n", "NOTES": b"my work", "other.safetensors": weights}
    others |= {"download.safetensors": weights[:-1], "pickled.safetensors": b"PK\x03\x04" + bytes(99)}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match="never replaced"):
            model.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == content
    whole = SAMPLE.read_bytes()
    for name, content in {"empty.tmp": b"", "cut.bin": whole[:-9], "ruined.safetensors": whole[:9]}.items():
        (tmp_path / name).write_bytes(content)
        model.save(tmp_path / name)
        assert crl.load(tmp_path / name).get_params() == model.get_params()


def test_a_stored_run_of_the_rollout_model_still_gives_its_table(tmp_path):
    run = SAMPLES / "version-2" / "curves"
    result = CliRunner().invoke(
        app, ["apply", str(run), str(SAMPLES / "parameters.csv"), "-o", str(tmp_path)]
    )
    assert result.exit_code == 0, result.output
    found, expected = (pd.read_csv(folder / "parameters.csv") for folder in (tmp_path, run))
    pd.testing.assert_frame_equal(found, expected, atol=2e-3)

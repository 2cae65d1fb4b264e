"""Replacing and locking files."""

import errno
import itertools
import os
import stat
import subprocess
import sys
from unittest import mock

import pytest

from crl.storage.atomic import replacing, replacing_together
from crl.storage.locking import locked


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("failing", range(5))
def test_a_failure_at_any_rename_restores_every_file(failing, tmp_path, monkeypatch):
    def replace(source, target):
        shown = {text for name, text in contents(tmp_path).items() if not name.startswith(".")}
        assert len(shown) <= 1  # This is what a kill would leave.
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        os.rename(source, target)

    def write():
        with replacing_together(tmp_path) as batch:
            for name in ("added", "kept", "also added"):
                batch.draft(tmp_path / name).write_text("new")
            batch.remove(tmp_path / "dropped")

    calls = itertools.count()
    for name in ("kept", "dropped"):
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match=f"{tmp_path.name}: Input/output error") as caught:
        write()
    assert caught.value.errno == errno.EIO
    assert contents(tmp_path) == {"kept": "old", "dropped": "old"}
    write()
    assert contents(tmp_path) == {"added": "new", "kept": "new", "also added": "new"}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_a_file_keeps_its_mode_and_is_private_while_it_is_written(mode, tmp_path):
    (path := tmp_path / ("long" * 60)).write_text("old")
    path.chmod(mode)
    with replacing(path) as draft:
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
        draft.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_a_groups_rights_do_not_pass_to_another_group(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_text("old")
    path.chmod(0o660)
    inspect = os.stat

    def in_a_foreign_group(file, **options):
        found = inspect(file, **options)
        return os.stat_result((*found[:5], found.st_gid + 1, *found[6:])) if file == path else found

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", in_a_foreign_group)
        patch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
        with replacing(path) as draft:
            draft.write_text("new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_lock_covers_one_file_by_any_name_and_leaves_nothing(tmp_path):
    path, link = tmp_path / "new" / "folder" / "a", tmp_path / "link"
    link.symlink_to(path)
    with (
        locked([path]),
        locked([path.with_name("b")]),
        pytest.raises(ValueError, match="Another process is writing"),
        locked([link]),
    ):
        pass
    assert list(tmp_path.iterdir()) == [link]


def test_a_lock_that_is_won_as_its_last_holder_removes_it_still_excludes(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    flock, removed = fcntl.flock, []

    def late(descriptor, operation):
        if not removed:
            removed.extend(path.unlink() for path in tmp_path.iterdir())
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    with locked([tmp_path / "a"], wait=60), pytest.raises(ValueError, match="Another process is writing"):
        locked([tmp_path / "a"]).__enter__()
    assert removed


def test_a_killed_writer_leaves_no_obstacle(tmp_path):
    program = """
import os, pathlib, sys
from crl.storage.atomic import replacing
from crl.storage.locking import locked
with locked([path := pathlib.Path(sys.argv[1])]), replacing(path) as draft:
    draft.write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "a"]).returncode == 9
    with locked([tmp_path / "a"]), replacing(tmp_path / "a") as draft:
        draft.write_text("whole")
    assert contents(tmp_path) == {"a": "whole"}

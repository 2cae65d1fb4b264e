import pytest

from crl.storage import archive, migrations


def test_an_old_archive_passes_through_every_later_version(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "VERSION", 1)
    monkeypatch.setattr(migrations, "MIGRATIONS", {})
    archive.write(tmp_path / "old", "note", {"versions": []})
    monkeypatch.setattr(archive, "VERSION", 3)
    monkeypatch.setitem(migrations.MIGRATIONS, 1, lambda kind, tree: {"versions": [*tree["versions"], 2]})
    with pytest.raises(ValueError, match="no format version 2"):
        archive.read(tmp_path / "old")
    monkeypatch.setitem(migrations.MIGRATIONS, 2, lambda kind, tree: {kind: [*tree["versions"], 3]})
    assert archive.read(tmp_path / "old") == ("note", {"note": [2, 3]})

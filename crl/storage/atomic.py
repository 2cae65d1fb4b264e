"""Replaces files so that a failure leaves all the old ones, and never a part of a new one."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LONGEST_NAME = 180  # In bytes. File systems allow 255, and a companion's name is longer than its file's.


def real(path: Path) -> Path:
    """The file that a path leads to. Replacing a link itself would leave that file stale."""
    return Path(os.path.realpath(path))


def companion(path: Path, role: str) -> Path:
    """A hidden name beside `path`, which is this package's to use."""
    name = os.fsencode(path.name)
    label = path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{label}.crl-{role}")


class Batch:
    """Changes to files, which take effect together. The caller holds their locks."""

    def __init__(self) -> None:
        self.drafts: dict[Path, Path | None] = {}  # By target. None removes it.

    def draft(self, path: Path) -> Path:
        """An empty file to write in place of `path`, with its suffix, which tells libraries the format."""
        target = real(path)
        self.drafts[target] = draft = companion(target, f"new{path.suffix[:10]}")
        draft.unlink(missing_ok=True)  # A killed process left it.
        draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        return draft

    def remove(self, path: Path) -> None:
        self.drafts[real(path.parent) / path.name] = None

    def commit(self) -> None:
        for target, draft in self.drafts.items():
            if draft is not None:
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                _inherit_access(target, draft)
        with ExitStack() as undo:
            # All old files leave before a new one comes, so that not even a kill leaves some of each.
            for target, draft in self.drafts.items():
                if os.path.lexists(target) and (draft is None or len(self.drafts) > 1):
                    os.replace(target, companion(target, "old"))
                    undo.callback(os.replace, companion(target, "old"), target)
            for target, draft in self.drafts.items():
                if draft is not None:
                    os.replace(draft, target)
                    if len(self.drafts) > 1:
                        undo.callback(os.replace, target, draft)
            undo.pop_all()
        for target in self.drafts:
            with suppress(OSError):  # The new files are in place, so this is no failure to write them.
                companion(target, "old").unlink()

    def discard(self) -> None:
        for draft in filter(None, self.drafts.values()):
            draft.unlink(missing_ok=True)


@contextmanager
def replacing_together(place: object) -> Iterator[Batch]:
    """Commits the batch if the block ends well. An error names `place`, since the system's names none."""
    batch = Batch()
    try:
        yield batch
        batch.commit()
    except OSError as error:
        failure = type(error)(
            f"Cannot write to {place}: {error.strerror or error}. Nothing was replaced. Check that there is "
            "room, and that no other program has the files open."
        )
        failure.errno = error.errno
        raise failure from error
    finally:
        batch.discard()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden file, which takes the place of `path` when the block ends well."""
    with replacing_together(path) as batch:
        yield batch.draft(path)


def _inherit_access(old: Path, new: Path) -> None:
    if not old.exists():
        return
    before = old.stat()
    if hasattr(os, "chown"):
        for owners in ((-1, before.st_gid), (before.st_uid, -1)):
            with suppress(OSError):  # It takes a member of the group, and root to give a file away.
                os.chown(new, *owners)
    with suppress(OSError):  # Some file systems have no modes.
        shutil.copymode(old, new)
        if new.stat().st_gid != before.st_gid:  # What one group was granted must not pass to another.
            new.chmod(before.st_mode & 0o707)

"""A command's files. It replaces only those that it wrote itself, and all of them or none.

A name does not tell who wrote a file. So each has a hidden receipt, with the command and a checksum.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from crl.storage.atomic import companion, replacing, replacing_together


class Outputs:
    def __init__(self, writer: str) -> None:
        self.writer = writer

    def recognises(self, path: Path) -> bool:
        """Whether the content shows a file to be the writer's. It is asked of those without a receipt."""
        return False

    def owns(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if not (receipt := _receipt(path)).is_file():
            return self.recognises(path)
        return self._entry(path) in receipt.read_text("ascii", "replace").splitlines()

    def check(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.exists() and not self.owns(path):
                raise ValueError(
                    f"{path} was not written by this command, or has been changed since, so it is never "
                    "replaced. Move or delete it, or write somewhere else."
                )

    @contextmanager
    def writing(self, place: object, obsolete: Iterable[Path] = ()) -> Iterator[Callable[[Path], Path]]:
        """Yields a function that gives the file to write in place of a path. The caller holds the locks.

        Those of the `obsolete` files that are the writer's own go as the new ones come.
        """
        drafts: dict[Path, Path] = {}
        with replacing_together(place) as batch:

            def draft(path: Path) -> Path:
                drafts[path] = batch.draft(path)
                return drafts[path]

            yield draft
            self.check(drafts)  # A file may have come or changed during a long fit.
            for path in obsolete:
                if path not in drafts and self.owns(path):
                    batch.remove(path)
                    batch.remove(_receipt(path))
            for path, new in drafts.items():
                # It is written first and lists both versions, so it is true wherever the commit stops.
                entries = [f"{self._entry(file)}\n" for file in (path, new) if file.exists()]
                with replacing(_receipt(path)) as receipt:
                    receipt.write_text("".join(entries), "ascii")

    def _entry(self, path: Path) -> str:
        with path.open("rb") as file:
            return f"{self.writer} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _receipt(path: Path) -> Path:
    return companion(path, "receipt")

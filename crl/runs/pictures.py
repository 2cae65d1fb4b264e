"""The folder of `crl demo`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crl.runs.outputs import Outputs
from crl.storage.locking import locked

_NAMES = ("parameters.png", "graph.png", "interventions.png", "training.png")


class _Pictures(Outputs):
    def recognises(self, path: Path) -> bool:
        """A user's plot may have one of the names, so only the whole set is taken for a demo's."""
        return path.name in _NAMES and all(_is_plot(path.with_name(name)) for name in _NAMES)


class _Drafts:
    """Prints as the folder, and `/` gives the file to write in place of one in it."""

    def __init__(self, folder: Path, draft: Callable[[Path], Path]) -> None:
        self.folder, self.draft = folder, draft

    def __truediv__(self, name: str) -> Path:
        return self.draft(self.folder / name)

    def __str__(self) -> str:
        return str(self.folder)


@contextmanager
def drawing(folder: Path) -> Iterator[Any]:
    """Yields a stand-in for the folder. Its pictures replace the last demo's when the block ends well."""
    paths = [folder / name for name in _NAMES]
    outputs = _Pictures("demo")
    with locked(paths):
        outputs.check(paths)
        with outputs.writing(folder) as draft:
            yield _Drafts(folder, draft)


def _is_plot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"tEXtSoftware\0Matplotlib" in file.read(256)

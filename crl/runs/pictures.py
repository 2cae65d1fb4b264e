"""The folder of `crl demo`."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from crl.runs.outputs import Outputs
from crl.storage.locking import locked

_NAMES = ("parameters.png", "graph.png", "interventions.png", "training.png")
_DOTS_AN_INCH = 110


class _Pictures(Outputs):
    def recognises(self, path: Path) -> bool:
        """A user's plot may have one of the names, so only the whole set is taken for a demo's."""
        return path.name in _NAMES and all(_is_plot(path.with_name(name)) for name in _NAMES)


def write(folder: Path, draw: Callable[[], dict[str, Figure]]) -> str:
    """Replaces the last demo's pictures, and returns what to tell the user. It checks before it draws."""
    paths, outputs = [folder / name for name in _NAMES], _Pictures("demo")
    with locked(paths):
        outputs.check(paths)
        figures = draw()
        with outputs.writing(folder) as draft:
            for path in paths:
                figures[path.name].savefig(draft(path), dpi=_DOTS_AN_INCH)
    return f"Wrote {', '.join(_NAMES)} to {folder}"


def _is_plot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"tEXtSoftware\0Matplotlib" in file.read(256)

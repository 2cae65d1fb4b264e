"""A run's folder: which of its files are the run's, and when they may be replaced."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from crl import models
from crl.runs import settings
from crl.runs.outputs import Outputs
from crl.runs.page import is_report
from crl.storage import archive
from crl.storage.atomic import real
from crl.storage.locking import locked

SETTINGS, CHECKPOINT, REPORT, MODEL = "run.json", "checkpoint.safetensors", "report.html", archive.MODEL_FILE
PARAMETERS, MIXING, SEGMENTS = "parameters.csv", "mixing.csv", "segments.csv"
_RESULTS = (PARAMETERS, MIXING, SEGMENTS, REPORT, MODEL, SETTINGS)
_HEADERS = {
    PARAMETERS: rb"recording(,parameter_\d+(_std)?)+(,misfit,outside(,.+)?)?",
    MIXING: rb"recording,frame,time,.+_std,outside",
    SEGMENTS: rb"recording,start,end,regime,confidence,from,to,start_frame,end_frame,outside",
}


class _RunFiles(Outputs):
    def owns(self, path: Path) -> bool:
        """A damaged model or run.json is still the run's if the other one is, so a new fit can mend it."""
        if super().owns(path):
            return True
        if path.name == SETTINGS:
            return path.is_file() and super().owns(path.with_name(MODEL))
        return path.name == MODEL and super().owns(path.with_name(SETTINGS)) and _is_damaged(path)

    def recognises(self, path: Path) -> bool:
        if path.name == CHECKPOINT:
            return archive.kind_of(path) == "checkpoint"
        if path.name == REPORT:
            return is_report(path)
        if path.name == SETTINGS:
            return _reads(settings.read, path)
        report, fitted = path.with_name(REPORT), _reads(settings.read, path.with_name(SETTINGS))
        if path.name == MODEL:  # One that stands alone was saved from Python.
            in_a_run = fitted or (path.with_name(SETTINGS).exists() and is_report(report))
            return in_a_run and archive.kind_of(path) is not None
        with path.open("rb") as file:
            header = file.readline(2**16).rstrip().replace(b'"', b"")
        # A report names its table. A table of the other kind is one that the user put there.
        accompanied = is_report(report, path.name) if report.exists() else fitted
        return accompanied and re.fullmatch(_HEADERS[path.name], header) is not None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint, self.outputs = path, path / CHECKPOINT, _RunFiles("run")

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path / name for name in _RESULTS)

    def owns(self, name: str) -> bool:
        return self.outputs.owns(self.path / name)

    def claim(self, names: list[str], resume: bool, overwrite: bool) -> bool:
        """Checks that a command may write `names`. Returns whether it resumes a run that has finished."""
        fits = MODEL in names
        if not fits and any(map(self.owns, (MODEL, SETTINGS, CHECKPOINT))):
            raise ValueError(f"{self.path} holds a fitted run. Choose another --output.")
        wanted = [*names, CHECKPOINT] if fits else names
        resumed = resume and not overwrite and not self.checkpoint.exists() and self.owns(SETTINGS)
        if not resumed:
            self.outputs.check(self.path / name for name in wanted)
        if overwrite or resumed:
            return resumed
        if self.owns(CHECKPOINT):
            if not resume:
                raise ValueError(
                    f"{self.path} holds an unfinished run. Go on with --resume, or start again with "
                    "--overwrite."
                )
        elif any(map(self.owns, _RESULTS)):
            raise ValueError(f"{self.path} holds a run already. Choose another --output, or add --overwrite.")
        return False

    def spare(self, sources: Iterable[Path | None]) -> None:
        """Refuses to go on if the recordings include a result that this command would replace."""
        read = {real(source) for source in set(sources) if source is not None}
        for name in _RESULTS:
            if real(self.path / name) in read and self.owns(name):
                raise ValueError(
                    f"{self.path / name} is among the recordings, and would be replaced. "
                    "Choose another --output."
                )

    def writing(self) -> AbstractContextManager[Callable[[Path], Path]]:
        """Earlier results stay until all the new ones are complete."""
        return self.outputs.writing(self.path, [self.path / name for name in _RESULTS])

    def open(self) -> tuple[settings.Settings, Any]:
        """The finished run's settings and model."""
        if self.owns(CHECKPOINT):
            raise ValueError(f"{self.path} holds an unfinished run. Repeat its command with --resume.")
        if not (self.path / SETTINGS).is_file():
            raise ValueError(
                f"{self.path} is no folder that `crl params` or `crl mixing` wrote: it lacks {SETTINGS}."
            )
        saved, model = settings.read(self.path / SETTINGS), models.load(self.path)
        if saved.model not in (None, archive.checksum(self.path / MODEL)):
            raise ValueError(
                f"{SETTINGS} and {MODEL} in {self.path} are from different runs. "
                "Restore a copy, or fit again."
            )
        return saved, model


def _is_damaged(model: Path) -> bool:
    if not model.is_file() or (archive.kind_of(model) is None and archive.is_safetensors(model)):
        return False  # Another program's weights are sound.
    return not _reads(archive.read, model)


def _reads(reader: Callable[[Path], object], path: Path) -> bool:
    try:
        reader(path)
    except (OSError, ValueError):
        return False
    return True

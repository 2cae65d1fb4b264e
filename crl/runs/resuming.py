"""Tells whether a finished run is the one that a command with --resume asks for."""

import dataclasses
from typing import Any

from crl.io import Dataset
from crl.runs.folder import Folder
from crl.runs.settings import Settings
from crl.storage import archive


def fingerprint(model: Any, data: list[Dataset], *more: Any) -> str:
    """Of all that a run's table depends on. Where the files lie is no part of it."""
    options = {name: value for name, value in model.get_params().items() if name not in ("verbose", "device")}
    recordings = [[dataclasses.asdict(each.plan.layout), each._pieces] for each in data]
    return archive.fingerprint([type(model).__name__, options, recordings, more])


def finished_model(folder: Folder, wanted: Settings) -> Any:
    """The folder's model, if it is what `wanted` would give."""
    saved, model = folder.open()
    if saved.problem is None:
        # Its table proves nothing: it omits the regimes' recordings, and an unused parameter is always 0.
        raise ValueError(
            f"{folder.path} holds a finished run of an earlier release, which does not record what it was "
            "fitted to. If the recordings are the same, its results stand. Otherwise choose another "
            "--output, or replace it with --overwrite."
        )
    if saved.problem != wanted.problem:
        raise ValueError(
            f"{folder.path} holds a finished run of other recordings or options, so there is none to resume. "
            "Choose another --output, or replace it with --overwrite."
        )
    return model

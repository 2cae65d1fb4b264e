"""Tells whether a finished run is the one that a command with --resume asks for."""

import dataclasses
import shlex
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from crl.io import Dataset
from crl.runs.answer import Answer
from crl.runs.folder import Folder
from crl.runs.settings import Settings
from crl.storage import archive

_ROUNDING = 1e-3  # Another machine gives a table that agrees to this.


def fingerprint(model: Any, data: list[Dataset], *more: Any) -> str:
    """Of all that a run's table depends on. Where the files lie is no part of it."""
    options = {name: value for name, value in model.get_params().items() if name not in ("verbose", "device")}
    recordings = [[dataclasses.asdict(each.plan.layout), each._pieces] for each in data]
    return archive.fingerprint([type(model).__name__, options, recordings, more])


def finished_model(folder: Folder, wanted: Settings, answer: Callable[[Any], Answer]) -> Any:
    """The folder's model, if it is what `wanted` would give."""
    saved, model = folder.open()
    if saved.problem is not None:
        same = saved.problem == wanted.problem
    else:  # With no fingerprint, the table shows whether files of the same names have changed.
        same = _options(saved) == _options(wanted) and _holds(folder, answer(model))
    if not same:
        raise ValueError(
            f"{folder.path} holds a finished run of other recordings or options, so there is none to resume. "
            "Choose another --output, or replace it with --overwrite."
        )
    return model


def _options(settings: Settings) -> tuple[Any, ...]:
    words = shlex.split(settings.command)
    for flag in {"--output", "--device"}.intersection(words):
        del words[words.index(flag) : words.index(flag) + 2]
    return words, settings.layout


def _holds(folder: Folder, answer: Answer) -> bool:
    try:
        old = pd.read_csv(folder.path / answer.file).iloc[:, 1:].to_numpy(float)
    except (OSError, ValueError):
        return False
    new = answer.table.iloc[:, 1:].to_numpy(float)
    return old.shape == new.shape and np.allclose(old, new, atol=_ROUNDING, equal_nan=True)

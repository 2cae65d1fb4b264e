"""A run's folder: who may write to it, and the settings and tables in it."""

import csv
import dataclasses
import json
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from crl.atomic import replacing
from crl.io.trials import Layout
from crl.saving import archive

SETTINGS, CHECKPOINT, REPORT, MODEL = "run.json", "checkpoint.safetensors", "report.html", archive.MODEL_FILE
PARAMETERS, MIXING = "parameters.csv", "mixing.csv"
_RESULTS = (PARAMETERS, MIXING, REPORT, MODEL, SETTINGS)


class Settings(NamedTuple):
    """What `apply` needs besides the model."""

    command: str
    layout: Layout
    active: list[str]  # The regimes, in the order of the table's columns.


def claim(folder: Path, resume: bool, overwrite: bool) -> bool:
    """Returns whether there is work to do. Earlier results stay until new ones replace them."""
    unfinished, used = (folder / CHECKPOINT).exists(), any((folder / name).exists() for name in _RESULTS)
    if unfinished and not (resume or overwrite):
        raise ValueError(
            f"{folder} holds an unfinished run. Go on with --resume, or start again with --overwrite."
        )
    if used and not unfinished and not overwrite:
        if resume:
            return False
        raise ValueError(f"{folder} holds a run already. Choose another --output, or add --overwrite.")
    return True


def create(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"Cannot write to {folder}: {error.strerror}. Choose another with --output."
        ) from None


def finish(folder: Path, written: list[str]) -> None:
    """Removes what an overwritten run left, and last the checkpoint."""
    for name in (*_RESULTS, CHECKPOINT):
        for partial in folder.glob(f".{Path(name).stem}.[0-9]*{Path(name).suffix}"):  # Of a killed process.
            partial.unlink(missing_ok=True)
        if name not in written:
            (folder / name).unlink(missing_ok=True)


def write_settings(folder: Path, settings: Settings) -> None:
    fields = {"version": archive.VERSION, **settings._asdict(), "layout": dataclasses.asdict(settings.layout)}
    with replacing(folder / SETTINGS) as partial:
        partial.write_text(json.dumps(fields, indent=1), encoding="utf-8")


def read_settings(folder: Path) -> Settings:
    if (folder / CHECKPOINT).exists():
        raise ValueError(f"{folder} holds an unfinished run. Repeat its command with --resume.")
    if not (path := folder / SETTINGS).is_file():
        raise ValueError(
            f"{folder} is no folder that `crl params` or `crl mixing` wrote: it lacks {SETTINGS}."
        )
    try:
        fields = json.loads(path.read_bytes())
        if (version := int(fields["version"])) <= archive.VERSION:
            layout = Layout(**{name: _tuples(value) for name, value in fields["layout"].items()})
            return Settings(str(fields["command"]), layout, list(fields["active"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from None
    raise archive.newer(path, version)


def write_table(path: Path, table: pd.DataFrame) -> None:
    table = table.rename(columns=_as_text)
    if "recording" in table:
        table["recording"] = table["recording"].map(
            {name: _as_text(name) for name in set(table["recording"])}
        )
    # Some spreadsheets split a line at semicolons, and would find the start of a cell there.
    risky = any(";" in text for text in (*table.columns, *set(table.get("recording", []))))
    with replacing(path) as partial:
        quoting: Any = csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL
        table.to_csv(partial, index=False, quoting=quoting, errors="replace")


def _as_text(text: str) -> str:
    """A spreadsheet would take a cell that starts with one of these signs for a formula."""
    return re.sub(r"(^|(?<=;))(?=\s*[=+\-@])", "'", re.sub(r"[\x00-\x1f\x7f]", " ", text))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value

"""The options that say how to read the files, which four commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from crl.io.plan import Layout

Names = list[str] | None
Command = Callable[..., None]


def _option(kind: Any, metavar: str | None, help: str, *names: str) -> Any:
    settings: Any = {"rich_help_panel": "Reading the files", "show_default": False}
    return Annotated[kind | None, typer.Option(*names, metavar=metavar, help=help, **settings)]


_OPTIONS = {
    "time": _option(str, "COLUMN|none", 'The time column, if not named like "time".'),
    "trial": _option(list[str], "COLUMN", "What tells a table's trials apart. May be repeated."),
    "columns": _option(list[str], "A,B", "What to model, if not every column. Takes *."),
    "inputs": _option(list[str], "A,B", "Known drives, such as commands."),
    "labels": _option(list[str], "A,B", "What describes a whole recording, such as a dose."),
    "ignore": _option(list[str], "A,B", "Columns to leave out. Takes *."),
    "units": _option(list[str], "COLUMN=UNIT", "A column's unit, such as time=ms.", "--unit"),
    "objects": _option(
        list[str], "NAME[=A,B]", "One object's columns: those listed, or else NAME*.", "--object"
    ),
    "rate": _option(float, None, "Frames a second to model at. By default, chosen from the signal."),
    "file_rate": _option(float, None, "Frames a second of files without times. AMC has 120."),
    "window": _option(int, "FRAMES", "Cut long recordings into windows."),
    "array": _option(str, "NAME", "Which array of an NPZ, MAT or HDF5 file."),
    "sheet": _option(str, "NAME", "Which sheet of a workbook, if not all."),
    "header": _option(str, "LINES|none", "The header's line, such as 3, or its lines, such as 2-4."),
    "separator": _option(str, "MARK", "What parts the cells of a text file: a character, tab or space."),
    "layout": _option(
        str, "NAME", "long; a recording in each of the columns, rows or blocks; or transposed."
    ),
    "empty_rows": _option(
        str, "skip|missing", "Whether an empty row, in a table without times, is a lost frame."
    ),
    "decimal": _option(str, "MARK", "The decimal mark, where a file leaves it open."),
    "missing": _option(
        list[str], "A,B|none", "What stands for a missing value. By default, numbers like -999."
    ),
    "clock": _option(str, "mm:ss|hh:mm", "What times such as 12:30 mean."),
    "dates": _option(str, "ORDER", "day-first or month-first, for dates such as 01/02/2024."),
    "up": _option(str, "y|z", "The vertical axis of a skeleton. By default, found from its legs."),
    "plan": _option(Path, "FILE", "A TOML file of these options. Those that you type override it."),
}


def with_reading_options(but: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Shows the options to Typer in place of the command's last parameter, `**reading`."""

    def add(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        shared = [
            inspect.Parameter(name, kind, default=None, annotation=option)
            for name, option in _OPTIONS.items()
            if name not in but
        ]
        # The help and the report's command list them before the options of training.
        place = next((n + 1 for n, each in enumerate(own) if each.name == "overwrite"), len(own))
        parameters = [each.replace(kind=kind) for each in (*own[:place], *shared, *own[place:])]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add


def to_layout(reading: dict[str, Any]) -> "Layout":
    from crl.io.options import make_layout

    given = dict(reading)
    for name in ("columns", "inputs", "labels", "ignore", "missing"):
        given[name] = _split(given.get(name) or []) or None
    objects, units = (
        [each.partition("=") for each in given.get(name) or []] for name in ("objects", "units")
    )
    given["objects"] = {name: _split([members]) or [f"{name}[!0-9]*"] for name, _, members in objects}
    given["units"] = {name: unit for name, _, unit in units}
    return make_layout(given, given.pop("plan"))


def _split(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]

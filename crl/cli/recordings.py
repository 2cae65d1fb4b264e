"""The commands for a user's own recordings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from crl.cli.terminal import DIVERGED, plain_errors, say, spell_out

if TYPE_CHECKING:
    from crl.io.plan import Layout
    from crl.runs.commands import Request

_RESUME = "Run the same command with --resume to go on."


def _reading(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel="Reading the files", show_default=False, **settings
    )


def _training(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Training", **settings)


Names = list[str] | None
Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="Files, folders or patterns: CSV, TSV, XLSX, NPY, NPZ, MAT, HDF5, Parquet, AMC, BVH or UAVDT.",
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder for the table and the report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run left there.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from where this command was interrupted.")]
Time = Annotated[str | None, _reading(metavar="COLUMN", help='The time column, if not named like "time".')]
Trial = Annotated[
    Names, _reading(metavar="COLUMN", help="What tells a table's trials apart. May be repeated.")
]
Columns = Annotated[Names, _reading(metavar="A,B", help="What to model, if not every column. Takes *.")]
Inputs = Annotated[Names, _reading(metavar="A,B", help="Known drives, such as commands.")]
Objects = Annotated[
    Names,
    _reading("--object", metavar="NAME[=A,B]", help="One object's columns: those listed, or else NAME*."),
]
Rate = Annotated[
    float | None, _reading(help="Frames a second to model at. By default, chosen from the signal.")
]
FileRate = Annotated[float | None, _reading(help="Frames a second of files without times. AMC has 120.")]
Window = Annotated[int | None, _reading(metavar="FRAMES", help="Cut long recordings into windows.")]
Array = Annotated[str | None, _reading(metavar="NAME", help="Which array of an NPZ, MAT or HDF5 file.")]
Decimal = Annotated[
    str | None, _reading(metavar="MARK", help="The decimal mark, where a file leaves it open.")
]
Clock = Annotated[str | None, _reading(metavar="mm:ss|hh:mm", help="What times such as 12:30 mean.")]
Missing = Annotated[
    Names,
    _reading(
        metavar="A,B|none", help="The numbers that stand for a missing value. By default, those like -999."
    ),
]
Seed = Annotated[int, _training(min=0, help="The same seed gives the same result.")]
Device = Annotated[str, _training(help="cpu, or cuda for a GPU.")]
Restarts = Annotated[int, _training(min=1, max=100, help="Independent starts, of which the best is kept.")]
Steps = Annotated[int, _training(min=1, help="The most steps in a phase. Fewer are quicker and rougher.")]


def inspect(
    context: typer.Context,
    files: Files,
    time: Time = None,
    trial: Trial = None,
    columns: Columns = None,
    inputs: Inputs = None,
    objects: Objects = None,
    rate: Rate = None,
    file_rate: FileRate = None,
    window: Window = None,
    array: Array = None,
    decimal: Decimal = None,
    missing: Missing = None,
    clock: Clock = None,
) -> None:
    """Show what is read from your files: the recordings, each column's role, and what is left out."""
    with plain_errors():
        from crl.io.reading import read_dataset

        data = read_dataset(files, _layout(context))
        statistics = data.statistics().to_string(max_rows=60, float_format="{:.5g}".format)
        say(f"{data}\n\n{data.explain()}\n\n{statistics}")


def params(
    context: typer.Context,
    files: Files,
    output: Output,
    n_params: Annotated[int, typer.Option(min=1, help="How many to look for. Spare ones stay unused.")] = 3,
    resume: Resume = False,
    overwrite: Overwrite = False,
    time: Time = None,
    trial: Trial = None,
    columns: Columns = None,
    inputs: Inputs = None,
    objects: Objects = None,
    rate: Rate = None,
    file_rate: FileRate = None,
    window: Window = None,
    array: Array = None,
    decimal: Decimal = None,
    missing: Missing = None,
    clock: Clock = None,
    lag: Annotated[
        int | None,
        _training(min=1, max=16, help="Frames that a step reads. By default, the least that serves."),
    ] = None,
    restarts: Restarts = 2,
    max_steps: Steps = 3000,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Find the hidden constants that differ between your recordings.

    Example: crl params trials/ --n-params 2 -o run
    """
    with plain_errors(_RESUME):
        from crl import ParameterVAE
        from crl.runs.commands import find_parameters

        settings: Any = {"n_restarts": restarts, "max_steps": max_steps, "verbose": True, "device": device}
        finished = find_parameters(
            _request(context), files, ParameterVAE(n_params, "spartan", lag or "auto", seed, **settings)
        )
    raise typer.Exit(0 if finished else DIVERGED)


def mixing(
    context: typer.Context,
    regime: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=FILES", help="A file, folder or pattern that stays in one regime. Repeat it."
        ),
    ],
    on: Annotated[list[str], typer.Option(metavar="FILES", help="What to follow. May be repeated.")],
    output: Output,
    active: Annotated[
        Names, typer.Option(metavar="NAME", help="A regime that takes part, if not all do. Repeat it.")
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    time: Time = None,
    trial: Trial = None,
    columns: Columns = None,
    inputs: Inputs = None,
    rate: Rate = None,
    file_rate: FileRate = None,
    window: Window = None,
    array: Array = None,
    decimal: Decimal = None,
    missing: Missing = None,
    clock: Clock = None,
    n_latents: Annotated[
        int | None,
        _training(min=1, help="Variables that describe a frame. By default 8, or as many as there are."),
    ] = None,
    lag: Annotated[int, _training(min=1, max=16, help="Frames that a step reads.")] = 2,
    restarts: Restarts = 6,
    max_steps: Steps = 1500,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Learn regimes from steady recordings, and follow how others drift between them.

    Example: crl mixing --regime walk=walks/ --regime run='runs/*.amc' --on trial.amc -o run
    """
    with plain_errors(_RESUME):
        pairs = [(name.strip(), source) for name, _, source in (each.partition("=") for each in regime)]
        if not all(name and source for name, source in pairs):
            raise ValueError(
                "Write each --regime as NAME=FILES, such as walk=walks/. Put quotes around a pattern."
            )
        from crl import MechanismMoE
        from crl.runs.commands import find_mixing

        settings: Any = {"n_restarts": restarts, "max_steps": max_steps, "verbose": True, "device": device}
        model = MechanismMoE(n_latents or 0, lag, seed, **settings)
        finished = find_mixing(_request(context), pairs, on, active or [], model)
    raise typer.Exit(0 if finished else DIVERGED)


def apply(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of `crl params` or `crl mixing`.")],
    files: Files,
    output: Output,
    overwrite: Overwrite = False,
    time: Time = None,
    trial: Trial = None,
    file_rate: FileRate = None,
    array: Array = None,
    decimal: Decimal = None,
    missing: Missing = None,
    clock: Clock = None,
) -> None:
    """Write a run's table and report for new recordings, with its columns and at its rate."""
    with plain_errors():
        from crl.runs import commands

        commands.apply(_request(context), run, files)


def _layout(context: typer.Context) -> "Layout":
    from crl.io.plan import Layout

    given = context.params
    plain: Any = {
        name: given.get(name) for name in ("time", "rate", "file_rate", "window", "array", "decimal", "clock")
    }
    lists: Any = {name: _split(given.get(name) or []) for name in ("columns", "inputs")}
    pairs = (each.partition("=") for each in given.get("objects") or [])
    objects = tuple((name, _split([members]) or (f"{name}[!0-9]*",)) for name, _, members in pairs)
    return Layout(
        trial=tuple(given.get("trial") or ()),
        objects=objects,
        missing=_missing(given.get("missing")),
        **lists,
        **plain,
    )


def _missing(texts: list[str] | None) -> tuple[float, ...] | None:
    if not texts:
        return None
    try:
        return tuple(float(word) for word in _split(texts) if word.lower() != "none")
    except ValueError:
        raise ValueError("--missing takes numbers, such as --missing -999,0, or the word none.") from None


def _split(texts: list[str]) -> tuple[str, ...]:
    return tuple(name.strip() for text in texts for name in text.split(",") if name.strip())


def _request(context: typer.Context) -> "Request":
    from crl.runs.commands import Request

    given = context.params
    flags = given.get("resume", False), given["overwrite"]
    return Request(Path(given["output"]), _layout(context), spell_out(context), say, *flags)

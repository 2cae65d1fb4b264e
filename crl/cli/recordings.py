"""The commands for a user's own recordings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from crl.cli.reading import Names, to_layout, with_reading_options
from crl.cli.terminal import DIVERGED, plain_errors, say, spell_out

if TYPE_CHECKING:
    from crl.runs.commands import Request
    from crl.runs.mixing import Manner

_RESUME = "Run the same command with --resume to go on."


def _training(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Training", **settings)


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
Causal = Annotated[bool, typer.Option("--causal", help="Weigh the regimes from the past alone, as if live.")]
JumpRate = Annotated[
    float | None,
    typer.Option(help="The sudden changes to expect in a frame, or 0. By default, as the data says."),
]
Seed = Annotated[int, _training(min=0, help="The same seed gives the same result.")]
Device = Annotated[str, _training(help="cpu, or cuda for a GPU.")]
Restarts = Annotated[int, _training(min=1, max=100, help="Independent starts, of which the best is kept.")]
Steps = Annotated[int, _training(min=1, help="The most steps in a phase. Fewer are quicker and rougher.")]
Forbid = Annotated[Names, _training(metavar="SOURCE=TARGET", help="An edge to keep out. Repeat it.")]
Require = Annotated[Names, _training(metavar="SOURCE=TARGET", help="An edge to keep in. Repeat it.")]


@with_reading_options()
def inspect(files: Files, **reading: Any) -> None:
    """Show what is read from your files: the recordings, each column's role, and what is left out."""
    with plain_errors():
        from crl.io.views import read_views

        views = read_views(files, to_layout(reading))
        data = views.even or views.recorded
        assert data is not None
        statistics = data.statistics().to_string(max_rows=60, float_format="{:.5g}".format)
        say(f"{data}\n\n{data.explain()}\n\n{statistics}")
        if views.even is None:
            say(f"\n`crl params` takes them as they were recorded, because {views.obstacle}.")


@with_reading_options()
def params(
    context: typer.Context,
    files: Files,
    output: Output,
    n_params: Annotated[
        str, typer.Option(metavar="N|auto", help="How many to look for. Spare ones stay unused.")
    ] = "3",
    resume: Resume = False,
    overwrite: Overwrite = False,
    kind: Annotated[
        str, _training(help="one_step for exact states, rollout for noisy curves, or auto.")
    ] = "auto",
    log_scale: Annotated[Names, _training(metavar="COLUMN", help="Model its logarithm. Repeat it.")] = None,
    keep_jumps: Annotated[
        bool, _training("--keep-jumps", help="Keep the steps that look like resets.")
    ] = False,
    lag: Annotated[
        int | None,
        _training(min=1, max=16, help="Frames that a step reads. By default, the least that serves."),
    ] = None,
    forbid: Forbid = None,
    require: Require = None,
    restarts: Restarts = 2,
    max_steps: Steps = 3000,
    seed: Seed = 0,
    device: Device = "cpu",
    **reading: Any,
) -> None:
    """Find the hidden constants that differ between your recordings.

    Example: crl params trials/ --n-params 2 -o run
    """
    with plain_errors(_RESUME):
        if n_params != "auto" and not (n_params.isdecimal() and int(n_params) > 0):
            raise ValueError(f"--n-params must be a whole number from 1 on, or auto, and not {n_params!r}.")
        from crl import ParameterVAE
        from crl.runs.commands import find_parameters

        settings: Any = {"n_restarts": restarts, "max_steps": max_steps, "verbose": True, "device": device}
        settings |= _edges(forbid=forbid, require=require)
        settings |= {"kind": kind.lower().replace("-", "_"), "log_scale": log_scale or False}
        settings["find_resets"] = not keep_jumps
        model = ParameterVAE(
            "auto" if n_params == "auto" else int(n_params), "spartan", lag or "auto", seed, **settings
        )
        finished = find_parameters(_request(context, reading), files, model)
    raise typer.Exit(0 if finished else DIVERGED)


@with_reading_options(but=("objects",))
def mixing(
    context: typer.Context,
    output: Output,
    files: Annotated[
        Names,
        typer.Argument(
            metavar="[FILE...]",
            help="The recordings to learn from, with --label, --intervals or --n-regimes.",
        ),
    ] = None,
    regime: Annotated[
        Names,
        typer.Option(
            metavar="NAME=FILES", help="A file, folder or pattern that stays in one regime. Repeat it."
        ),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that names each row's regime.")
    ] = None,
    intervals: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table of labels, with the columns start, end and regime."),
    ] = None,
    unlabelled: Annotated[
        Names, typer.Option(metavar="TEXT", help="A label that means none, such as 0. Repeat it.")
    ] = None,
    n_regimes: Annotated[
        int | None, typer.Option(min=2, max=64, help="Find this many regimes without labels.")
    ] = None,
    on: Annotated[
        Names, typer.Option(metavar="FILES", help="What to follow, if not the FILEs. May be repeated.")
    ] = None,
    causal: Causal = False,
    jump_rate: JumpRate = None,
    active: Annotated[
        Names, typer.Option(metavar="NAME", help="A regime that takes part, if not all do. Repeat it.")
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    n_latents: Annotated[
        int | None,
        _training(min=1, help="Variables that describe a frame. By default 8, or as many as there are."),
    ] = None,
    lag: Annotated[int, _training(min=1, max=16, help="Frames that a step reads.")] = 2,
    encoder: Annotated[
        str, _training(help="auto, invertible or vae learn the latents. With identity, they are the columns.")
    ] = "auto",
    gates: Annotated[str, _training(help="fixed, or state for edges that come and go.")] = "fixed",
    forbid: Forbid = None,
    require: Require = None,
    restarts: Restarts = 6,
    max_steps: Steps = 1500,
    seed: Seed = 0,
    device: Device = "cpu",
    **reading: Any,
) -> None:
    """Learn regimes from recordings, and follow how they or others drift and switch between them.

    Example: crl mixing --regime walk=walks/ --regime run='runs/*.amc' --on trial.amc -o run

    Example: crl mixing day.csv --label activity -o run
    """
    with plain_errors(_RESUME):
        pairs = [(name.strip(), source) for name, _, source in (each.partition("=") for each in regime or ())]
        if not all(name and source for name, source in pairs):
            raise ValueError(
                "Write each --regime as NAME=FILES, such as walk=walks/. Put quotes around a pattern."
            )
        if sum(map(bool, (pairs, label, intervals, n_regimes))) != 1:
            raise ValueError(
                "Say what the regimes are with one of --regime, --label, --intervals and --n-regimes."
            )
        if pairs and (files or not on):
            raise ValueError(
                "With --regime, give the recordings to follow as --on FILES. Put quotes around a pattern."
            )
        if not (files or on):
            raise ValueError("Name the recordings to learn from, as in crl mixing day.csv --label activity.")
        if unlabelled and not (label or intervals):
            raise ValueError("--unlabelled serves --label and --intervals only. Leave it out.")
        if not pairs and not files:
            files, on = on, None
        from crl import MechanismMoE
        from crl.runs.commands import find_mixing
        from crl.runs.lessons import Lesson

        settings: Any = {"n_restarts": restarts, "max_steps": max_steps, "verbose": True, "device": device}
        settings |= _edges(forbid=forbid, require=require)
        model = MechanismMoE(
            n_latents or 0, lag, seed, n_regimes=n_regimes, encoder=encoder, gates=gates, **settings
        )
        lesson = Lesson(files or [], pairs, label, intervals, tuple(unlabelled or ()), n_regimes)
        finished = find_mixing(
            _request(context, reading), lesson, on or [], active or [], model, _manner(causal, jump_rate)
        )
    raise typer.Exit(0 if finished else DIVERGED)


@with_reading_options(but=("columns", "inputs", "objects", "rate", "window"))
def apply(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of `crl params` or `crl mixing`.")],
    files: Files,
    output: Output,
    causal: Causal = False,
    jump_rate: JumpRate = None,
    overwrite: Overwrite = False,
    **reading: Any,
) -> None:
    """Write a run's table and report for new recordings, with its columns and at its rate."""
    with plain_errors():
        from crl.runs import commands

        commands.apply(_request(context, reading), run, files, _manner(causal, jump_rate))


def _manner(causal: bool, jump_rate: float | None) -> "Manner":
    from crl.runs.mixing import Manner

    return Manner(causal, "auto" if jump_rate is None else jump_rate)


def _edges(**options: Names) -> dict[str, Any]:
    edges = {}
    for option, texts in options.items():
        pairs = [tuple(end.strip() for end in text.split("=")) for text in texts or ()]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise ValueError(f"Write each --{option} as SOURCE=TARGET, with the names of two columns.")
        edges[option] = pairs or ()
    return edges


def _request(context: typer.Context, reading: dict[str, Any]) -> "Request":
    from crl.runs.commands import Request

    given = context.params
    flags = given.get("resume", False), given["overwrite"]
    return Request(Path(given["output"]), to_layout(reading), spell_out(context), say, *flags)

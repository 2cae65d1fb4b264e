"""The `crl` command. Each subcommand imports what it needs, so that `--help` is quick."""

import os
import tempfile
from pathlib import Path
from typing import Annotated, NoReturn

import typer

app = typer.Typer(
    help="Finds a system's hidden parameters, and its drift between regimes, from its trajectories.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the pictures.")] = Path(
        "demo"
    ),
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Simulate a system, find its parameters, print the score and write four pictures."""
    _make_folder(output)
    from crl.demo import run

    run(output, seed)


@app.command()
def reproduce(
    name: Annotated[
        str,
        typer.Argument(
            help="For ParameterVAE: parameters, spare, oscillator, ball-drops, comparison, logit-ablation or "
            "kl-ablation. For MechanismMoE: synthetic, sample-efficiency, impurity, sparse, cart-pole, gait, "
            "performers or vehicles."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for NAME.csv.")] = Path(
        "results"
    ),
    system: Annotated[list[str] | None, typer.Option(help="Only this system. May be repeated.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many, if not as published.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Fits at a time, each on one thread.")] = min(
        8, os.cpu_count() or 1
    ),
    data: Annotated[Path, typer.Option(help="The folder of real recordings.")] = Path("../shared/data"),
) -> None:
    """Rerun a published experiment and print its table. Run it again to go on after an interruption."""
    from crl.reproduce import runner
    from crl.reproduce.catalog import EXPERIMENTS

    if name not in EXPERIMENTS:
        _fail(f"There is no experiment {name!r}. Choose from: {', '.join(EXPERIMENTS)}.")
    experiment = EXPERIMENTS[name]
    systems = {case["system"] for case in experiment.cases if "system" in case}
    if unknown := set(system or ()) - systems:
        _fail(f"{name} does not use the system {min(unknown)!r}. It uses: {sorted(systems)}.")
    if experiment.needs and not (data / experiment.needs).is_file():
        _fail(f"{name} needs {data / experiment.needs}. Point --data at the folder of recordings.")
    _make_folder(output)

    cases = [case for case in experiment.cases if not system or case["system"] in system]
    experiment = experiment._replace(cases=cases, seeds=seeds or experiment.seeds)
    try:
        results = runner.run(
            experiment, output / f"{name}.csv", jobs, **{"data": data} if experiment.needs else {}
        )
    except (OSError, ValueError) as error:
        _fail(str(error))
    print(runner.tabulate(results, experiment))
    print(f"Medians, with the range over the seeds. Every fit is in {output / name}.csv")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _fail(f"Cannot write to {folder}: {error.strerror}. Choose another folder with --output.")


def _fail(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2)

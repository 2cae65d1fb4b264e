"""The commands for simulations and the published experiments."""

import os
from pathlib import Path
from typing import Annotated

import typer

from crl.cli.terminal import plain_errors, say


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the pictures.")] = Path(
        "demo"
    ),
    seed: Annotated[int, typer.Option(min=0)] = 0,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or one such as cuda:1. The default is the GPU, if any.")
    ] = None,
) -> None:
    """Simulate a system, find its parameters, print the score and write four pictures."""
    with plain_errors():
        from crl.reproduce.demo import run
        from crl.runs import pictures

        say(pictures.write(output, lambda: run(seed, device)))


def simulate(
    system: Annotated[
        str,
        typer.Argument(
            help="For params: dual_particle, local_particle, springs, bounce, predator_prey, motor, rotors, "
            "genes, wind, tanks or oscillator. For mixing: regimes, which also writes a file of steady "
            "recordings for each regime."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .csv, .tsv, .xlsx, .parquet, .npz, .npy, .h5 or .mat file."),
    ],
    recordings: Annotated[int | None, typer.Option("--recordings", "-n", min=1, help="How many.")] = None,
    steps: Annotated[int | None, typer.Option(min=3, help="The frames in each.")] = None,
    truth: Annotated[Path | None, typer.Option(help="A CSV file for the true parameters or weights.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what an earlier simulation wrote.")
    ] = False,
) -> None:
    """Write recordings of a simulated system, to try the other commands on."""
    with plain_errors():
        from crl.runs.simulation import write

        say("\n".join(write(system, output, recordings, steps, seed, truth, overwrite)))


def reproduce(
    name: Annotated[
        str,
        typer.Argument(
            help="For ParameterVAE: parameters, noise, spare, oscillator, ball-drops, theoph, curves, "
            "simulated-curves, bands, diagnosis, comparison, logit-ablation, kl-ablation or time. "
            "For MechanismMoE: synthetic, sample-efficiency, impurity, "
            "sparse, jumps, cart-pole, poster, contacts, regime-noise, least-squares, nctrl, activities, "
            "unlabelled-activities, gait, gait-baselines, performers, vehicles or vehicle-baselines."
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
    with plain_errors("Run the same command to go on."):
        from crl.reproduce import runner
        from crl.reproduce.catalog import EXPERIMENTS

        if name not in EXPERIMENTS:
            raise ValueError(f"There is no experiment {name!r}. Choose from: {', '.join(EXPERIMENTS)}.")
        experiment = EXPERIMENTS[name]
        systems = {case["system"] for case in experiment.cases if "system" in case}
        if unknown := set(system or ()) - systems:
            raise ValueError(f"{name} does not use the system {min(unknown)!r}. It uses: {sorted(systems)}.")
        if experiment.needs and not (data / experiment.needs).is_file():
            raise ValueError(
                f"{name} needs {data / experiment.needs}. Point --data at the folder of recordings."
            )

        cases = [case for case in experiment.cases if not system or case["system"] in system]
        experiment = experiment._replace(cases=cases, seeds=seeds or experiment.seeds)
        results = runner.run(
            experiment, output / f"{name}.csv", jobs, **{"data": data} if experiment.needs else {}
        )
        print(runner.tabulate(results, experiment))
        print(f"Medians, with the range over the seeds. Every fit is in {output / name}.csv")

"""Times training on the CPU and on a GPU, and prints Markdown: python -m bench.gpu_fits"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from crl import MechanismMoE, ParameterVAE
from crl.reproduce import demo
from crl.reproduce.scoring import score
from crl.systems import WindowProcess, simulate
from crl.training import Trainer, capture, check_device
from crl.training.phase import Loss
from crl.training.step import Step

from .markdown import machine, milliseconds, table

# The first 20 steps of a phase differ from the rest. After them, every 20 hold one renewal of the eigenbases.
_UNTIMED_STEPS, _TIMED_STEPS = 28, 40
_LEAST_SECONDS_FOR_THE_CPU = 10


class _EnoughError(Exception):
    """Ends a fit that has shown all that is wanted of it."""


class Progress(NamedTuple):
    times: list[float]  # Seconds from the start of the fit to each of its steps.
    seconds: float
    mcc: float | None  # None if it ran out of time.


def seconds_a_step(fit: Callable[[], object], phases: list[str], captured: bool) -> list[float]:
    """Times the real steps of those phases, halfway through their schedules. It skips the other phases."""
    seconds: dict[str, float] = {}

    def run(trainer: Trainer, phase: str, module: nn.Module, loss: Loss, *_: Any, **options: Any) -> int:
        if phase in phases:
            step = Step(module, loss, options.get("anneal"), trainer.job)
            for n in range(_UNTIMED_STEPS + _TIMED_STEPS):
                if n == _UNTIMED_STEPS:
                    step.all_finite()  # It waits for the device.
                    start = time.perf_counter()
                step.take(0.5 if n else 0, 1e-4)
            finite = step.all_finite()
            seconds[phase] = (time.perf_counter() - start) / _TIMED_STEPS if finite else math.nan
        if len(seconds) == len(phases):
            raise _EnoughError
        return 0

    with (
        nullcontext() if captured else mock.patch.object(capture, "recorder_for", return_value=None),
        mock.patch.object(Trainer, "run", run),
        mock.patch("crl.parameters.align._STEPS", 0),
        suppress(_EnoughError),
    ):
        fit()
    return [seconds[phase] for phase in phases]


def step_table(device: str) -> list[str]:
    states, steady = simulate("local_particle", 200).states, WindowProcess(seed=0).pure(1000)
    cases: dict[str, tuple[Any, tuple[Any, ...], list[str]]] = {
        "ParameterVAE": (ParameterVAE(3, lag=1), (states,), ["explore", "sharpen", "prune"]),
        "ParameterVAE, paper": (ParameterVAE(3, lag=1, recipe="paper"), (states,), ["open", "prune"]),
        "MechanismMoE": (MechanismMoE(8), (steady.observations, steady.regimes), ["fit", "prune"]),
    }
    rows = []
    for name, (model, data, phases) in cases.items():
        columns = [
            seconds_a_step(partial(model.set_params(device=where).fit, *data), phases, captured)
            for where, captured in (("cpu", False), (device, False), (device, True))
        ]
        for phase, cpu, eager, replayed in zip(phases, *columns, strict=True):
            rows.append([name, phase, *map(milliseconds, (cpu, eager, replayed)), f"{cpu / replayed:.1f}×"])
    return table(["model", "phase", "CPU, ms", "eager, ms", "captured, ms", "against the CPU"], rows)


def follow_demo(device: str, seconds: float) -> Progress:
    train, test = demo.simulations(0)
    take, times, start = Step.take, [], time.perf_counter()

    def timed(step: Step, fraction: float, rate: float) -> bool:
        times.append(time.perf_counter() - start)
        if times[-1] > seconds:
            raise _EnoughError
        return take(step, fraction, rate)

    with mock.patch.object(Step, "take", timed), suppress(_EnoughError):
        model = demo.estimator(0, device).fit(train.states)
        return Progress(times, time.perf_counter() - start, score(model, test)["mcc"])
    return Progress(times, times[-1], None)


def demo_table(device: str, end: float) -> list[str]:
    """A fit that runs out of time is compared over the steps that both have taken."""
    gpu = follow_demo(device, end - time.perf_counter() - _LEAST_SECONDS_FOR_THE_CPU)
    cpu = follow_demo("cpu", end - time.perf_counter())
    rows = [
        [name, str(len(fit.times)), f"{fit.seconds:.1f}", f"{fit.mcc:.3f}" if fit.mcc else "unfinished"]
        for name, fit in ((device, gpu), ("cpu", cpu))
    ]
    if cpu.mcc and gpu.mcc:
        extent, ratio = "the whole fit", cpu.seconds / gpu.seconds
    else:
        common = min(len(cpu.times), len(gpu.times))
        extent, ratio = f"the first {common} steps", cpu.times[common - 1] / gpu.times[common - 1]
    verdict = f"Over {extent}, {device} is {ratio:.1f} times as fast as the CPU. The target is 5."
    return [*table(["the demo's fit on", "steps", "seconds", "MCC"], rows), "", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu rehearses it without a GPU (cuda)")
    parser.add_argument("--seconds", type=float, default=80, help="when to cut the fits short (80)")
    arguments = parser.parse_args()
    device, end = arguments.device, time.perf_counter() + arguments.seconds
    try:
        chosen = check_device(device)
    except ValueError as error:
        parser.error(str(error))
    card = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else "No GPU"
    with warnings.catch_warnings(record=True) as caught:
        print(f"{card}. {machine()}", "", *step_table(device), "", sep="\n", flush=True)
        print(*demo_table(device, end), sep="\n")
    # After a failed capture, the figures for "captured" are those of eager steps.
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"\n**Warning:** {message}")


if __name__ == "__main__":
    main()

"""Reads, fits and writes. Bad input raises ValueError before any training."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from crl.io import Dataset
from crl.io.dataset import load as read
from crl.io.formats import find_files
from crl.io.table import Notes
from crl.io.trials import Layout
from crl.mechanisms.estimator import MechanismMoE
from crl.parameters.estimator import ParameterVAE
from crl.runs import folder, mixing, parameters
from crl.runs.answer import Answer
from crl.saving.models import load
from crl.training import check_device

_MOST_VARIABLES, _MOST_PARAMETERS, _MOST_REGIMES, _USUAL_LATENTS = 256, 64, 64, 8


class Request(NamedTuple):
    output: Path
    layout: Layout
    command: str  # As it would be typed.
    say: Callable[[str], None]
    resume: bool = False
    overwrite: bool = False


def find_parameters(request: Request, files: list[str], model: ParameterVAE) -> bool:
    """Returns whether training ran to its end."""
    with _started(request, model) as run:
        if run is None:
            return True
        data = read(files, request.layout, least=6 if model.lag == "auto" else int(model.lag) + 2)
        run.say(str(data))
        if len(data.columns) > _MOST_VARIABLES or model.n_params > _MOST_PARAMETERS:
            raise ValueError(
                f"The limits are {_MOST_VARIABLES} columns and {_MOST_PARAMETERS} parameters. Choose fewer, "
                "with --columns and --n-params."
            )
        if (count := len(set(data.groups))) < (least := max(4, model.n_params + 2)):
            raise ValueError(
                f"Parameters are what differs between recordings. Finding {model.n_params} takes at least "
                f"{least}, and there are {count}. If a file holds several, name their column with --trial."
            )
        run.fit(model, data.X, data.inputs, data.groups)
        if run.leads:
            settings = folder.Settings(request.command, data._layout, [])
            _write(request, parameters.answer(model, data), {"The data": data}, model, settings)
        return model.diagnose().stop_reason is None


def find_mixing(
    request: Request, regimes: list[tuple[str, str]], on: list[str], active: list[str], model: MechanismMoE
) -> bool:
    """`regimes` are pairs of a name and a source. With `n_latents` at 0, that is chosen here."""
    with _started(request, model) as run:
        if run is None:
            return True
        names, labels = _label_files(regimes)
        if unknown := [name for name in active if name not in names]:
            raise ValueError(f"--active names {unknown[0]!r}, but the regimes are {', '.join(names)}.")
        if len(active := list(dict.fromkeys(active)) or names) < 2:
            raise ValueError("--active needs two regimes or more. Give it once for each.")
        layout = request.layout
        steady = read([source for _, source in regimes], layout, least=model.lag + 2)
        steady = replace(steady, _layout=replace(steady._layout, objects=()))
        run.say(f"To learn from:\n{steady}")
        drifting = read(on, layout, steady._layout, model.lag + 2)
        run.say(f"\nTo follow:\n{drifting}")
        owners = {name: labels[path.resolve()] for name, path in steady._files.items() if path}
        if empty := [name for name in names if name not in owners.values()]:
            raise ValueError(f"No usable recording is left of the regime {empty[0]!r}. See the notes above.")
        model.n_latents = model.n_latents or _count_latents(steady)
        run.fit(model, steady.X, [owners[name] for name in steady.groups], steady.inputs, steady.groups)
        if run.leads:
            settings = folder.Settings(request.command, steady._layout, active)
            described = {"The recordings that were followed": drifting, "The regimes' recordings": steady}
            _write(request, mixing.answer(model, drifting, active), described, model, settings)
        return model._diagnosis.stop_reason is None


def apply(request: Request, run: Path, files: list[str]) -> None:
    settings, model = folder.read_settings(run), load(run)
    if (request.output / folder.MODEL).exists() or (request.output / folder.CHECKPOINT).exists():
        raise ValueError(f"{request.output} holds a fitted run. Choose another --output.")
    folder.claim(request.output, False, request.overwrite)
    finds_parameters = isinstance(model, ParameterVAE)
    data = read(files, request.layout, settings.layout, (model.lag_ if finds_parameters else model.lag) + 2)
    request.say(str(data))
    folder.create(request.output)
    answer = (
        parameters.answer(model, data) if finds_parameters else mixing.answer(model, data, settings.active)
    )
    _write(
        request._replace(command=f"{settings.command}\n{request.command}"), answer, {"The data": data}, model
    )


class _Run(NamedTuple):
    request: Request
    leads: bool  # Of several ranks, the first speaks and writes.

    def say(self, text: str) -> None:
        if self.leads:
            self.request.say(text)

    def fit(self, model: Any, *data: Any) -> None:
        checkpoint, distributed = self.request.output / folder.CHECKPOINT, dist.is_initialized()
        folder.create(self.request.output)
        if self.leads and not self.request.resume:
            checkpoint.unlink(missing_ok=True)
        if distributed:
            dist.barrier()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The report says the same.
            model.fit(*data, checkpoint=checkpoint, distributed=distributed)


@contextmanager
def _started(request: Request, model: Any) -> Iterator[_Run | None]:
    """Joins the other processes under torchrun. Yields None if the run is finished already."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    if several and model.device == "cuda":
        model.device = f"cuda:{os.environ['LOCAL_RANK']}"
    if (device := check_device(model.device)).type == "cuda":
        torch.cuda.set_device(device)
    if several:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        run = _Run(request, not several or dist.get_rank() == 0)
        if not (wanted := folder.claim(request.output, request.resume, request.overwrite)):
            run.say(f"{request.output} holds a finished run, so there is nothing to resume.")
        yield run if wanted else None
    finally:
        if several:
            dist.destroy_process_group()


def _label_files(regimes: list[tuple[str, str]]) -> tuple[list[str], dict[Path, str]]:
    names, labels = list(dict.fromkeys(name for name, _ in regimes)), dict[Path, str]()
    if not 2 <= len(names) <= _MOST_REGIMES:
        raise ValueError(f"A mixture needs 2 to {_MOST_REGIMES} regimes. Give --regime NAME=FILES for each.")
    if len(set(header := mixing.header(names))) < len(header):
        raise ValueError(f"The table's columns would be {', '.join(header)}. Rename the regime that clashes.")
    for name, source in regimes:
        for file in find_files([source], Notes()):
            if labels.setdefault(file.path.resolve(), name) != name:
                raise ValueError(f"{file.path} is in two regimes. Each file must stay in one throughout.")
    return names, labels


def _count_latents(data: Dataset) -> int:
    rows = np.concatenate([x[:: 1 + len(x) // 1000] for x in data.X[:: 1 + len(data.X) // 100]])
    spread = rows.std(0)
    singular = np.linalg.svd((rows - rows.mean(0)) / np.where(spread > 0, spread, 1), compute_uv=False)
    return max(1, min(_USUAL_LATENTS, int(np.sum(singular > 1e-4 * singular[0]))))


def _write(
    request: Request,
    answer: Answer,
    described: dict[str, Dataset],
    model: Any,
    settings: folder.Settings | None = None,
) -> None:
    output, page, written = request.output, answer.page, [answer.file, folder.REPORT]
    for title, data in described.items():
        page.heading(title)
        page.items(str(data).splitlines())
    page.heading("To repeat this run")
    page.code(request.command)
    chosen = {**model.get_params(), "lag": getattr(model, "lag_", model.lag)}
    page.paragraph(", ".join(f"{name} {value}" for name, value in chosen.items() if name != "verbose") + ".")
    page.paragraph(f"sparse-attn {_version()}, torch {torch.__version__}, {torch.get_num_threads()} threads.")
    if settings is not None:
        model.save(output / folder.MODEL)
        folder.write_settings(output, settings)
        written += [folder.MODEL, folder.SETTINGS]
    folder.write_table(output / answer.file, answer.table)
    page.write(output / folder.REPORT)
    folder.finish(output, written)
    request.say(
        "\n".join(["", *answer.summary, "", f"Wrote {output / answer.file} and {output / folder.REPORT}"])
    )


def _version() -> str:
    try:
        return metadata.version("sparse-attn")
    except metadata.PackageNotFoundError:
        return "from source"

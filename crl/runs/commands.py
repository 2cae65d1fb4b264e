"""Reads, fits and writes. Bad input raises ValueError before any training."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

from crl import models
from crl.io import Dataset
from crl.io.annotations import read_intervals
from crl.io.plan import Layout
from crl.io.reading import read_dataset as read
from crl.io.views import read_views
from crl.mechanisms.estimator import MechanismMoE
from crl.mechanisms.sequences import check_jump_rate
from crl.parameters.estimator import ParameterVAE
from crl.runs import folder, lessons, mixing, parameters, resuming, settings
from crl.runs.answer import Answer
from crl.runs.page import REPEAT
from crl.runs.tables import write_table
from crl.storage import archive
from crl.training import check_device

_MOST_VARIABLES, _MOST_PARAMETERS, _USUAL_LATENTS = 256, 64, 8


class Request(NamedTuple):
    output: Path
    layout: Layout
    command: str  # As it would be typed.
    say: Callable[[str], None]
    resume: bool = False
    overwrite: bool = False


def find_parameters(request: Request, files: list[str], model: ParameterVAE) -> bool:
    """Returns whether training ran to its end."""
    with _started(request, model, folder.PARAMETERS) as run:
        model._check_settings()
        least = 6 if model.lag == "auto" else int(model.lag) + 2
        wishes = {
            "only_even": model._needs_steps,
            "only_recorded": model._needs_rollouts,
            "both": model.lag == "auto",
        }
        even, recorded, obstacle = read_views(files, request.layout, least, **wishes)
        views = [view for view in (even, recorded) if view is not None]
        run.say(str(data := views[0]))
        count = 1 if model.n_params == "auto" else model.n_params
        if len(data.columns) > _MOST_VARIABLES or count > _MOST_PARAMETERS:
            raise ValueError(
                f"The limits are {_MOST_VARIABLES} columns and {_MOST_PARAMETERS} parameters. Choose fewer, "
                "with --columns and --n-params."
            )
        if (recordings := len(set(data.groups))) < (least := max(4, count + 2)):
            raise ValueError(
                f"Parameters are what differs between recordings. Finding {count} takes at least {least}, "
                f"and there are {recordings}. If a file holds several, name their column with --trial."
            )
        wanted = settings.Settings(request.command, data.plan, [], resuming.fingerprint(model, views))
        if (converged := run.prepare(wanted, views)) is not None:
            return converged
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The report says the same.
            data, folds = parameters.fit(model, even, recorded, obstacle, run.folder.checkpoint)
        if run.leads:
            answer = parameters.answer(model, data, folds)
            _write(request, answer, {"The data": data}, model, wanted._replace(plan=data.plan))
        return model.diagnose().stop_reason is None


def find_mixing(
    request: Request,
    lesson: lessons.Lesson,
    on: list[str],
    active: list[str],
    model: MechanismMoE,
    manner: mixing.Manner,
) -> bool:
    """With `n_latents` at 0, that is chosen here. Without `on`, the recordings to learn from are followed."""
    with _started(request, model, folder.MIXING, folder.SEGMENTS) as run:
        check_jump_rate(manner.jump_rate)
        names, files = lessons.label_files(lesson.regimes) if lesson.regimes else ([], {})
        intervals = read_intervals(lesson.intervals) if lesson.intervals else None
        steady = read(lesson.sources, request.layout, least=model.lag + 2, label=lesson.label, keep_gaps=True)
        steady = replace(steady, plan=replace(steady.plan, layout=replace(steady.plan.layout, objects=())))
        run.say(f"To learn from:\n{steady}")
        drifting = read(on, request.layout, steady.plan, model.lag + 2, keep_gaps=True) if on else steady
        if on:
            run.say(f"\nTo follow:\n{drifting}")
        regime_of: Any = None
        if lesson.regimes:
            regime_of = lessons.by_file(steady, names, files)
        elif lesson.n_regimes:
            names = list(map(str, range(lesson.n_regimes)))
        else:
            names, regime_of = lessons.by_frame(steady, intervals, lesson.unlabelled)
        if unknown := [name for name in active if name not in names]:
            raise ValueError(f"--active names {unknown[0]!r}, but the regimes are {', '.join(names)}.")
        if len(active := list(dict.fromkeys(active)) or names) < 2:
            raise ValueError("--active needs two regimes or more. Give it once for each.")
        model.n_latents, both = model.n_latents or _count_latents(steady), [steady, drifting]
        problem = resuming.fingerprint(model, both, regime_of, active, manner)
        wanted = settings.Settings(request.command, steady.plan, active, problem)
        if (converged := run.prepare(wanted, both)) is not None:
            return converged
        run.fit(model, steady, steady.X, regime_of, steady.inputs, steady.groups)
        if run.leads:
            described = {"The recordings that were followed": drifting, "The regimes' recordings": steady}
            answer = mixing.answer(model, drifting, active, manner)
            _write(request, answer, described if on else {"The data": steady}, model, wanted)
        return model._diagnosis.stop_reason is None


def apply(request: Request, run: Path, files: list[str], manner: mixing.Manner) -> None:
    """The report omits the run's own command, which names the recordings of other people."""
    (saved, model), output = folder.Folder(run).open(), folder.Folder(request.output)
    finds_parameters = isinstance(model, ParameterVAE)
    if (check_jump_rate(manner.jump_rate) is not None or manner.causal) and finds_parameters:
        raise ValueError("--causal and --jump-rate serve only a run of `crl mixing`. Leave them out.")
    with output.locked():
        tables = [folder.PARAMETERS] if finds_parameters else [folder.MIXING, folder.SEGMENTS]
        output.claim([*tables, folder.REPORT], False, request.overwrite)
        least = (model.lag_ if finds_parameters else model.lag) + 2
        keep_gaps = not finds_parameters and model._fitted.evidence.signatures is not None
        data = read(files, request.layout, saved.plan, least, keep_gaps=keep_gaps)
        request.say(str(data))
        output.spare(data._files.values())
        answer = (
            parameters.answer(model, data)
            if finds_parameters
            else mixing.answer(model, data, saved.active, manner)
        )
        _write(request, answer, {"The data": data}, model)


class _Run:
    def __init__(self, request: Request, tables: tuple[str, ...]) -> None:
        self.request, self.folder = request, folder.Folder(request.output)
        self.files = [*tables, folder.REPORT, folder.MODEL, folder.SETTINGS]
        self.leads = not dist.is_initialized() or dist.get_rank() == 0  # The first rank speaks and writes.
        self.finished = False  # Whether --resume found a finished run. The first rank knows.

    def say(self, text: str) -> None:
        if self.leads:
            self.request.say(text)

    def claim(self, locks: ExitStack) -> None:
        def decide() -> None:
            locks.enter_context(self.folder.locked())
            self.finished = self.folder.claim(self.files, self.request.resume, self.request.overwrite)

        self._as_leader(decide)

    def prepare(self, wanted: settings.Settings, data: list[Dataset]) -> bool | None:
        """Returns None if there is a fit to do, and else whether the finished one ran to its end."""

        def decide() -> bool | None:
            self.folder.spare(path for each in data for path in each._files.values())
            if self.finished:
                model = resuming.finished_model(self.folder, wanted)
                if all((self.folder.path / name).exists() for name in self.files):
                    self.say(f"{self.folder.path} holds this run, finished, so there is nothing to resume.")
                    return model._diagnosis.stop_reason is None
                self.folder.claim(self.files, False, True)
            if not self.request.resume and self.folder.owns(folder.CHECKPOINT):
                self.folder.checkpoint.unlink()
            return None

        return self._as_leader(decide)

    def fit(self, model: Any, data: Dataset, *arguments: Any) -> None:
        names = {"names": data.token_names, "input_names": data.input_names}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The report says the same.
            model.fit(
                *arguments, **names, checkpoint=self.folder.checkpoint, distributed=dist.is_initialized()
            )

    def _as_leader(self, decide: Callable[[], bool | None]) -> bool | None:
        """The first rank alone looks at the folder. The others wait, and get its answer or its error."""
        if not dist.is_initialized():
            return decide()
        outcome: list[Any] = [None]
        try:
            outcome[0] = decide() if self.leads else None
        except (OSError, ValueError) as error:
            outcome[0] = str(error)
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], str):
            raise ValueError(outcome[0])
        return outcome[0]


@contextmanager
def _started(request: Request, model: Any, *tables: str) -> Iterator[_Run]:
    """Joins the other processes under torchrun, and holds the folder from before the reading to the end."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    if several and model.device == "cuda":
        model.device = f"cuda:{os.environ['LOCAL_RANK']}"
    if (device := check_device(model.device)).type == "cuda":
        torch.cuda.set_device(device)
    with ExitStack() as stack:
        if several:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        run = _Run(request, tables)
        run.claim(stack)
        yield run


def _count_latents(data: Dataset) -> int:
    rows = np.concatenate([x[:: 1 + len(x) // 1000] for x in data.X[:: 1 + len(data.X) // 100]])
    rows = pd.DataFrame(rows).ffill().bfill().fillna(0).to_numpy()
    spread = rows.std(0)
    singular = np.linalg.svd((rows - rows.mean(0)) / np.where(spread > 0, spread, 1), compute_uv=False)
    return max(1, min(_USUAL_LATENTS, int(np.sum(singular > 1e-4 * singular[0]))))


def _write(
    request: Request,
    answer: Answer,
    described: dict[str, Dataset],
    model: Any,
    fitted: settings.Settings | None = None,
) -> None:
    output, page, files = request.output, answer.page, folder.Folder(request.output)
    for title, data in described.items():
        page.heading(title)
        page.items(str(data).splitlines())
    page.heading(REPEAT)
    page.code(request.command)
    chosen = {**model.get_params(), "lag": getattr(model, "lag_", model.lag)}
    shown = {
        name: value
        for name, value in chosen.items()
        if name != "verbose" and value is not None and value != () and value is not False
    }
    page.paragraph(", ".join(f"{name} {value}" for name, value in shown.items()) + ".")
    page.paragraph(f"sparse-attn {_version()}, torch {torch.__version__}, {torch.get_num_threads()} threads.")
    with files.writing() as draft:
        for name, table in ((answer.file, answer.table), *answer.more):
            write_table(draft(output / name), table)
        page.write(draft(output / folder.REPORT))
        if fitted is not None:
            (saved := draft(output / folder.MODEL)).write_bytes(archive.serialise(*models.take_apart(model)))
            settings.write(draft(output / folder.SETTINGS), fitted._replace(model=archive.checksum(saved)))
    if fitted is not None and files.owns(folder.CHECKPOINT):
        files.checkpoint.unlink()  # Last, so that --resume mends whatever a kill leaves before this.
    request.say(
        "\n".join(["", *answer.summary, "", f"Wrote {output / answer.file} and {output / folder.REPORT}"])
    )


def _version() -> str:
    try:
        return metadata.version("sparse-attn")
    except metadata.PackageNotFoundError:
        return "from source"

"""Runs an experiment's fits side by side, and keeps each one's result as soon as it is there."""

import math
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from rich.console import Console
from rich.progress import track

from crl.storage.atomic import replacing
from crl.storage.locking import locked

Case = dict[str, Any]
Figures = dict[str, float]


class Experiment(NamedTuple):
    fit: Callable[..., Figures]  # Takes a case's settings and a seed, and `data` if it needs a file.
    cases: Sequence[Case]
    seeds: int
    needs: str | None = None  # A file within the folder of real recordings.
    published: Sequence[tuple[Case, Figures]] = ()  # The authors' figures, for the cases that have any.
    # Draws the results into their folder. A fit then gets that `folder` too, for what the pictures need.
    draw: Callable[[pd.DataFrame, Path], None] | None = None


def run(experiment: Experiment, table: Path, jobs: int, **arguments: Any) -> pd.DataFrame:
    """Adds to `table` the fits that it lacks, and returns all that it holds."""
    with locked([table]):
        _complete(experiment, table, jobs, arguments | ({"folder": table.parent} if experiment.draw else {}))
        results = pd.read_csv(table)
        if experiment.draw:
            experiment.draw(results, table.parent)
        return results


def _complete(experiment: Experiment, table: Path, jobs: int, arguments: dict[str, Any]) -> None:
    labels = [*experiment.cases[0], "seed"]
    done = [_key(row, labels) for row in _read(table, labels)]
    wanted = [{**case, "seed": seed} for seed in range(experiment.seeds) for case in experiment.cases]
    missing = [case for case in wanted if _key(case, labels) not in done]
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        fits = [pool.submit(_fit, experiment.fit, case, arguments) for case in missing]
        for fit in track(as_completed(fits), table.stem, len(fits), console=Console(stderr=True)):
            row = fit.result()
            rows = [*_read(table, labels), row]  # Read anew, in case it was edited during the fit.
            with replacing(table) as partial:
                pd.DataFrame(rows).sort_values(labels).to_csv(partial, index=False, float_format="%.4g")
    finally:
        pool.shutdown(cancel_futures=True)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each case, with every figure's median and range over the seeds."""
    columns = list(results.columns)
    labels, figures = columns[: columns.index("seed")], columns[columns.index("seed") + 1 :]
    groups = results.groupby(labels) if labels else results.groupby(lambda _: 0)

    def cell(values: pd.Series) -> str:
        median, low, high = (f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in values.quantile([0.5, 0, 1]))
        return median if low == high else f"{median} ({low}–{high})"

    return groups[figures].agg(cell).assign(seeds=groups.size()).reset_index(drop=not labels)


def tabulate(results: pd.DataFrame, experiment: Experiment) -> str:
    """The summary as text. With published figures, it has a column for each case and theirs beside it."""
    summary, labels = summarise(results), list(experiment.cases[0])
    if not experiment.published:
        return summary.to_string(index=False)
    columns = {}
    for row in summary.to_dict("records"):
        key = _key(row, labels)
        name = " ".join(key) or "ours"
        columns[name] = {figure: cell for figure, cell in row.items() if figure not in labels}
        for case, figures in experiment.published:
            if _key(case, labels) == key:
                columns[f"published ({name})" if labels else "published"] = dict(figures.items())
    return pd.DataFrame(columns, dtype=object).fillna("").rename_axis(columns=" ".join(labels)).to_string()


def _key(row: dict[Any, Any], labels: list[str]) -> list[str]:
    """A fit's settings as the table spells them."""
    return [f"{row[label]:.4g}" if isinstance(row[label], float) else str(row[label]) for label in labels]


def _read(table: Path, labels: list[str]) -> list[Any]:
    if not table.exists():
        return []
    try:
        results = pd.read_csv(table)
        if list(results.columns[: len(labels)]) != labels:
            raise ValueError(f"its first columns are not {labels}")
        if results.isna().any(axis=None):
            raise ValueError("it has empty cells")
        results[results.columns[len(labels) - 1 :]].astype(float)
        if results.columns[-1] != "seconds":
            raise ValueError("its last column is not 'seconds'")
        numbers = results.select_dtypes("float").to_numpy().flat
        if not all(math.isclose(float(f"{x:.4g}"), x) for x in numbers):
            raise ValueError("it has more digits than this command writes, and they would be lost")
    except ValueError as error:
        raise ValueError(f"Cannot resume from {table}: {error}. Move it, or choose another folder.") from None
    return results.to_dict("records")


def _fit(fit: Callable[..., Figures], case: Case, arguments: dict[str, Any]) -> dict[str, Any]:
    """On one thread, so that its processor time is the time that it takes on an idle machine."""
    torch.set_num_threads(1)
    start = time.process_time()
    return {**case, **fit(**case, **arguments), "seconds": round(time.process_time() - start)}

"""The front door: from files to tables, from tables to a plan, and by the plan to recordings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from crl.io.building import DatasetBuilder
from crl.io.cells import shared_memory_pool
from crl.io.dataset import Dataset
from crl.io.files import find_files
from crl.io.formats.dataframe import from_frame
from crl.io.formats.text import Source
from crl.io.options import make_layout
from crl.io.plan import Layout, Plan
from crl.io.planning import Planner
from crl.io.table import LEAST_FRAMES


def read(
    sources: Any,
    *,
    time: str | None = None,
    trial: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    inputs: str | Sequence[str] = (),
    labels: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    units: Mapping[str, str] | None = None,
    objects: Mapping[str, Sequence[str]] | None = None,
    rate: float | None = None,
    file_rate: float | None = None,
    window: int | None = None,
    array: str | None = None,
    sheet: str | None = None,
    header: int | str | None = None,
    separator: str | None = None,
    layout: str | None = None,
    empty_rows: str | None = None,
    dates: str | None = None,
    decimal: str | None = None,
    clock: str | None = None,
    missing: Sequence[float | str] | None = None,
    up: str | None = None,
    plan: Source | None = None,
    resample: bool = True,
    like: Dataset | None = None,
) -> Dataset:
    """Reads recordings in any of the formats of docs/recordings.md.

    Parameters
    ----------
    sources : a file, a folder, a glob or a DataFrame, or a list of them
    time, trial : column names
        By default they are known by their names, such as "time" and "trial". With ``time="none"``, the rows
        count.
    columns, inputs : column names or patterns
        What is modelled, by default every other column of numbers, and the known drives.
    labels, ignore : column names or patterns
        What describes a whole recording, and what to leave out.
    units : dict from columns to units
        That of the time scales it. No other column is converted.
    objects : dict from names to columns
        Groups the columns, as many for each object.
    rate : float
        The frames a second to resample to. By default it is chosen from the signal.
    file_rate : float
        The rate of files without a time column.
    window : int
        Cuts recordings into windows of this many frames.
    array, sheet : str
        Which array of an NPZ, MAT or HDF5 file to read, and which sheet of a workbook.
    header : int or str
        The header's line, counted from 1, or lines such as "2-4", or "none".
    separator : str
        One character, "tab" or "space".
    layout : "long", "columns", "rows", "transposed" or "blocks"
        Whether a row is a frame, a column or a row is a recording, a row is a variable, or recordings follow
        each other with no column to tell them apart.
    empty_rows : "skip" or "missing"
        Whether an empty row in a table without times is a lost frame.
    dates : "day-first" or "month-first"
    decimal : "." or ","
    clock : "mm:ss" or "hh:mm"
        What times such as 12:30 mean, where the file leaves that open.
    missing : numbers and words
        Those that stand for a missing value. By default, placeholders such as -999 are recognised.
    up : "y" or "z"
        The vertical axis of a BVH or AMC file. By default it is found from the legs and the floor.
    plan : path
        A TOML file that holds any of the options above. Those that are given here override it.
    resample : bool
        If False, each recording comes whole, with the values and times that were recorded, and NaN for what
        is missing.
    like : Dataset
        Takes its columns and rate, so that a model fitted to it serves these recordings too.
    """
    given = {name: value for name, value in locals().items() if name not in ("sources", "plan", "like")}
    return read_dataset(sources, make_layout(given, plan), None if like is None else like.plan)


@shared_memory_pool()
def read_dataset(
    sources: Any,
    asked: Layout,
    earlier: Plan | None = None,
    least: int = LEAST_FRAMES,
    label: str | None = None,
    keep_gaps: bool = False,
) -> Dataset:
    """`least` is the number of frames below which a resampled piece is of no use.

    `label` is a column that names each row's regime. With `keep_gaps`, a long gap in only some columns stays
    NaN.
    """
    if label is not None:
        asked = replace(asked, ignore=(*asked.ignore, label))
    builder = DatasetBuilder(Planner(asked, earlier), least, label, keep_gaps)
    sources = list(sources) if isinstance(sources, list | tuple) else [sources]
    if sources and all(isinstance(source, pd.DataFrame) for source in sources):
        for n, frame in enumerate(sources):
            builder.add("table" + f"_{n}" * (len(sources) > 1), None, from_frame(f"DataFrame {n}", frame))
    elif sources and all(isinstance(source, str | os.PathLike) for source in sources):
        builder.add_files(find_files(sources, builder.notes))
    else:
        raise TypeError("sources must be paths, or DataFrames. Arrays go straight to an estimator's fit.")
    return builder.finish()

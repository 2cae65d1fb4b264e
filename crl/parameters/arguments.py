"""Turns what users pass as recordings into `Measurements`, and results back into that form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from crl.io.names import listed
from crl.parameters import lattice
from crl.parameters.measurements import Mask, Measurements
from crl.storage.encoding import Tree
from crl.validation import Floats, as_floats, check_groups, check_integer, check_trajectories
from crl.validation.edges import check_names, column_names

_LAYOUT = "[trajectory, time, variable] or [trajectory, time, object, feature]"


class Schema(NamedTuple):
    """What later calls must have in common with the fit."""

    frame: tuple[int, ...]
    n_inputs: int
    names: list[str] | None = None  # Of the tokens.
    input_names: list[str] | None = None
    timed: bool = False
    schedule: Floats | None = None  # The times, if all recordings had the same.

    @property
    def variables(self) -> list[str]:
        tokens = self.names or [f"x{n}" for n in range(self.frame[0])]
        if len(self.frame) == 1:
            return tokens
        return [f"{token}[{n}]" for token in tokens for n in range(self.frame[1])]

    @property
    def drives(self) -> list[str]:
        return self.input_names or [f"u{n}" for n in range(self.n_inputs)]

    def to_tree(self) -> Tree:
        return {
            "frame": self.frame,
            "n_inputs": self.n_inputs,
            "names": self.names,
            "input_names": self.input_names,
            "timed": self.timed,
            "schedule": self.schedule,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Schema":
        return cls(**tree)._replace(frame=tuple(tree["frame"]))


def inputs_in_place_of_y(X: Any, y: Any, inputs: Any) -> Any:
    """The second argument is the inputs if it has a row for each frame. A Pipeline puts its targets there."""
    if y is None or not np.iterable(y) or isinstance(y, pd.DataFrame) or next(iter(y), None) is None:
        return inputs
    own = np.shape(next(iter(y)))
    frames = np.shape(next(iter(X), ()))[:1] if np.iterable(X) else ()
    if len(own) < 2 and not (own and frames and frames[0] - own[0] in (0, 1)):
        return inputs
    if inputs is not None:
        raise TypeError("The inputs were given twice: as the second argument, and as inputs=.")
    return y


def read_first(
    X: Any, inputs: Any, times: Any, groups: Any, names: Any, input_names: Any
) -> tuple[Measurements, Schema]:
    X, inputs = (_in_order(x, _columns(x), what) for x, what in ((X, "X"), (inputs, "inputs")))
    data, frame = _read(X, inputs, times, groups)
    count = data.inputs[0].shape[1]
    for what, parts in (("X", data.values), ("inputs", data.inputs)):
        if (empty := np.isnan(np.concatenate(parts)).all(0)).any():
            raise ValueError(f"Column {empty.argmax()} of {what} is NaN throughout. Leave it out.")
    longest = max(data.times, key=len)
    alike = times is not None and all(np.array_equal(t, longest[: len(t)]) for t in data.times)
    schema = Schema(
        frame,
        count,
        check_names(column_names(X) if names is None else names, frame[0], "names"),
        check_names(column_names(inputs) if input_names is None else input_names, count, "input_names"),
        times is not None,
        longest if alike else None,
    )
    return data, schema


def read_like(schema: Schema, X: Any, inputs: Any, times: Any, groups: Any, step: float) -> Measurements:
    """Without times, the frames follow the fitted schedule, or else lie `step` apart."""
    if inputs is None and schema.n_inputs:
        raise ValueError(f"The model was fitted with {schema.n_inputs} inputs. Pass inputs here as well.")
    X, inputs = _in_order(X, schema.names, "X"), _in_order(inputs, schema.input_names, "inputs")
    if times is None and schema.timed:
        if schema.schedule is None:
            raise ValueError(
                "The model was fitted with times that differ between recordings. Pass times here as well. "
                "Within scikit-learn, that takes sklearn.set_config(enable_metadata_routing=True)."
            )
        times = schema.schedule
    data, frame = _read(X, inputs, times, groups, step)
    if frame != schema.frame:
        raise ValueError(f"A frame of X has shape {list(frame)}, but the fit had {list(schema.frame)}.")
    if (count := data.inputs[0].shape[1]) != schema.n_inputs:
        raise ValueError(f"inputs has {count} columns, but the fit had {schema.n_inputs} inputs.")
    return data


def cut_at_resets(data: Measurements, dones: Any) -> tuple[Measurements, np.ndarray]:
    """The stretches between the marked resets, and the first of them in each trajectory."""
    if dones is None:
        return data, np.arange(len(data))
    marks = check_trajectories(dones, "dones", [1, 2], "[trajectory, time]")
    if len(marks) != len(data):
        raise ValueError(f"dones has {len(marks)} trajectories, but X has {len(data)}.")
    resets = []
    for n, (own, rows) in enumerate(zip(marks, data.rows or (), strict=True)):
        if (
            own.size != len(own)
            or len(own) < rows[-1]
            or own[rows[-1] + 1 :].any()
            or not np.isin(own, (0, 1)).all()
        ):
            raise ValueError(
                f"dones[{n}] must hold True or False for each of the {rows[-1] + 1} frames of X[{n}]."
            )
        resets.append(np.append(own, 0)[rows] > 0)
    parts, owner = lattice.cut(data, resets)
    return parts, np.searchsorted(owner, np.arange(len(data)))


def episodes(data: Measurements, dones: Any, least: int) -> Measurements:
    """The even stretches between resets and gaps that have `least` frames."""
    parts = cut_at_resets(data, dones)[0]
    whole, owner = lattice.pieces(lattice.spread_out(parts, lattice.usual_step(data))[0], least)
    if not (covered := np.isin(data.groups, parts.groups[owner])).all():
        raise ValueError(
            f"X[{covered.argmin()}] has no {least} frames without a reset or a gap. Leave it out."
        )
    return whole


def shaped_like(X: Any, schema: Schema, data: Measurements, found: Sequence[Floats]) -> Any:
    """An array like `X`, or a list of arrays or DataFrames. Padding stays NaN."""
    results = []
    for given, rows, x in zip(X, data.rows or (), found, strict=True):
        full = np.full((len(given), x.shape[1]), np.nan)
        full[rows] = x
        if isinstance(given, pd.DataFrame):
            names = schema.names if schema.names and _columns([given]) else given.columns
            results.append(pd.DataFrame(full, given.index, names)[given.columns.intersection(names)])
        else:
            results.append(full.reshape(-1, *schema.frame))
    return results if isinstance(X, list | tuple) or len(set(map(len, results))) > 1 else np.stack(results)


def with_future(data: Measurements, ahead: Any, inputs: Any, step: float) -> tuple[Measurements, list[Any]]:
    """Adds the rows of a forecast, and says where they are."""
    known = [~np.isnan(np.hstack(row)).all(1) for row in zip(data.values, data.inputs, strict=True)]
    data = data.until(np.flatnonzero(rows)[-1] + 1 for rows in known)
    last = np.array([[t[-1]] for t in data.times])
    if np.ndim(ahead) == 0:
        times = last + step * np.arange(
            1, check_integer("ahead, unless it holds times,", ahead, minimum=1) + 1
        )
    else:
        times = as_floats(ahead, "ahead")
        if times.ndim > 2 or not times.size or times.shape[:-1] not in ((), (len(data),)):
            raise ValueError(f"ahead must be a number of steps, or times [time] or [{len(data)}, time].")
        times = np.broadcast_to(times, (len(data), times.shape[-1]))
        if (early := (times <= last).any(1)).any():
            raise ValueError(
                f"ahead must lie after the end of X[{early.argmax()}], at {last[early.argmax(), 0]:g}. "
                "For earlier times, use reconstruct."
            )
    if inputs is None:
        return data.with_rows(list(times))
    drives, shape = as_floats(inputs, "future_inputs", missing=True), (*times.shape, data.inputs[0].shape[1])
    drives = (
        drives[..., None]
        if shape[2] == 1 and drives.shape in (shape[:2], shape[1:2]) and drives.shape != shape[1:]
        else drives
    )
    if drives.shape not in (shape, shape[1:]):
        raise ValueError(f"future_inputs must have shape {list(shape)}, but has {list(drives.shape)}.")
    return data.with_rows(list(times), list(np.broadcast_to(drives, shape)))


def on_log_scale(setting: Any, schema: Schema) -> Mask:
    """[variable]"""
    tokens = schema.names or [f"x{n}" for n in range(schema.frame[0])]
    chosen = np.full(len(tokens), setting is True)
    for name in () if isinstance(setting, bool) else [setting] if isinstance(setting, str) else setting:
        if name not in tokens and name not in range(len(tokens)):
            raise ValueError(f"log_scale names {name!r}, but the variables are {listed(tokens, 12)}.")
        chosen[tokens.index(name) if isinstance(name, str) else name] = True
    return chosen.repeat(np.prod(schema.frame[1:], dtype=int))


def _columns(frames: Any) -> list[str] | None:
    return column_names(frames[:1]) if isinstance(frames, list | tuple) else None


def _in_order(frames: Any, names: list[str] | None, what: str) -> Any:
    """DataFrames with named columns are matched by name."""
    if names is None or _columns(frames) is None:
        return frames
    for n, frame in enumerate(frames):
        if isinstance(frame, pd.DataFrame) and (lacking := [x for x in names if x not in frame.columns]):
            raise ValueError(
                f"{what}[{n}] has no column {lacking[0]!r}. Name its columns {names}, or pass plain arrays."
            )
    return [frame[names] if isinstance(frame, pd.DataFrame) else frame for frame in frames]


def _read(
    X: Any, inputs: Any, times: Any, groups: Any, step: float = 1.0
) -> tuple[Measurements, tuple[int, ...]]:
    trajectories = check_trajectories(X, "X", [2, 3], _LAYOUT, missing=True)
    values = [x.reshape(len(x), int(np.prod(x.shape[1:]))) for x in trajectories]
    clocks, drives = _times(times, values, step), _inputs(inputs, values)
    rows = []
    for n, (x, t) in enumerate(zip(values, clocks, strict=True)):
        if np.isnan(x).all():
            raise ValueError(f"X[{n}] has no value. Leave it out.")
        if not np.isnan(x[np.isnan(t)]).all():
            raise ValueError(f"X[{n}] has a value where times[{n}] is NaN. Give it a time, or make it NaN.")
        rows.append(np.flatnonzero(~np.isnan(t)))
        if (np.diff(t[rows[-1]]) < 0).any():
            raise ValueError(f"times[{n}] goes back. Sort that recording's rows by time.")
    padded = Measurements(values, clocks, drives, check_groups(groups, len(values)))
    return replace(padded.keep(rows), rows=rows), trajectories[0].shape[1:]


def _times(times: Any, values: list[Floats], step: float) -> list[Floats]:
    if times is None:
        return [step * np.arange(len(x), dtype=np.float64) for x in values]
    if not np.iterable(times) or isinstance(times, str) or next(iter(times), None) is None:
        raise TypeError(f"times must be an array [trajectory, time], got {times!r}.")
    times = times.to_numpy() if isinstance(times, pd.DataFrame) else times
    if np.ndim(next(iter(times))) == 0:
        shared = as_floats(times, "times", missing=True)
        clocks = [shared[: len(x)] for x in values]
    else:
        clocks = [as_floats(t, f"times[{n}]", missing=True) for n, t in enumerate(times)]
    if len(clocks) != len(values):
        raise ValueError(f"times has {len(clocks)} trajectories, but X has {len(values)}.")
    for n, (t, x) in enumerate(zip(clocks, values, strict=True)):
        if t.shape != x.shape[:1]:
            raise ValueError(f"times[{n}] has shape {list(t.shape)}, but X[{n}] has {len(x)} frames.")
    return clocks


def _inputs(inputs: Any, values: list[Floats]) -> list[Floats]:
    """The last row drives nothing, and may be left out."""
    if inputs is None:
        return [np.zeros((len(x), 0)) for x in values]
    drives = check_trajectories(inputs, "inputs", [1, 2], "[trajectory, time, input]", missing=True)
    drives = [u[:, None] if u.ndim == 1 else u for u in drives]
    if len(drives) != len(values):
        raise ValueError(f"inputs has {len(drives)} trajectories, but {len(values)} are needed.")
    for n, (u, x) in enumerate(zip(drives, values, strict=True)):
        if len(u) not in (len(x), max(1, len(x) - 1)):
            raise ValueError(f"inputs[{n}] has {len(u)} frames, but its trajectory has {len(x)}.")
    return [
        np.vstack([u, np.full_like(u[:1], np.nan)])[: len(x)] for u, x in zip(drives, values, strict=True)
    ]

"""Checks the trajectories that users pass to an estimator."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LARGEST = 1e150  # Squares must stay finite.


def as_floats(values: Any, name: str, missing: bool = False) -> Floats:
    """Takes arrays, tensors, frames and nested lists of finite real numbers, and with `missing` NaN too."""
    if "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor):  # Readers do without it.
        values = values.detach().cpu() if values.is_complex() else values.detach().cpu().double()
    if missing and isinstance(values, pd.DataFrame | pd.Series):
        values = values.to_numpy(na_value=np.nan) if values.isna().any(axis=None) else values
    elif missing and np.ma.is_masked(values):
        values = values.astype(np.float64).filled(np.nan)
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values. Fill them, or cut the recording there.")
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers, but {error}") from None
    if not (valid := (np.abs(array) < _LARGEST) | (missing and np.isnan(array))).all():
        index = np.argwhere(~valid)[0].tolist()
        if missing:
            raise ValueError(f"{name} holds {array[tuple(index)]} at {index}. Mark a missing value with NaN.")
        raise ValueError(
            f"{name} holds {array[tuple(index)]} at {index}. NaN and infinity cannot be used: "
            "fill the gap, or cut the recording there."
        )
    return array


def check_trajectories(
    values: Any, name: str, ranks: Sequence[int], layout: str, missing: bool = False
) -> list[Floats]:
    """Returns one array a trajectory. They may differ in length only, and `ranks` count their own axes."""
    if isinstance(values, pd.DataFrame | str | bytes | dict) or not np.iterable(values):
        raise TypeError(f"{name} must be an array {layout} or a list of trajectories, got {type(values)}.")
    plain = type(values) is np.ndarray and values.ndim > 1 and values.dtype.kind == "f"
    # Many short ones are slow.
    if plain and (np.abs(whole := np.array(values, np.float64)) < _LARGEST).all():
        arrays = list(whole)
    else:
        arrays = [as_floats(trajectory, f"{name}[{n}]", missing) for n, trajectory in enumerate(values)]
    if not arrays:
        raise ValueError(f"{name} holds no trajectory.")
    first = arrays[0].shape
    if len(first) not in ranks or 0 in first[1:]:
        raise ValueError(
            f"{name} must have shape {layout}, but has {[len(arrays), *first]}. "
            f"A single variable needs {name}[..., None], and a single trajectory {name}[None]."
        )
    for n, array in enumerate(arrays):
        if array.ndim != len(first) or array.shape[1:] != first[1:]:
            raise ValueError(
                f"{name}[{n}] has shape {list(array.shape)}, and {name}[0] has {list(first)}. "
                "Trajectories may differ in length only."
            )
    return arrays


def check_inputs(inputs: Any, lengths: Sequence[int], n_inputs: int | None = None) -> list[Floats]:
    """Known drives, with a row for every frame. The last one drives nothing, and may be left out."""
    if inputs is None:
        if n_inputs:
            raise ValueError(f"The model was fitted with {n_inputs} inputs. Pass inputs here as well.")
        return [np.zeros((length - 1, 0)) for length in lengths]
    arrays = check_trajectories(inputs, "inputs", [2], "[trajectory, time, input]")
    if n_inputs is not None and arrays[0].shape[1] != n_inputs:
        raise ValueError(f"inputs has {arrays[0].shape[1]} columns, but the fit had {n_inputs} inputs.")
    if len(arrays) != len(lengths):
        raise ValueError(f"inputs has {len(arrays)} trajectories, but {len(lengths)} are needed.")
    for n, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
        if len(array) not in (length, length - 1):
            raise ValueError(f"inputs[{n}] has {len(array)} frames, but its trajectory has {length}.")
    return [array[: length - 1] for array, length in zip(arrays, lengths, strict=True)]


def check_groups(groups: Any, n_trajectories: int) -> NDArray[np.intp]:
    """Numbers the groups in the order of their first trajectories."""
    if groups is None:
        return np.arange(n_trajectories)
    labels = np.asarray(groups, dtype=object)
    if labels.shape != (n_trajectories,):
        raise ValueError(
            f"groups must have one label for each of {n_trajectories} trajectories, "
            f"but has shape {list(labels.shape)}."
        )
    numbers = pd.factorize(labels)[0]
    if numbers.min() < 0:
        raise ValueError(f"groups[{numbers.argmin()}] is missing. Give every trajectory a label.")
    return numbers

"""Writes a simulation as the files that a user might bring."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl.runs.outputs import Outputs
from crl.storage.atomic import real
from crl.storage.locking import locked
from crl.systems import SYSTEMS, SparseProcess, mixing_path, simulate

_TABLES, _ARRAYS = (".csv", ".tsv", ".xlsx", ".parquet"), (".npz", ".npy", ".h5", ".hdf5", ".mat")
_MOST_FRAMES, _ROWS_IN_A_SHEET = 20_000_000, 2**20 - 1
_REGIMES, _LATENTS = 3, 4


def write(
    system: str,
    output: Path,
    count: int | None,
    steps: int | None,
    seed: int,
    truth: Path | None,
    overwrite: bool,
) -> list[str]:
    """Returns what to tell the user."""
    if system not in (*SYSTEMS, "regimes"):
        raise ValueError(f"There is no system {system!r}. Choose from: {', '.join(SYSTEMS)}, regimes.")
    if output.suffix.lower() not in _TABLES + _ARRAYS:
        raise ValueError(f"The name of the output must end in one of {', '.join(_TABLES + _ARRAYS)}.")
    steady = [output.with_stem(f"{output.stem}_regime_{n}") for n in range(_REGIMES * (system == "regimes"))]
    paths = [output, *steady, *filter(None, [truth])]
    for n, path in enumerate(paths):
        if clash := [other for other in paths[:n] if real(other) == real(path)]:
            raise ValueError(
                f"{clash[0]} and {path} are the same file. Give --output and --truth a name each."
            )
    count = count or (20 if steady else 15 if system == "oscillator" else 2000)
    if count * (steps or 300) > _MOST_FRAMES and (steps or count > _MOST_FRAMES // 200):
        raise ValueError(f"That is too many frames. Keep --recordings × --steps under {_MOST_FRAMES:,}.")

    outputs, listing = Outputs("simulate"), ", ".join(map(str, paths))
    with locked(paths):
        outputs.check(paths)
        if not overwrite and (taken := [path for path in paths if path.exists()]):
            raise ValueError(f"{taken[0]} exists. Choose another name, or add --overwrite.")
        with outputs.writing(listing) as draft:
            true, hints = _simulate(system, output, steady, count, steps, seed, draft)
            if truth is not None:
                true.to_csv(draft(truth))
    return [f"Wrote {listing}", *hints]


def _simulate(
    system: str,
    output: Path,
    steady: list[Path],
    count: int,
    steps: int | None,
    seed: int,
    draft: Callable[[Path], Path],
) -> tuple[pd.DataFrame, list[str]]:
    """Writes the recordings. Returns the truth, and hints for the user."""
    if steady:
        process, names = SparseProcess(_LATENTS, _REGIMES), [f"x{n}" for n in range(_LATENTS)]
        weights = mixing_path("linear", steps or 300, list(range(_REGIMES)), _REGIMES)
        for path, part in zip(
            steady, np.split(process.pure(count, seed=seed).observations, _REGIMES), strict=True
        ):
            _save(draft(path), part, None, names)
        _save(draft(output), process.along(weights, seed=seed).observations, None, names)
        true = pd.DataFrame(weights, columns=[f"regime_{n}" for n in range(_REGIMES)]).rename_axis("frame")
        hints = []
    else:
        runs = simulate(system, count, n_steps=steps, seed=seed)
        features = [f".{n}" for n in range(runs.states.shape[3])] if runs.states.ndim == 4 else [""]
        _save(
            draft(output),
            runs.states,
            runs.inputs,
            [token + end for token in runs.token_names for end in features],
        )
        true = pd.DataFrame(runs.parameters, columns=list(runs.parameter_names)).rename_axis("trial")
        hints = [f"The parameters are {', '.join(runs.parameter_names)}."]
        if len(features) > 1 and output.suffix.lower() in _TABLES:
            hints.append(f"Read it with: {' '.join(f'--object {token}' for token in runs.token_names)}")
    return true, hints


def _save(path: Path, states: np.ndarray, inputs: np.ndarray | None, names: list[str]) -> None:
    suffix, (count, steps) = path.suffix.lower(), states.shape[:2]
    arrays: dict[str, Any] = {"states": states, "columns": np.array(names)}
    arrays |= {} if inputs is None else {"inputs": inputs}
    if (suffix == ".npy" and inputs is not None) or (suffix == ".xlsx" and count * steps > _ROWS_IN_A_SHEET):
        raise ValueError(f"This simulation does not fit a {suffix} file. Use .npz or .csv.")
    with path.open("w+b") as file:
        if suffix in _TABLES:
            index = pd.MultiIndex.from_product([range(count), range(steps)], names=["trial", "frame"])
            table = pd.DataFrame(states.reshape(count * steps, -1), index, names).reset_index()
            for n in range(0 if inputs is None else inputs.shape[2]):
                table[f"input_{n}"] = arrays["inputs"][..., n].ravel()
            if suffix in (".xlsx", ".parquet"):
                (table.to_excel if suffix == ".xlsx" else table.to_parquet)(file, index=False)
            else:
                table.to_csv(file, sep="," if suffix == ".csv" else "\t", index=False)
        elif suffix == ".npy":
            np.save(file, states)
        elif suffix == ".npz":
            np.savez(file, **arrays)
        elif suffix == ".mat":
            from scipy.io import savemat

            savemat(file, arrays)
        else:
            import h5py

            with h5py.File(file, "w") as target:
                target.update({**arrays, "columns": arrays["columns"].astype("S")})

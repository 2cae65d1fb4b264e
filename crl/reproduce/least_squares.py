"""The classical baseline for MechanismMoE: FastICA for the latents, and least squares for each regime."""

import warnings
from typing import Any

import numpy as np
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

from crl.mechanisms.front import Units
from crl.mechanisms.labels import read_labels
from crl.mechanisms.mixing import moving_average
from crl.mechanisms.sequences import Format, Sequences, check_active
from crl.mechanisms.smoother import project_to_simplex
from crl.mechanisms.windows import window_ends
from crl.validation import Floats

WINDOWS = (5, 9, 15, 31, 61)  # Of the moving average. A baseline is given the one that scores best.

_LAG, _MOST_FRAMES = 2, 20_000


class LinearLatents:
    """The independent components of the frames, cut into steps. It takes data as `MechanismMoE` does."""

    def __init__(self, X: Any, regimes: Any, inputs: Any, count: int, seed: int) -> None:
        self._format, sequences = Format.read_first(X, inputs, _LAG)
        self._labels, codes = read_labels(regimes, sequences.lengths)
        self._units = Units.fit(sequences.rows, shared=len(self._format.frame) > 1)
        self._input_units = Units.fit(sequences.inputs)
        rows = np.random.default_rng(seed).permutation(sequences.rows)[:_MOST_FRAMES]
        # Gaussian components have no best rotation, and no weight depends on the rotation.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._analysis = make_pipeline(PCA(count, random_state=seed), FastICA(random_state=seed))
            self._analysis.fit(self._units.remove(rows, "X"))
        self.regimes = codes[window_ends(sequences.lengths, _LAG)[0]]
        self.past, self.present = self._steps(sequences)

    def transform(self, X: Any) -> Floats:
        """[frame, latent], one sequence after the other."""
        return self._project(self._format.read_frames(X))

    def read_path(self, x: Any, inputs: Any, active: Any) -> tuple[Floats, Floats, list[int], int]:
        """The past and the present as [recording, time, ...], the active regimes, and the unseen steps."""
        sequences, recordings, unseen = self._format.read_path(x, inputs)
        past, present = (part.reshape(recordings, -1, part.shape[1]) for part in self._steps(sequences))
        return past, present, check_active(active, self._labels.tolist()), unseen

    def _project(self, sequences: Sequences) -> Floats:
        return self._analysis.transform(self._units.remove(sequences.rows, "X"))

    def _steps(self, sequences: Sequences) -> tuple[Floats, Floats]:
        latents, ends = self._project(sequences), window_ends(sequences.lengths, _LAG)[0]
        history = [latents[ends - delay] for delay in range(1, _LAG + 1)]
        drives = self._input_units.remove(sequences.inputs[ends], "inputs")
        return np.column_stack([*history, drives, np.ones(len(ends))]), latents[ends]


class LeastSquares:
    """Each regime is a linear autoregression, and the weights regress each step on the regimes' forecasts."""

    def __init__(self, latents: LinearLatents) -> None:
        self._latents, past, present, regimes = latents, latents.past, latents.present, latents.regimes
        own = [regimes == regime for regime in np.unique(regimes)]
        self._maps = np.stack([np.linalg.lstsq(past[rows], present[rows], rcond=None)[0] for rows in own])
        errors = np.concatenate([present[rows] - past[rows] @ self._maps[n] for n, rows in enumerate(own)])
        self._whitening = np.linalg.cholesky(np.linalg.inv(errors.T @ errors))

    def mixing(self, x: Any, inputs: Any = None, active: Any = None) -> dict[int, Floats]:
        """The weights [time, regime], for each of `WINDOWS`."""
        past, present, chosen, unseen = self._latents.read_path(x, inputs, active)
        errors = (present - past @ self._maps[chosen, None]) @ self._whitening
        # Weights that sum to 1 mix the regimes' errors, so the best are proportional to gram⁻¹·1.
        gram = np.einsum("artl,brtl->tab", errors, errors)
        found = {}
        for window in WINDOWS:
            pooled = moving_average(gram.reshape(len(gram), -1), window)[0].reshape(gram.shape)
            weights = np.linalg.pinv(pooled, hermitian=True).sum(2)
            weights = project_to_simplex(weights / weights.sum(1, keepdims=True))
            found[window] = np.pad(weights, ((unseen, 0), (0, 0)), "edge")
        return found

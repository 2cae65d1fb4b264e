"""A fitted network as arrays in and arrays out."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from crl.mechanisms.autoencoder import Autoencoder
from crl.mechanisms.experts import DEGREES_OF_FREEDOM
from crl.mechanisms.front import Preprocessor, Units
from crl.mechanisms.mixing import Forecasts
from crl.mechanisms.network import Network
from crl.mechanisms.sequences import Sequences
from crl.mechanisms.windows import Windows
from crl.validation import Floats

_CHUNK = 1024


class Preparation(NamedTuple):
    """The frozen steps between the user's numbers and the network's."""

    preprocessor: Preprocessor
    input_units: Units
    lag: int

    def __call__(self, sequences: Sequences, name: str) -> tuple[Windows, Floats]:
        """Also returns what the preprocessor loses of each frame, which is NaN if it lacks a value."""
        absent = np.isnan(sequences.rows)
        rows = (
            np.where(absent, self.preprocessor.units.mean, sequences.rows) if absent.any() else sequences.rows
        )
        codes, reconstruction_error = self.preprocessor(rows, name)
        inputs = self.input_units.remove(sequences.inputs, "inputs")
        reconstruction_error[absent.any(1)] = np.nan
        frames, drives, jitter = (
            torch.as_tensor(part).float() for part in (codes, inputs, self.preprocessor.jitter)
        )
        return Windows(frames, drives, self.lag, jitter, []), reconstruction_error


def encode(network: Network, frames: Tensor) -> Floats:
    """From [frame, code] to [frame, latent]."""
    return _as_array(torch.cat([network.encoder(chunk.T)[0].T for chunk in frames.split(_CHUNK)]).double())


def forecast(
    network: Network,
    windows: Windows,
    reconstruction_error: Floats,
    ends: Tensor,
    gains: Tensor | None = None,
) -> Forecasts:
    """Shows every expert the windows that end at `ends`, which is [recording, time]."""
    parts, gains = [], network.gains() if gains is None else gains
    for chunk in ends.flatten().split(_CHUNK):
        latents, target, prediction, _ = network.predict(windows.cut(chunk[None]), gains)
        errors = reconstruction_error[chunk.numpy(force=True) - np.arange(windows.lag + 1)[:, None]]
        error, complete = torch.as_tensor(np.nan_to_num(errors[0])), torch.as_tensor(~np.isnan(errors).any(0))
        if isinstance(network.encoder, Autoencoder):
            error = network.encoder.compress(windows.frames[chunk])[1]
        experts = (part.permute(2, 1, 0).contiguous() for part in prediction)
        parts.append((latents[:, 0].T, latents[:, 1].T, error, target.T, *experts, complete.float()))
    return Forecasts(
        *(_as_array(torch.cat(part).unflatten(0, ends.shape)) for part in zip(*parts, strict=True))
    )


def log_normaliser(network: Network, preprocessor: Preprocessor, frames: Tensor, lost: Floats) -> Floats:
    """[frame]: what turns the experts' log-likelihood into a density of the standardised frames.

    The directions that a projection drops are normal, with the variance that `lost` shows. For a VAE the
    result is near its bound, and for pictures it is a density of their keypoints.
    """
    terms = []
    for chunk in frames.split(_CHUNK):
        latents, cost = network.encoder(chunk.T)
        terms.append(network.experts.bend(latents)[1] - cost)
    constant = (
        len(latents) * stats.t.logpdf(0, DEGREES_OF_FREEDOM)
        + np.log(preprocessor.code_units.factor[preprocessor.code_units.factor > 0]).sum()
    )
    if isinstance(network.encoder, Autoencoder):
        constant += (len(latents) - frames.shape[1]) * math.log(2 * math.pi) / 2
    elif (
        dropped := np.count_nonzero(preprocessor.units.factor) - len(latents)
    ) > 0 and not preprocessor.compressor:
        variance = max(lost.mean() * len(preprocessor.units.factor) / dropped, 1e-12)
        constant -= dropped * (1 + math.log(2 * math.pi * variance)) / 2
    return _as_array(torch.cat(terms).double()) + constant


def open_edges(network: Network, windows: Windows, ends: Tensor) -> NDArray[np.bool_]:
    """[window, regime, latent, source], for the windows that end at `ends`."""
    parts = [network.predict(windows.cut(chunk[None])).edges for chunk in ends.split(_CHUNK)]
    return torch.cat([part.permute(3, 0, 1, 2) for part in parts]).numpy(force=True)


def _as_array(values: Tensor) -> Floats:
    if not np.isfinite(array := values.numpy(force=True)).all():
        raise ValueError("The recording lies too far outside the fitted data. Are the units the same?")
    return array

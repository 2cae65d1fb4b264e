"""A fitted model as arrays in and arrays out."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crl.mechanisms.autoencoder import Autoencoder
from crl.mechanisms.front import Preprocessor, Units
from crl.mechanisms.mixing import Forecasts
from crl.mechanisms.network import Network
from crl.mechanisms.sequences import Sequences
from crl.mechanisms.windows import Windows
from crl.validation import Floats

_CHUNK = 2048


class Preparation(NamedTuple):
    """The frozen steps between the user's numbers and the network's."""

    preprocessor: Preprocessor
    input_units: Units
    lag: int

    def __call__(self, sequences: Sequences, name: str) -> tuple[Windows, Floats]:
        """Also returns what the preprocessor loses of each frame."""
        codes, reconstruction_error = self.preprocessor(sequences.rows, name)
        inputs = self.input_units.remove(sequences.inputs, "inputs")
        frames, drives, jitter = (
            torch.as_tensor(part).float() for part in (codes, inputs, self.preprocessor.jitter)
        )
        return Windows(frames, drives, self.lag, jitter, []), reconstruction_error


def encode(network: Network, frames: Tensor) -> Floats:
    """From [frame, code] to [frame, latent]."""
    return _as_array(torch.cat([network.encoder(chunk.T)[0].T for chunk in frames.split(_CHUNK)]))


def forecast(network: Network, windows: Windows, reconstruction_error: Floats, ends: Tensor) -> Forecasts:
    """Shows every expert the windows that end at `ends`, which is [recording, time]."""
    parts = []
    for chunk in ends.flatten().split(_CHUNK):
        latents, target, prediction, _ = network.predict(windows.cut(chunk[None]))
        error = torch.as_tensor(reconstruction_error[chunk.numpy(force=True)])
        if isinstance(network.encoder, Autoencoder):
            error = network.encoder.compress(windows.frames[chunk])[1]
        experts = (part.permute(2, 1, 0) for part in prediction)
        parts.append((latents[:, 0].T, latents[:, 1].T, error, target.T, *experts))
    return Forecasts(
        *(_as_array(torch.cat(part).unflatten(0, ends.shape)) for part in zip(*parts, strict=True))
    )


def open_edges(network: Network, windows: Windows, ends: Tensor) -> NDArray[np.bool_]:
    """[window, regime, latent, source], for the windows that end at `ends`."""
    parts = [network.predict(windows.cut(chunk[None])).edges for chunk in ends.split(_CHUNK)]
    return torch.cat([part.permute(3, 0, 1, 2) for part in parts]).numpy(force=True)


def _as_array(values: Tensor) -> Floats:
    if not np.isfinite(array := values.double().numpy(force=True)).all():
        raise ValueError("The recording lies too far outside the fitted data. Are the units the same?")
    return array

"""What comes before the encoder: it takes the units off a frame, and reduces a wide one to a few numbers."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from crl.estimator import with_weights
from crl.mechanisms import autoencoder, old_pickles
from crl.storage.encoding import Tree
from crl.validation import Floats
from crl.validation.rounding import changing_columns

_CHUNK = 1024  # Frames at a time, which bounds the memory.
_FARTHEST = 1e6  # In standard deviations of the data that was fitted.


class Units(NamedTuple):
    """A column that is constant, or varies by rounding alone, gets the factor 0."""

    mean: Floats
    factor: Floats

    @classmethod
    def fit(cls, rows: Floats, shared: bool = False) -> "Units":
        """`shared` is for pixels, whose noise must not be blown up where nothing moves."""
        if np.isnan(rows).any():
            table = pd.DataFrame(rows)
            mean, spread = (part.fillna(0).to_numpy() for part in (table.mean(), table.std(ddof=0)))
            rows = table.ffill().bfill().fillna(0).to_numpy()
        else:
            mean, spread = rows.mean(0), rows.std(0)
        varies = changing_columns(rows)
        if shared and varies.any():
            return cls(np.full_like(mean, np.median(mean)), np.full_like(mean, 1 / spread.max()))
        return cls(mean, varies / np.where(varies, spread, 1))

    def to_tree(self) -> Tree:
        return {"mean": self.mean, "factor": self.factor}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Units":
        return cls(tree["mean"], tree["factor"])

    def remove(self, rows: Floats, name: str) -> Floats:
        rows = (rows - self.mean) * self.factor
        if (np.abs(rows) > _FARTHEST).any():
            raise ValueError(f"{name} lies far outside the fitted data. Are the units the same?")
        return rows


class Preprocessor(NamedTuple):
    units: Units
    compressor: autoencoder.Autoencoder | None
    components: Floats | None  # [feature, code], orthonormal.
    code_units: Units
    jitter: Floats  # [code]: how well the codes are known. Training adds this much noise to them.

    def __call__(self, rows: Floats, name: str) -> tuple[Floats, Floats]:
        """From [frame, feature] to the codes, and the mean squared error that they leave of each frame."""
        rows, reconstruction_error = self.units.remove(rows, name), np.zeros(len(rows))
        if self.compressor is not None:
            rows, reconstruction_error = compress(self.compressor, rows)
        if self.components is not None:
            codes = rows @ self.components
            reconstruction_error += np.mean((rows - codes @ self.components.T) ** 2, 1)
            rows = codes
        return self.code_units.remove(rows, name), reconstruction_error

    def to_tree(self) -> Tree:
        return {
            "units": self.units.to_tree(),
            "compressor": None if self.compressor is None else self.compressor.state_dict(),
            "components": self.components,
            "code_units": self.code_units.to_tree(),
            "blur": self.jitter,
        }

    @classmethod
    def from_tree(cls, tree: Tree, frame: tuple[int, ...], latents: int) -> "Preprocessor":
        weights = tree["compressor"]
        compressor = weights and with_weights(autoencoder.convolutional(frame, latents), weights)
        units, code_units = Units.from_tree(tree["units"]), Units.from_tree(tree["code_units"])
        return cls(units, compressor, tree["components"], code_units, tree["blur"])


@torch.no_grad()
def compress(model: autoencoder.Autoencoder, rows: Floats) -> tuple[Floats, Floats]:
    chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
    parts = [model.compress(torch.as_tensor(chunk, dtype=torch.float32)) for chunk in chunks]
    codes, reconstruction_error = (
        torch.cat(part).double().numpy(force=True) for part in zip(*parts, strict=True)
    )
    return codes, reconstruction_error


__getattr__ = old_pickles.renamed_classes(__name__)

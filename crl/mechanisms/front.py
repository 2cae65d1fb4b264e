"""What comes before the encoder: it takes the units off a frame, and reduces a wide one to a few numbers."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.decomposition import PCA

from crl.mechanisms import autoencoder
from crl.training import Figures, Trainer
from crl.trajectories import Floats

_LEAST_KEPT = 0.8  # The share of the variance below which "auto" gives up projecting.
_LEAST_FRAMES_FOR_VAE = 5000
_BATCH, _RATE, _CHUNK = 32, 5e-3, 1024
_FARTHEST = 1e6  # In standard deviations of the data that was fitted.


class Units(NamedTuple):
    """A column that is constant, or varies by rounding alone, gets the factor 0."""

    mean: Floats
    factor: Floats

    @classmethod
    def fit(cls, rows: Floats, shared: bool = False) -> "Units":
        """`shared` is for pixels, whose noise must not be blown up where nothing moves."""
        mean, spread = rows.mean(0), rows.std(0)
        varies = spread > np.maximum(1e-7 * np.abs(mean), 1e-12 * spread.max(initial=0))
        if shared and varies.any():
            return cls(np.full_like(mean, np.median(mean)), np.full_like(mean, 1 / spread.max()))
        return cls(mean, varies / np.where(varies, spread, 1))

    def remove(self, rows: Floats, name: str) -> Floats:
        rows = (rows - self.mean) * self.factor
        if np.abs(rows).max(initial=0) > _FARTHEST:
            raise ValueError(f"{name} lies far outside the fitted data. Are the units the same?")
        return rows


class Front(NamedTuple):
    units: Units
    compressor: autoencoder.Autoencoder | None
    components: Floats | None  # [feature, code], orthonormal.
    code_units: Units
    blur: Floats  # [code]: how well the codes are known. Training adds this much noise to them.

    def __call__(self, rows: Floats, name: str) -> tuple[Floats, Floats]:
        """From [frame, feature] to the codes, and the mean squared error that they leave of each frame."""
        rows, lost = self.units.remove(rows, name), np.zeros(len(rows))
        if self.compressor is not None:
            rows, lost = _compress(self.compressor, rows)
        if self.components is not None:
            codes = rows @ self.components
            rows, lost = codes, lost + np.mean((rows - codes @ self.components.T) ** 2, 1)
        return self.code_units.remove(rows, name), lost


def choose_encoder(rows: Floats, frame: tuple[int, ...], n_latents: int) -> str:
    if len(frame) > 1:
        return "convolutional"
    if rows.shape[1] <= n_latents or len(rows) < _LEAST_FRAMES_FOR_VAE:
        return "invertible"
    analysis = PCA(n_latents, random_state=0).fit(Units.fit(rows).remove(rows, "X"))
    return "invertible" if analysis.explained_variance_ratio_.sum() >= _LEAST_KEPT else "vae"


def fit_front(
    rows: Floats, frame: tuple[int, ...], n_latents: int, encoder: str, trainer: Trainer, steps: int
) -> Front:
    units = Units.fit(rows, shared=encoder == "convolutional")
    if not units.factor.any():
        raise ValueError("Every column of X is constant, so there are no dynamics to learn.")
    rows, compressor, components = units.remove(rows, "X"), None, None
    if encoder == "convolutional":
        compressor = autoencoder.convolutional(frame, n_latents)
        _train(compressor, torch.as_tensor(rows).float(), trainer, steps)
        rows = _compress(compressor, rows)[0]
    variance = _rounding(rows) ** 2
    if encoder != "vae":
        analysis = PCA(min(n_latents, *rows.shape), random_state=0).fit(rows)
        if (rank := np.count_nonzero(analysis.explained_variance_ratio_ > 1e-10)) < n_latents:
            raise ValueError(f"X varies in only {rank} directions. Set n_latents to {rank} or fewer.")
        components = analysis.components_.T
        # As in probabilistic PCA, the kept directions are taken to be as noisy as the dropped ones.
        rows, variance = rows @ components, np.maximum(variance @ components**2, analysis.noise_variance_)
    code_units = Units.fit(rows)
    return Front(units, compressor, components, code_units, np.sqrt(variance) * code_units.factor)


def _rounding(rows: Floats) -> Floats:
    """Half of the usual step between a column's values. A flow would learn a grid's spikes as structure."""
    halves = np.zeros(rows.shape[1])
    for n, column in enumerate(rows.T):
        values, counts = np.unique(column.round(6), return_counts=True)
        if len(values) > 1:
            halves[n] = np.median(np.repeat(np.diff(values), np.minimum(counts[1:], counts[:-1]))) / 2
    return halves


def _train(model: autoencoder.Autoencoder, rows: torch.Tensor, trainer: Trainer, steps: int) -> None:
    held_out, rows = rows[torch.randperm(len(rows))].tensor_split([min(256, len(rows) // 4)])

    def loss(_: None) -> torch.Tensor:
        latents, cost = model(rows[torch.randint(len(rows), (trainer.job.share(_BATCH),))].T)
        return (cost + latents.square().sum(0) / 2).mean() / rows.shape[1]

    def evaluate() -> Figures:
        return {"score": model.compress(held_out)[1].mean().item()}

    trainer.run("frames", model, loss, evaluate, steps=steps, rate=_RATE)


@torch.no_grad()
def _compress(model: autoencoder.Autoencoder, rows: Floats) -> tuple[Floats, Floats]:
    chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
    parts = [model.compress(torch.as_tensor(chunk, dtype=torch.float32)) for chunk in chunks]
    codes, lost = (torch.cat(part).double().numpy(force=True) for part in zip(*parts, strict=True))
    return codes, lost

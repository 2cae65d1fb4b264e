"""Chooses the kind of encoder, and fits the preprocessor that comes before it."""

import numpy as np
import torch
from sklearn.decomposition import PCA

from crl.mechanisms import autoencoder
from crl.mechanisms.front import Preprocessor, Units, compress
from crl.training import Figures, Trainer
from crl.validation import Floats

_LEAST_KEPT = 0.8  # The share of the variance below which "auto" gives up projecting.
_LEAST_FRAMES_FOR_VAE = 5000
_BATCH, _RATE = 32, 5e-3  # For the autoencoder of pictures, whose frames cost far more than rows do.


def choose_encoder(rows: Floats, frame: tuple[int, ...], n_latents: int) -> str:
    if len(frame) > 1:
        return "convolutional"
    if rows.shape[1] <= n_latents or len(rows) < _LEAST_FRAMES_FOR_VAE:
        return "invertible"
    analysis = PCA(n_latents, random_state=0).fit(Units.fit(rows).remove(rows, "X"))
    return "invertible" if analysis.explained_variance_ratio_.sum() >= _LEAST_KEPT else "vae"


def fit_preprocessor(
    rows: Floats, frame: tuple[int, ...], n_latents: int, encoder: str, trainer: Trainer, steps: int
) -> Preprocessor:
    units = Units.fit(rows, shared=encoder == "convolutional")
    if not units.factor.any():
        raise ValueError("Every column of X is constant, so there are no dynamics to learn.")
    if encoder == "identity" and not units.factor.all():
        raise ValueError(
            f'Column {units.factor.argmin()} of X is constant, and encoder="identity" makes each column a '
            "latent. Leave it out."
        )
    rows, compressor, components = units.remove(rows, "X"), None, None
    if encoder == "convolutional":
        compressor = autoencoder.convolutional(frame, n_latents)
        _train(compressor, torch.as_tensor(rows).float(), trainer, steps)
        rows = compress(compressor, rows)[0]
    variance = _rounding(rows) ** 2
    if encoder not in ("vae", "identity"):
        analysis = PCA(min(n_latents, *rows.shape), random_state=0).fit(rows)
        if (rank := np.count_nonzero(analysis.explained_variance_ratio_ > 1e-10)) < n_latents:
            raise ValueError(f"X varies in only {rank} directions. Set n_latents to {rank} or fewer.")
        components = analysis.components_.T
        # As in probabilistic PCA, the kept directions are taken to be as noisy as the dropped ones.
        rows, variance = rows @ components, np.maximum(variance @ components**2, analysis.noise_variance_)
    code_units = Units.fit(rows)
    return Preprocessor(units, compressor, components, code_units, np.sqrt(variance) * code_units.factor)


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
        latents, cost = model(rows[torch.randint(len(rows), (trainer.job.ranks.share(_BATCH),))].T)
        return (cost + latents.square().sum(0) / 2).mean() / rows.shape[1]

    def evaluate() -> Figures:
        return {"score": model.compress(held_out)[1].mean().item()}

    trainer.run("frames", model, loss, evaluate, steps=steps, rate=_RATE)

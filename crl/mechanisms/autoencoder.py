"""Variational autoencoders: the poster's, for rows of numbers, and a convolutional one for frames."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WIDTH, _CHANNELS, _KEYPOINTS, _BLOBS = 64, 12, 8, 24
LEAST_NOISE = 0.01


class Autoencoder(nn.Module):
    """`encode` gives each latent's mean and log-deviation. `decode` gives the observation's mean."""

    def __init__(self, encode: nn.Module, decode: nn.Module) -> None:
        super().__init__()
        self.encode, self.decode = encode, decode
        self.log_noise = nn.Parameter(torch.tensor(-1.0))

    def forward(
        self, x: Tensor, least_noise: Tensor | float = LEAST_NOISE, factor: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """From [feature, sample] to the latents, and each sample's part of the bound, less the prior's.

        In `eval()` the latents are the posterior's mean. `factor` scales the decoder's noise in each sample.
        """
        latents, log_spread = self.encode(x.T).chunk(2, -1)
        log_spread = log_spread - 3  # Sharp at first, or the decoder learns to ignore the latents.
        if self.training:
            latents = latents + log_spread.exp() * torch.randn_like(latents)
        noise = (self.log_noise.exp() + least_noise) * factor
        error = (self.decode(latents) - x.T).square().sum(1)
        return latents.T, error / (2 * noise**2) + len(x) * noise.log() - log_spread.sum(1)

    def compress(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From [sample, feature] to the latents' means, and the mean squared error of the reconstruction."""
        latents = self.encode(x).chunk(2, -1)[0]
        return latents, (self.decode(latents) - x).square().mean(1)


def dense(features: int, latents: int, kinked: bool = True) -> Autoencoder:
    """Smooth units would need huge weights to undo a kink in the observations."""
    return Autoencoder(_Perceptron(features, 2 * latents, kinked), _Perceptron(latents, features, kinked))


def convolutional(frame: tuple[int, ...], latents: int) -> Autoencoder:
    """`frame` is (height, width) or (height, width, channel)."""
    height, width, channels = (*frame, 1)[:3]
    return Autoencoder(
        nn.Sequential(_Keypoints(height, width, channels), _Perceptron(3 * _KEYPOINTS, 2 * latents)),
        nn.Sequential(_Perceptron(latents, (4 + channels) * _BLOBS), _Painter(height, width, channels)),
    )


class _Perceptron(nn.Module):
    def __init__(self, n_in: int, n_out: int, kinked: bool = False) -> None:
        super().__init__()
        first, second = (nn.PReLU(init=0.2) if kinked else nn.SiLU() for _ in range(2))
        self.straight = nn.Linear(n_in, n_out)
        self.bent = nn.Sequential(
            nn.Linear(n_in, _WIDTH), first, nn.Linear(_WIDTH, _WIDTH), second, nn.Linear(_WIDTH, n_out)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.straight(x) + self.bent(x)


class _Keypoints(nn.Module):
    """Where each feature map peaks, and its mean. They move smoothly with what moves in the frame."""

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.frame = height, width, channels
        self.maps = nn.Sequential(
            nn.Conv2d(channels, _CHANNELS, 5, stride=2, padding=2),
            nn.SiLU(),
            nn.Conv2d(_CHANNELS, _KEYPOINTS, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = self.maps(x.unflatten(1, self.frame).permute(0, 3, 1, 2)).contiguous()
        weights = maps.flatten(2).softmax(-1).view_as(maps)
        places = [weights.sum(5 - axis) @ _coordinates(maps.shape[axis], x) for axis in (2, 3)]
        return torch.cat([2 * places[0], 2 * places[1], maps.mean((2, 3))], 1)


class _Painter(nn.Module):
    """Draws Gaussian blobs, of given places, sizes and colours, over a background."""

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.height, self.width = height, width
        self.background = nn.Parameter(torch.zeros(height * width * channels))

    def forward(self, x: Tensor) -> Tensor:
        blobs = x.unflatten(1, (_BLOBS, -1))
        rows, columns = (
            self._profile(blobs[..., axis, None], blobs[..., 2 + axis, None], _coordinates(size, x))
            for axis, size in enumerate((self.height, self.width))
        )
        coloured = (columns[..., None] * blobs[:, :, None, 4:]).flatten(2)
        return (rows.mT @ coloured).flatten(1) + self.background

    @staticmethod
    def _profile(place: Tensor, size: Tensor, coordinates: Tensor) -> Tensor:
        distance = (coordinates - place / 2) / (F.softplus(size) / 4 + 1 / len(coordinates))
        return distance.square().clamp(max=30).neg().exp() * math.e


def _coordinates(size: int, like: Tensor) -> Tensor:
    return torch.linspace(-1, 1, size, device=like.device)

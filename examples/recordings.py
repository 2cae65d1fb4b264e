"""The data for learn_graph.py: a user's file, or a simulation."""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import crl


class Recordings(NamedTuple):
    trials: list[Tensor]  # each [frame, channel]
    channels: list[str]
    graph: Tensor | None = None  # bool [channel, channel]: the row depends on the column


def simulate() -> Recordings:
    """Eight noisy channels, each of which relaxes and is pushed by up to two others."""
    couplings = torch.zeros(8, 8)
    for target, source in [(1, 0), (2, 1), (3, 1), (4, 2), (4, 3), (5, 4), (0, 5), (7, 6), (6, 7)]:
        couplings[target, source] = 0.8 if (target + source) % 2 and target > source else -0.8
    frames = [torch.randn(30, 8)]
    for _ in range(200):
        frames.append(0.5 * frames[-1] + frames[-1].tanh() @ couplings.T + 0.4 * torch.randn(30, 8))
    return Recordings(list(torch.stack(frames, 1)), list("abcdefgh"), couplings != 0)


def read_file(path: Path, least_frames: int) -> Recordings:
    data = crl.io.read(path)
    print(data, file=sys.stderr)
    if len(data.columns) < 2:
        raise ValueError("a graph needs at least two channels that change")
    for name, frames in zip(data.groups, data.X, strict=True):
        if len(frames) < least_frames:
            raise ValueError(f"the trial {name} has {len(frames)} frames, and each needs {least_frames}")
    return Recordings([torch.tensor(frames).flatten(1) for frames in data.X], list(data.columns))

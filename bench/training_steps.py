"""Whole training steps: of a converted encoder, and of SPARTAN as the paper trains it."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters.architecture import Architecture
from crl.parameters.encoder import pool
from crl.parameters.transitions import Sizes, Transitions
from crl.training.soap import Soap
from sparse_attn import AttentionResult, _gates, convert, record_paths
from sparse_attn.ops import standins

from .contenders import plain

Step = Callable[[], object]


def encoder_steps() -> dict[str, Step]:
    """Four layers of width 128, on eight sequences of 256 tokens, under Adam."""
    torch.manual_seed(0)
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True), 4)
    sparse, (x, wanted) = convert(copy.deepcopy(stock), gate_bias=0.0), torch.randn(2, 8, 256, 128)

    def sparse_loss() -> Tensor:
        with record_paths(sparse) as record:
            error = F.mse_loss(sparse(x), wanted)
        return error + 1e-3 * record.log_path_loss + 1e-4 * record.logit_loss

    def under_adam(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)

        def step() -> None:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

        return step

    return {
        "stock": under_adam(stock, lambda: F.mse_loss(stock(x), wanted)),
        "converted": under_adam(sparse, sparse_loss),
    }


def spartan_steps() -> dict[str, Step]:
    """256 states of four variables and three parameters. All have the same optimiser, in plain torch."""
    return {name: _spartan_step(name) for name in ("fused", "eager", "compiled")}


def _spartan_step(name: str) -> Step:
    torch.manual_seed(0)
    network = Architecture("least_squares", "spartan").build(
        Sizes(tokens=4, features=1, lag=1, inputs=0, params=3)
    )
    batch = Transitions(
        torch.randn(256, 4, 1), torch.zeros(256, 0, 1), torch.randn(256, 4, 1), torch.full((16,), 16)
    )
    optimizer, owners = Soap(network.parameters()), batch.recording

    def loss() -> Tensor:
        posterior = pool(network.encoder(batch), batch)
        prediction = network.decoder(batch.states, batch.inputs, posterior.sample()[owners])
        other = F.huber_loss(prediction.mean, batch.targets) + 1e-6 * (
            posterior.divergence() + prediction.logit_loss
        )
        return other + 1e-3 * prediction.path_loss

    objective = torch.compile(loss, dynamic=False, fullgraph=True) if name == "compiled" else loss

    def step() -> None:
        with ExitStack() as patches:
            if name != "fused":
                patches.enter_context(mock.patch.object(_gates, "sparse_attention", _plain_attention))
                patches.enter_context(mock.patch.object(standins, "can_fuse", _never))
            objective().backward()
        optimizer.collect()
        optimizer.step(1e-4)

    return step


def _never(_: Tensor) -> bool:
    return False


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, paths: Tensor, gate_scale: float, **_: Any
) -> AttentionResult:
    out, arriving, penalty = plain(q * gate_scale, k, v, paths)
    return AttentionResult(out, arriving, penalty, None)

"""The conditional VAE: an encoder and a decoder, with an optional change of coordinates between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from crl.parameters.decoders import Decoder, Prediction
from crl.parameters.encoder import Encoder, Posterior
from crl.parameters.plain_encoders import PlainEncoder
from crl.parameters.transitions import Transitions
from crl.parameters.warp import Warp

_STEPS_PER_CALL = 4096


class Network(nn.Module):
    def __init__(self, encoder: Encoder | PlainEncoder, decoder: Decoder, warp: Warp | None = None) -> None:
        super().__init__()
        self.encoder, self.decoder, self.warp = encoder, decoder, warp

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of format 1 has no warp."""
        super().__setstate__(state)
        self.warp = getattr(self, "warp", None)

    @torch.no_grad()
    def infer(self, steps: Transitions) -> Posterior:
        return self.warped(self.encoder.infer(steps))

    def warped(self, posterior: Posterior) -> Posterior:
        """From the encoder's parameters to those that users see."""
        return posterior if self.warp is None else self.warp.posterior(posterior, self.encoder.used)

    @torch.no_grad()
    def predict(self, steps: Transitions, params: Tensor | None = None) -> Prediction:
        """Every step's prediction and graph, under `params` [recording, parameter], or else its own."""
        params = self.infer(steps).mean if params is None else params
        rows = (steps.states, steps.inputs, self.encoder.for_decoder(params)[steps.recording])
        parts = [
            self.decoder(*part, graph=True)
            for part in zip(*(x.split(_STEPS_PER_CALL) for x in rows), strict=True)
        ]
        means, log_scales, paths, penalties, graphs = zip(*parts, strict=True)
        share = torch.tensor([len(mean) / len(steps) for mean in means])
        graph = torch.cat(graphs)
        graph.narrow(2, self.decoder.sizes.tokens, len(self.encoder.used)).logical_and_(self.encoder.used)
        return Prediction(
            torch.cat(means),
            torch.cat(log_scales),
            (share * torch.stack(paths)).sum(),
            (share * torch.stack(penalties)).sum(),
            graph,
        )

    @contextmanager
    def simplified(self, simple: bool) -> Iterator[None]:
        """Leaves out the parts of the networks that would fit each recording's states, not its parameters."""
        self.encoder.simple = self.decoder.simple = simple
        try:
            yield
        finally:
            self.encoder.simple = self.decoder.simple = False

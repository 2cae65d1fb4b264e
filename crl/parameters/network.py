"""The conditional VAE: an encoder and a decoder."""

import torch
from torch import Tensor, nn

from crl.parameters.decoders import Decoder, Prediction
from crl.parameters.encoder import Encoder
from crl.parameters.transitions import Transitions

_STEPS_PER_CALL = 4096


class Network(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(decoder.sizes), decoder

    @torch.no_grad()
    def predict(self, steps: Transitions, params: Tensor | None = None) -> Prediction:
        """Every step's prediction and graph, under `params` [recording, parameter], or else its own."""
        params = self.encoder.infer(steps).mean if params is None else params
        rows = (steps.states, steps.inputs, (params * self.encoder.used)[steps.recording])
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

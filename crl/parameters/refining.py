"""Trains a fitted one-step model further, on a buffer that has grown."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from crl.parameters import likelihood
from crl.parameters.decoders import Decoder
from crl.parameters.encoder import Encoder
from crl.parameters.fitting import Split, validation_of
from crl.parameters.measurements import Measurements
from crl.parameters.outcome import NLL, decode_sample, held_out_figures
from crl.parameters.rivals import Rival, affine_map
from crl.parameters.steps import StepModel
from crl.parameters.transitions import Transitions
from crl.parameters.warm_up import refine_encoder
from crl.training import Figures, Trainer

_DECODER_RATE, _HELD_OUT_SHARE = 2e-3, 0.2
# Nats a path keep idle gates shut, and the second keeps them free to move.
_PRICE, _LOGIT_WEIGHT = 1e-3, 1e-6
_ANCHOR = 1.0  # Recordings' worth of belief that the parameters have not moved.


def grown_split(before: Split | None, count: int) -> Split:
    """What was trained on is not held out later. The buffer is taken to begin with the earlier recordings."""
    seen, held = (before.recordings, before.held_out) if before and before.recordings <= count else (0, [])
    wanted = max(1, round(_HELD_OUT_SHARE * count)) - len(held)
    return Split(count, sorted([*held, *(seen + torch.randperm(count - seen)[: max(0, wanted)]).tolist()]))


def refine(model: StepModel, even: Measurements, steps: int, trainer: Trainer) -> StepModel:
    """The units stay, and the encoder is turned back to the parameters that it gave before."""
    device = torch.get_default_device()
    network, data = copy.deepcopy(model.network).to(device), model.transitions(even)
    encoder, split = network.encoder, grown_split(model.split, data.n_recordings)
    assert isinstance(encoder, Encoder)
    held = np.isin(range(split.recordings), split.held_out)
    train, validation = (
        data.select(torch.tensor(np.flatnonzero(~held))),
        data.select(torch.tensor(split.held_out)),
    )
    validation, before = validation_of(validation), encoder.infer(data).mean
    weights = data.mean_by_recording((network.predict(data).mean - data.targets).square().mean(2)).mean(1)
    refine_encoder(encoder, train, validation, trainer, steps)
    # The old encoder counts most where it was at home.
    weights = (weights.median() / weights.clamp(min=1e-12)).clamp(max=1)
    back = affine_map(before, encoder.infer(data).mean, weights, _ANCHOR)
    encoder.remix(back[1:], back[0])

    params = network.infer(train).mean, network.infer(validation).mean
    rivals = [Rival(copy.deepcopy(rival.decoder).to(device), rival.remix) for rival in model.rivals]
    for decoder, remix in (Rival.of(network), *rivals):
        own, held_own = (remix[0].to(device) + part @ remix[1:].to(device) for part in params)
        _refine_decoder(decoder, train, validation, own, held_own, trainer, steps)
        decoder.cpu()
    return replace(model, network=network.cpu(), rivals=tuple(rivals), split=split)


def _refine_decoder(
    decoder: Decoder,
    train: Transitions,
    held: Transitions,
    params: Tensor,
    held_params: Tensor,
    trainer: Trainer,
    steps: int,
) -> None:
    def loss(_: None) -> Tensor:
        prediction, targets = decode_sample(decoder, train, params, trainer.job)
        variance = likelihood.variance(prediction.log_scale)
        nll = likelihood.negative_log_likelihood((prediction.mean - targets).square(), variance)
        penalty = (
            _PRICE / decoder.sizes.outputs * prediction.path_loss + _LOGIT_WEIGHT * prediction.logit_loss
        )
        return likelihood.balanced_mean(nll, variance) + penalty

    def evaluate() -> Figures:
        figures = held_out_figures(decoder(held.states, held.inputs, held_params[held.recording]), held)
        return {**figures, "score": figures[NLL]}

    trainer.run("refine decoder", decoder, loss, evaluate, steps=steps, rate=_DECODER_RATE)

"""The end of the default recipe, in which the sparse decoder may undo a mixing that is not linear."""

import math

import torch
from torch import Tensor, nn

from crl.parameters import likelihood
from crl.parameters.decoding import loss_of, train_at_price
from crl.parameters.joint import OPEN_LOGIT_GAIN, Draw, prune_jointly
from crl.parameters.network import Network
from crl.parameters.outcome import (
    Outcome,
    Settings,
    decode_sample,
    held_out_figures,
    rank_correlations,
)
from crl.parameters.separation import apart_by_input
from crl.parameters.transitions import Transitions
from crl.parameters.warp import Warp
from crl.training import Figures, Trainer, constant

_STEPS, _OPEN_RATE, _LEAST_ERROR = 1200, 3e-3, 0.02
_LEAST_RECORDINGS = 80  # To train on. With fewer, a warp could place each one where it likes.
_POINTS_FOR_FOLDING = 64
_UNMOVED = 0.99  # The rank correlation above which a parameter is still the same one.
_LEAST_SAVING = 0.25  # The warp is kept if it saves this many paths, and the likelihood rises too.


def expected_steps(max_steps: int) -> int:
    """Where the parameters stay as they are."""
    return 4 * min(_STEPS, max_steps) // 3


def untangle(
    network: Network,
    before: Outcome,
    train: Transitions,
    held: Transitions,
    trainer: Trainer,
    settings: Settings,
) -> tuple[Network, Outcome]:
    """Lets the sparse decoder bend the parameters' coordinates. Returns the network that is to be kept."""
    used, sizes = network.encoder.used, network.decoder.sizes
    possible = network.decoder.takes_rules and used.sum() > 1 and train.n_recordings >= _LEAST_RECORDINGS
    if not possible or trainer.stop_reason:
        return network, before
    # The graph does not show what an input separates, so a warp would gladly give that up.
    apart, count = apart_by_input(network, held), int(used.sum())
    if apart.sum() == count * (count - 1):
        return network, before
    # The pruned decoder has learnt to live with the mixing, and so would hardly pull against it.
    warp, decoder = Warp(sizes.params), type(network.decoder)(sizes)
    decoder.rules = network.decoder.rules
    trial = Network(network.encoder, decoder, warp)
    params, held_params = network.infer(train).mean, network.infer(held).mean

    def draw(blind: bool) -> Draw:
        prediction, targets = decode_sample(
            decoder, train, params.roll(int(blind), 0), trainer.job, lambda x: warp(x, used)
        )
        some = params[torch.randint(len(params), (_POINTS_FOR_FOLDING,))]
        return Draw(prediction, targets, warp.folding(some, used))

    def error(_: None) -> Tensor:
        prediction, targets, penalty = draw(False)
        logits = OPEN_LOGIT_GAIN * settings.logit_weight * prediction.logit_loss
        return (prediction.mean - targets).square().mean() + penalty + logits

    def evaluate() -> Figures:
        figures = held_out_figures(trial.predict(held, warp(held_params, used)), held)
        return {**figures, "score": figures["error"]}

    steps, trained = min(_STEPS, settings.max_steps), nn.ModuleList([warp, decoder])
    decoder.gate_bias.fill_(math.inf)
    trainer.run(
        "reopen",
        trained,
        error,
        evaluate,
        steps=math.ceil(steps / 3),
        rate=_OPEN_RATE,
        schedule=constant,
        keep_best=False,
    )
    prune_jointly(
        "joint", trained, decoder, draw, evaluate, trainer, steps, settings.logit_weight, _LEAST_ERROR
    )
    warp.standardise(params, used)
    warped = trial.infer(train).mean
    if rank_correlations(params, warped).diagonal()[used.tolist()].min() > _UNMOVED:
        trainer.stop_reason = None
        return network, before

    def loss() -> tuple[Tensor, Tensor]:
        prediction, targets = decode_sample(decoder, train, warped, trainer.job)
        return loss_of(prediction, targets, likelihood.FINEST_SCALE, settings)[0], prediction.path_loss

    after = train_at_price("settle", trial, loss, held, trainer, steps, before.price)
    agree = after.paths < before.paths - _LEAST_SAVING and after.loss < before.loss
    agree = agree and not (apart & ~apart_by_input(trial, held)).any()
    diverged, trainer.stop_reason = trainer.stop_reason, None  # That spoils only the trial.
    return (trial, after) if agree and not diverged else (network, before)

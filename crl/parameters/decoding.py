"""Trains a decoder on fixed parameters."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from crl.parameters import likelihood
from crl.parameters.decoders import Prediction
from crl.parameters.network import Network
from crl.parameters.outcome import (
    NLL,
    Outcome,
    Settings,
    decode_sample,
    held_out_figures,
)
from crl.parameters.pruning import Pruner
from crl.parameters.transitions import Transitions
from crl.training import Figures, Trainer

DECODER_RATE = 6e-3
_PRUNING_STARTS = 0.35  # The share of the phase in which the decoder first finds what loss it can reach.
_OPEN_BIAS = 5.0  # Pruning begins with over 99% of the edges drawn, so that the loss does not jump.
_BIAS_DECAY_SHARE = 0.2  # Of the phase. Over it the bias falls to 0, and the learnt logits take over.
_PRUNED = 0.7  # Only weights from after this share of the phase are kept. Earlier ones can win by luck.
_MULTIPLIER_RANGE = 10  # A target that is out of reach may cheapen edges this much, and so still prunes.
# The floor on the noise starts high, so that large errors are fitted first. It is at its finest after this
# share of the steps before pruning, so that the target is set on the loss that pruning will see.
_COARSEST_SCALE, _REFINING_SHARE = 0.5, 0.7


def train_at_price(
    name: str,
    network: Network,
    loss_and_paths: Callable[[], tuple[Tensor, Tensor]],
    held: Transitions,
    trainer: Trainer,
    steps: int,
    price: float,
) -> Outcome:
    held_params = network.infer(held).mean

    def loss(_: None) -> Tensor:
        nll, paths = loss_and_paths()
        return nll + price * paths

    def evaluate() -> Figures:
        figures = held_out_figures(network.predict(held, held_params), held)
        return {**figures, "score": figures[NLL] + price * figures["paths"]}

    trainer.run(name, network.decoder, loss, evaluate, steps=steps, rate=DECODER_RATE, keep_best=False)
    final = evaluate()
    return Outcome(final[NLL], final["paths"], price)


def loss_of(
    prediction: Prediction, targets: Tensor, floor: float | Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The loss to descend, besides the paths, and the plain mean negative log-likelihood."""
    variance = likelihood.variance(prediction.log_scale, floor)
    nll = likelihood.negative_log_likelihood((prediction.mean - targets).square(), variance)
    penalty = settings.logit_weight * prediction.logit_loss
    return likelihood.balanced_mean(nll, variance) + penalty, nll.detach().mean()


def prune(
    network: Network,
    train: Transitions,
    held: Transitions,
    trainer: Trainer,
    settings: Settings,
    steps: int,
    price: float,
) -> Outcome:
    """Trains the decoder on fixed parameters: first with every edge, and then under the constraint."""
    decoder, params, held_params = network.decoder, network.infer(train).mean, network.infer(held).mean
    limits = (1 / price, _MULTIPLIER_RANGE / price)
    slack = math.exp(price * decoder.sizes.tokens)
    pruner = Pruner(trainer.job, slack, lambda _: {"multiplier": limits[0], "limits": limits})
    floor = torch.zeros((), dtype=torch.float64)

    def anneal(fraction: float) -> bool:
        pruned = (fraction - _PRUNING_STARTS) / _BIAS_DECAY_SHARE
        decoder.gate_bias.fill_(math.inf if pruned < 0 else _OPEN_BIAS * max(0, 1 - pruned))
        coarseness = max(0, 1 - fraction / (_REFINING_SHARE * _PRUNING_STARTS))
        floor.fill_(_COARSEST_SCALE**coarseness * likelihood.FINEST_SCALE ** (1 - coarseness))
        return pruned >= 0 and decoder.has_gates and pruner.begin()

    def loss(pruning: bool) -> Tensor:
        prediction, targets = decode_sample(decoder, train, params, trainer.job)
        other, nll = loss_of(prediction, targets, floor, settings)
        # The constraint needs a positive level. This has the value of the geometric mean error, and the
        # gradient of the log-likelihood, so that 1 / λ is the price of a path in nats.
        other = other - other.detach() + nll.exp()
        return pruner(prediction.path_loss, other, pruning)

    def evaluate() -> Figures:
        figures = held_out_figures(network.predict(held, held_params), held)
        return {**figures, **pruner.figures(), "score": figures[NLL] + price * figures["paths"]}

    trainer.run(
        "prune",
        decoder,
        loss,
        evaluate,
        steps=steps,
        rate=DECODER_RATE,
        anneal=anneal,
        keep_best_from=_PRUNED if decoder.has_gates else 0,
        loss_state=pruner,
    )
    final = evaluate()
    return Outcome(final[NLL], final["paths"], price)

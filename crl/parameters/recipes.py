"""Two ways to train the network: ours, and the paper's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters import likelihood
from crl.parameters.decoders import Decoder, Prediction
from crl.parameters.encoder import pool
from crl.parameters.network import Network
from crl.parameters.pruning import Pruner
from crl.parameters.sampler import Sampler
from crl.parameters.transitions import Transitions
from crl.parameters.warm_up import BATCH, warm_up
from crl.training import Figures, Trainer
from crl.training.job import Job

DECODER_BATCH, DECODER_RATE = 256, 6e-3  # Its steps are drawn singly, so it needs fewer than the encoder.
_PRUNING_STARTS = 0.35  # The share of the phase in which the decoder first finds what loss it can reach.
_NLL = "surprise"  # The column of `history_` that holds the negative log-likelihood.

# The default recipe.
_LEAST_DECODER_STEPS = 1500  # However easy the encoder's task was, the gates need time to close.
_OPEN_BIAS = 5.0  # Pruning begins with over 99% of the edges drawn, so that the loss does not jump.
_BIAS_DECAY_SHARE = 0.2  # Of the phase. Over it the bias falls to 0, and the learnt logits take over.
# An edge may cost a fiftieth of what the parameters tell about a step, so weak effects keep their edges.
_EDGES_PER_INFORMATION = 50
_LOWEST_PRICE, _HIGHEST_PRICE = 1e-3, 0.03  # In nats a step. Idle edges must still go, and true ones stay.
_MULTIPLIER_RANGE = 10  # A target that is out of reach may cheapen edges this much, and so still prunes.
# The floor on the noise starts high, so that large errors are fitted first. It is at its finest after this
# share of the steps before pruning, so that the target is set on the loss that pruning will see.
_COARSEST_SCALE, _REFINING_SHARE = 0.5, 0.7

# The paper's recipe.
_PAPER_RATE = 3e-3  # It trains the encoder too, and so takes the encoder's rate.
_PAPER_SLACK = 2.0  # The target over the loss with all edges. Sampled gates cannot reach that loss itself.
_EDGES_PER_ERROR = 1e3  # λ starts where an edge is worth a thousandth of the error, so pruning begins gently.
_LARGEST_MULTIPLIER = 1e8  # On noise-free data the error, by which λ is divided, can be all but 0.
_PAPER_PRICE = 0.01  # In the choice between restarts, a path counts as much as 1% of the error.
_FIRST_SLOPE = 0.3  # A small slope would leave the posterior at the prior, and the decoder would ignore it.


class Settings(NamedTuple):
    max_steps: int
    kl_weight: float
    logit_weight: float


class Outcome(NamedTuple):
    """A restart's result on held-out data. Its cost is `loss + price * paths`."""

    loss: float
    paths: float
    price: float


def default_recipe(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, settings: Settings
) -> Outcome:
    """Fits and aligns the encoder. The decoder then learns from its parameters, and is pruned."""
    encoder, decoder, sizes = network.encoder, network.decoder, network.decoder.sizes
    encoder_steps = warm_up(encoder, train, held, trainer, settings.max_steps)
    params, held_params = encoder.infer(train).mean, encoder.infer(held).mean

    with torch.no_grad():
        evidence = encoder(held)
    # The mutual information of the parameters and one step, in nats.
    information = torch.log1p(evidence.slopes.square().sum(1) / evidence.variance).sum(1).mean().item() / 2
    price = min(_HIGHEST_PRICE, max(_LOWEST_PRICE, information / _EDGES_PER_INFORMATION)) / sizes.outputs
    limits = (1 / price, _MULTIPLIER_RANGE / price)
    pruner = Pruner(
        trainer.job, math.exp(price * sizes.tokens), lambda _: {"multiplier": limits[0], "limits": limits}
    )

    floor = torch.zeros((), dtype=torch.float64)

    def anneal(fraction: float) -> bool:
        pruned = (fraction - _PRUNING_STARTS) / _BIAS_DECAY_SHARE
        decoder.gate_bias.fill_(math.inf if pruned < 0 else _OPEN_BIAS * max(0, 1 - pruned))
        coarseness = max(0, 1 - fraction / (_REFINING_SHARE * _PRUNING_STARTS))
        floor.fill_(_COARSEST_SCALE**coarseness * likelihood.FINEST_SCALE ** (1 - coarseness))
        return pruned >= 0 and decoder.has_gates and pruner.begin()

    def loss(pruning: bool) -> Tensor:
        prediction, targets = decode_sample(decoder, train, params, trainer.job)
        variance = likelihood.variance(prediction.log_scale, floor)
        nll = likelihood.negative_log_likelihood((prediction.mean - targets).square(), variance)
        other = likelihood.balanced_mean(nll, variance) + settings.logit_weight * prediction.logit_loss
        # The constraint needs a positive level. This has the value of the geometric mean error, and the
        # gradient of the log-likelihood, so that 1 / λ is the price of a path in nats.
        other = other - other.detach() + nll.detach().mean().exp()
        return pruner(prediction.path_loss, other, pruning)

    def evaluate() -> Figures:
        figures = held_out_figures(network.predict(held, held_params), held)
        return {**figures, **pruner.figures(), "score": figures[_NLL] + price * figures["paths"]}

    steps = max(encoder_steps // 2, min(_LEAST_DECODER_STEPS, settings.max_steps))
    trainer.run(
        "prune", decoder, loss, evaluate, steps=steps, rate=DECODER_RATE, anneal=anneal, loss_state=pruner
    )
    final = evaluate()
    return Outcome(final[_NLL], final["paths"], price)


def paper_recipe(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, settings: Settings
) -> Outcome:
    """Trains encoder and decoder together from the start, under equations 8 to 11."""
    encoder, decoder = network.encoder, network.decoder
    pruner = Pruner(
        trainer.job,
        _PAPER_SLACK,
        lambda level: {"multiplier": min(_EDGES_PER_ERROR / level, _LARGEST_MULTIPLIER)},
    )
    sampler = Sampler(train, trainer.job.ranks.share(BATCH))

    def anneal(fraction: float) -> bool:
        return fraction >= _PRUNING_STARTS and decoder.has_gates and pruner.begin()

    def loss(pruning: bool) -> Tensor:
        batch = sampler.draw()
        posterior = pool(encoder(batch), batch)
        prediction, targets = decode_sample(decoder, batch, posterior.sample(), trainer.job)
        other = F.huber_loss(prediction.mean, targets) + settings.kl_weight * posterior.divergence()
        other = other + settings.logit_weight * prediction.logit_loss
        return pruner(prediction.path_loss, other, pruning)

    def evaluate() -> Figures:
        figures = held_out_figures(network.predict(held), held)
        return {**figures, **pruner.figures(), "score": math.log(figures["error"] + 1e-12)}

    nn.init.normal_(encoder.direct.weight, std=decoder.sizes.known**-0.5 * _FIRST_SLOPE)
    trainer.run(
        "joint",
        network,
        loss,
        evaluate,
        steps=settings.max_steps,
        rate=_PAPER_RATE,
        anneal=anneal,
        keep_best=False,
        loss_state=pruner,
    )
    final = evaluate()
    return Outcome(final["score"], final["paths"], _PAPER_PRICE)


def decode_sample(
    decoder: Decoder, steps: Transitions, params: Tensor, job: Job
) -> tuple[Prediction, Tensor]:
    """The decoder's prediction for a random batch of `steps`, and its targets."""
    rows = steps.random_rows(job.ranks.share(DECODER_BATCH))
    return decoder(steps.states[rows], steps.inputs[rows], params[steps.recording[rows]]), steps.targets[rows]


def held_out_figures(prediction: Prediction, steps: Transitions) -> Figures:
    squares = (prediction.mean - steps.targets).square()
    nll = likelihood.negative_log_likelihood(
        squares, likelihood.variance(prediction.log_scale, likelihood.floor_for(squares))
    )
    return {
        "error": squares.mean().item(),
        _NLL: nll.mean().item(),
        "paths": prediction.path_loss.item(),
    }

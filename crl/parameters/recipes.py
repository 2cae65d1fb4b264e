"""Two ways to train the network: ours, and the paper's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.job import Job
from crl.parameters import likelihood
from crl.parameters.decoders import Decoder, Prediction
from crl.parameters.encoder import pool
from crl.parameters.network import Network
from crl.parameters.sampler import Sampler
from crl.parameters.transitions import Transitions
from crl.parameters.warm_up import BATCH, warm_up
from crl.training import Figures, Trainer
from sparse_attn import LossConstraint

DECODER_BATCH, DECODER_RATE, SHORTEST = 256, 6e-3, 1500
OPEN_BIAS, PRUNING_STARTS, ANNEALING = 5.0, 0.35, 0.2
HIGHEST_PRICE = 0.03


class Settings(NamedTuple):
    max_steps: int
    kl_weight: float
    logit_weight: float


class Outcome(NamedTuple):
    """A restart's result on held-out data. Its cost is `loss + price * paths`."""

    loss: float
    paths: float
    price: float


class _Pruner:
    """Equation 10. The target is `slack` times the level that the other losses had when pruning began."""

    def __init__(self, job: Job, slack: float, settings: Callable[[float], dict[str, Any]]) -> None:
        """`settings` gives those of the constraint, from that level."""
        self.job, self.slack, self.settings = job, slack, settings
        self.level = torch.full((), math.nan, dtype=torch.float64)
        self.constraint: LossConstraint | None = None

    def begin(self) -> bool:
        """Sets the target, if it has none yet. That takes one finite loss, so it returns whether it could."""
        if self.constraint is None and not self.level.isnan():
            self._constrain()
        return self.constraint is not None

    def __call__(self, path_loss: Tensor, other: Tensor, pruning: bool) -> Tensor:
        if not pruning:
            self._follow(self.job.mean(other.detach()).double())
            return other
        assert self.constraint is not None
        # Dividing by λ leaves the gradient's direction alone, and keeps its size steady.
        multiplier = self.constraint.multiplier
        return self.constraint(path_loss, other) / multiplier

    def _follow(self, value: Tensor) -> None:
        """A geometric moving average, which starts at the first finite value and passes over the others."""
        value = value.nan_to_num(math.nan, math.nan, math.nan)
        moved = self.level * (value / self.level) ** 0.03
        # Where one of the two is NaN, fmax is the other.
        torch.where(moved.isnan(), self.level.fmax(value), moved, out=self.level)

    def _constrain(self) -> LossConstraint:
        level = self.level.item()
        settings = {**self.settings(level), "synchronize": self.job.ranks > 1}
        self.constraint = LossConstraint(self.slack * level, **settings)
        return self.constraint

    def state_dict(self) -> dict[str, Any]:
        return {"level": self.level.item(), "constraint": self.constraint and self.constraint.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level.fill_(state["level"])
        if state["constraint"] is not None:
            self._constrain().load_state_dict(state["constraint"])

    def figures(self) -> Figures:
        return {} if self.constraint is None else {"multiplier": self.constraint.multiplier.item()}


def default_recipe(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, settings: Settings
) -> Outcome:
    """Fits and aligns the encoder. The decoder then learns from its parameters, and is pruned."""
    encoder, decoder, sizes = network.encoder, network.decoder, network.decoder.sizes
    effort = warm_up(encoder, train, held, trainer, settings.max_steps)
    params, held_params = encoder.infer(train).mean, encoder.infer(held).mean

    # An edge may cost a fiftieth of what the parameters are expected to tell about a step, in nats.
    with torch.no_grad():
        evidence = encoder(held)
    told = torch.log1p(evidence.slopes.square().sum(1) / evidence.variance).sum(1).mean().item() / 2
    price = min(HIGHEST_PRICE, max(1e-3, told / 50)) / sizes.outputs
    limits = (1 / price, 10 / price)
    pruner = _Pruner(
        trainer.job, math.exp(price * sizes.tokens), lambda _: {"multiplier": limits[0], "limits": limits}
    )

    floor = torch.zeros((), dtype=torch.float64)

    def anneal(fraction: float) -> bool:
        pruned = (fraction - PRUNING_STARTS) / ANNEALING
        decoder.gate_bias.fill_(math.inf if pruned < 0 else OPEN_BIAS * max(0, 1 - pruned))
        coarseness = max(0, 1 - fraction / (0.7 * PRUNING_STARTS))
        floor.fill_(0.5**coarseness * likelihood.FINEST_SCALE ** (1 - coarseness))
        return pruned >= 0 and decoder.has_gates and pruner.begin()

    def loss(pruning: bool) -> Tensor:
        prediction, targets = decode_sample(decoder, train, params, trainer.job)
        variance = likelihood.variance(prediction.log_scale, floor)
        surprise = likelihood.surprise((prediction.mean - targets).square(), variance)
        other = likelihood.balanced_mean(surprise, variance) + settings.logit_weight * prediction.logit_loss
        # The constraint needs a positive level. This has the value of the geometric mean error, and the
        # gradient of the log-likelihood, so that 1 / λ is the price of a path in nats.
        other = other - other.detach() + surprise.detach().mean().exp()
        return pruner(prediction.path_loss, other, pruning)

    def evaluate() -> Figures:
        figures = held_out_figures(network.predict(held, held_params), held)
        return {**figures, **pruner.figures(), "score": figures["surprise"] + price * figures["paths"]}

    steps = max(effort // 2, min(SHORTEST, settings.max_steps))
    trainer.run(
        "prune", decoder, loss, evaluate, steps=steps, rate=DECODER_RATE, anneal=anneal, memory=pruner
    )
    final = evaluate()
    return Outcome(final["surprise"], final["paths"], price)


def paper_recipe(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, settings: Settings
) -> Outcome:
    """Trains encoder and decoder together from the start, under equations 8 to 11."""
    encoder, decoder = network.encoder, network.decoder
    # λ starts where an edge is worth a thousandth of the error.
    pruner = _Pruner(trainer.job, 2.0, lambda level: {"multiplier": min(1e3 / level, 1e8)})
    sampler = Sampler(train, trainer.job.share(BATCH))

    def anneal(fraction: float) -> bool:
        return fraction >= PRUNING_STARTS and decoder.has_gates and pruner.begin()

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

    # A small slope would leave the posterior at the prior, and the decoder would learn to ignore it.
    nn.init.normal_(encoder.direct.weight, std=decoder.sizes.known**-0.5 * 0.3)
    trainer.run(
        "joint",
        network,
        loss,
        evaluate,
        steps=settings.max_steps,
        rate=3e-3,
        anneal=anneal,
        keep_best=False,
        memory=pruner,
    )
    final = evaluate()
    return Outcome(final["score"], final["paths"], 0.01)


def decode_sample(
    decoder: Decoder, steps: Transitions, params: Tensor, job: Job
) -> tuple[Prediction, Tensor]:
    """The decoder's prediction for a random batch of `steps`, and its targets."""
    rows = steps.random_rows(job.share(DECODER_BATCH))
    return decoder(steps.states[rows], steps.inputs[rows], params[steps.recording[rows]]), steps.targets[rows]


def held_out_figures(prediction: Prediction, steps: Transitions) -> Figures:
    squares = (prediction.mean - steps.targets).square()
    surprise = likelihood.surprise(
        squares, likelihood.variance(prediction.log_scale, likelihood.floor_for(squares))
    )
    return {
        "error": squares.mean().item(),
        "surprise": surprise.mean().item(),
        "paths": prediction.path_loss.item(),
    }

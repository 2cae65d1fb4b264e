"""The paper's recipe: the encoder learns only through the decoder, whose pruning separates the parameters."""

import math

import torch
from torch import Tensor, nn

from crl.parameters.contacts import has_rare_events
from crl.parameters.decoders import Prediction
from crl.parameters.encoder import Encoder
from crl.parameters.joint import OPEN_LOGIT_GAIN, Draw, prune_jointly
from crl.parameters.network import Network
from crl.parameters.outcome import Outcome, Settings, decode_sample, held_out_figures
from crl.parameters.plain_encoders import BatchScale
from crl.parameters.sampler import Sampler
from crl.parameters.transitions import Transitions
from crl.training import Figures, Trainer, constant, student_t

_RATE = 3e-3
_MOST_SIMPLE_STEPS = 2000
_DEGREES_OF_FREEDOM, _FINEST_SCALE, _VARIANCE_RATE = 4, 0.01, 0.02
_PRICE = 0.01  # In the choice between restarts, a path counts as much as 1% of the error.
_FIRST_SLOPE = 0.3  # A small slope would leave the posterior at the prior, and the decoder would ignore it.


def paper_recipe(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, settings: Settings
) -> Outcome:
    """Fits with every gate open, and then prunes under equations 8 to 11."""
    encoder, decoder, job = network.encoder, network.decoder, trainer.job
    sampler = Sampler(train, job.ranks.share(encoder.steps_per_batch), encoder.steps_per_recording)
    noise, eventful = nn.Module(), has_rare_events(train)
    noise.register_buffer("variance", variance := torch.ones(train.targets.shape[1:]))

    def draw(blind: bool = False) -> Draw:
        batch = sampler.draw()
        posterior = encoder.posterior(batch)
        for part in encoder.modules():
            if isinstance(part, BatchScale) and part.training:
                part.moments.copy_(job.ranks.mean(part.moments))
        params = posterior.sample().roll(int(blind), 0)
        return Draw(*decode_sample(decoder, batch, params, job), settings.kl_weight * posterior.divergence())

    def loss(_: None) -> Tensor:
        """Each variable's error counts against its own size, so that weak parameters are found too."""
        prediction, targets, divergence = draw()
        squares = (prediction.mean - targets).square()
        assumed = variance + _FINEST_SCALE**2
        nll = student_t.negative_log_likelihood(squares, _DEGREES_OF_FREEDOM, assumed)
        # The scale of Student's t ignores a few large errors, unless those are all that there is to learn.
        trust = 1 if eventful else (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + squares / assumed)
        recent = job.ranks.mean((trust * squares).detach().mean(0))
        variance.lerp_(torch.where(recent.isfinite(), recent, variance), _VARIANCE_RATE)
        return nll.mean() + divergence + OPEN_LOGIT_GAIN * settings.logit_weight * prediction.logit_loss

    def evaluate() -> Figures:
        return _figures(network.predict(held), held)

    if isinstance(encoder, Encoder):
        nn.init.normal_(encoder.direct.weight, std=decoder.sizes.known**-0.5 * _FIRST_SLOPE)
    decoder.gate_bias.fill_(math.inf)
    for phase, steps in (("simple", simple_steps(settings.max_steps)), ("open", settings.max_steps)):
        with network.simplified(phase == "simple"):
            trainer.run(
                phase,
                network,
                loss,
                evaluate,
                steps=steps,
                rate=_RATE,
                schedule=constant,
                keep_best=False,
                loss_state=noise,
            )
    prune_jointly(
        "prune", network, decoder, draw, evaluate, trainer, settings.max_steps, settings.logit_weight
    )
    if not isinstance(encoder, Encoder):
        encoder.standardise(train)
    final = evaluate()
    return Outcome(final["score"], final["paths"], _PRICE)


def simple_steps(max_steps: int) -> int:
    return min(_MOST_SIMPLE_STEPS, math.ceil(max_steps / 2))


def _figures(prediction: Prediction, steps: Transitions) -> Figures:
    figures = held_out_figures(prediction, steps)
    return {"error": figures["error"], "paths": figures["paths"], "score": math.log(figures["error"] + 1e-12)}

"""Prunes a decoder while its parameters are free to change, so that they turn to where the graph is sparsest.

An edge that is dropped now and then costs the square of its effect. The gates answer by dropping weak edges
more often, so that the total cost is concave in each effect, and least where the effects are sparse. For that
the edges must flicker. So the phase begins with a loose bound on the loss and a strong logit loss, and then
both shrink.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crl.parameters.decoders import Decoder, Prediction
from crl.training import Figures, Trainer
from sparse_attn import LossConstraint

OPEN_LOGIT_GAIN = 1e3  # On `logit_weight`, before this phase. It keeps the logits where gates can move.
_RATE = 3e-3
_BATCHES_TO_MEASURE = 20
_ROBUST_SCALE = 3.0  # In root mean squared errors. A larger error counts only by its logarithm.
# The bound lies above the first loss by a margin: so many times that loss, but no more than this share of
# what the loss would rise by under another recording's parameters.
_MARGIN_OVER_LOSS, _MARGIN_OVER_GAIN = 2.5, 0.2
_LOGIT_GAIN = 4e3  # On `logit_weight`, in margins.
# The part of the phase in which the margin and the logit loss shrink, by these factors:
_COOLING = (0.2, 0.55)
_LAST_MARGIN, _LAST_LOGIT_WEIGHT = 0.04, 0.002
_LAST_LEVEL = 0.4  # The loss itself falls as the rate decays, and the bound keeps up with it.
_OPEN_BIAS, _BIAS_DECAY_SHARE = 3.0, 0.06  # Gates that were held open close gradually.
# λ is in paths per token and margin. Below this range an easy bound would cut true edges, and above it a
# hard one would make paths so cheap that nothing turns.
_LEAST_MULTIPLIER, _LARGEST_MULTIPLIER, _MULTIPLIER_RATE = 2.0, 6.0, 0.05


class Draw(NamedTuple):
    """A random batch, decoded."""

    prediction: Prediction
    targets: Tensor
    penalty: Tensor  # On the parameters, such as their weighted divergence from the prior.


def prune_jointly(
    name: str,
    module: nn.Module,
    decoder: Decoder,
    draw: Callable[[bool], Draw],
    evaluate: Callable[[], Figures],
    trainer: Trainer,
    steps: int,
    logit_weight: float,
    least_error: float = 1e-12,
) -> None:
    """Equations 9 and 10. `draw(True)` must give each recording the parameters of another.

    A decoder that is more precise than `least_error` begins as if it were not. Beside its own tiny errors, a
    dropped edge would count as an outlier, and its gate would get no gradient to open again.
    """
    module.eval()
    (errors, penalty), (blind_errors, _) = (_measure(draw, blind) for blind in (False, True))
    first_scale = _ROBUST_SCALE**2 * errors.mean().clamp(min=least_error)
    level, blind_level = (_robust_mean(x, first_scale) for x in (errors, blind_errors))
    first_margin = torch.minimum(
        _MARGIN_OVER_LOSS * level.clamp(min=least_error), _MARGIN_OVER_GAIN * (blind_level - level)
    )
    first_margin = first_margin.clamp(min=1e-3 * first_scale)
    first_bias = _OPEN_BIAS if decoder.gate_bias.isinf() else 0.0

    limits = _LEAST_MULTIPLIER * decoder.sizes.tokens, _LARGEST_MULTIPLIER * decoder.sizes.tokens
    constraint = LossConstraint(
        1.0,
        rate=_MULTIPLIER_RATE,
        multiplier=limits[1],
        limits=limits,
        synchronize=trainer.job.ranks.count > 1,
    )
    scale, margin, weight = torch.zeros(3)
    cooled = math.nan

    def anneal(fraction: float) -> None:
        nonlocal cooled
        decoder.gate_bias.fill_(first_bias * max(0, 1 - fraction / _BIAS_DECAY_SHARE))
        if cooled != (share := min(1, max(0, (fraction - _COOLING[0]) / (_COOLING[1] - _COOLING[0])))):
            cooled = share
            scale.copy_(first_scale * _LAST_MARGIN**share), margin.copy_(first_margin * _LAST_MARGIN**share)
            weight.copy_(_LOGIT_GAIN * logit_weight * first_margin * _LAST_LOGIT_WEIGHT**share)
            constraint.target.copy_((_LAST_LEVEL**share * _robust_mean(errors, scale) + penalty) / margin + 1)

    def loss(_: None) -> Tensor:
        prediction, targets, penalty = draw(False)
        error = _robust_mean((prediction.mean - targets).square(), scale)
        other = (error + penalty + weight * prediction.logit_loss) / margin
        if not decoder.has_gates:
            return other / constraint.target
        # Dividing by λ and the bound leaves the gradient's direction alone, and keeps its size steady.
        divisor = constraint.multiplier * constraint.target
        return constraint(prediction.path_loss, other) / divisor

    def figures() -> Figures:
        return {**evaluate(), "multiplier": constraint.multiplier.item()}

    trainer.run(
        name,
        module,
        loss,
        figures if decoder.has_gates else evaluate,
        steps=steps,
        rate=_RATE,
        anneal=anneal,
        keep_best=False,
        loss_state=constraint,
    )


@torch.no_grad()
def _measure(draw: Callable[[bool], Draw], blind: bool) -> tuple[Tensor, Tensor]:
    """Squared errors, and the mean penalty."""
    draws = [draw(blind) for _ in range(_BATCHES_TO_MEASURE)]
    errors = torch.cat([(prediction.mean - targets).square() for prediction, targets, _ in draws])
    return errors, torch.stack([penalty for _, _, penalty in draws]).mean()


def _robust_mean(squared_errors: Tensor, squared_scale: Tensor) -> Tensor:
    return squared_scale * torch.log1p(squared_errors / squared_scale).mean()

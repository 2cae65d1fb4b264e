"""Whether the parameters' effects are truly apart, by the encoder's slopes and not by the learnt gates.

A gate also closes where a slope merely passes through 0, and a weak edge gets pruned. Both would certify a
blend.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crl.parameters.encoder import Encoder
from crl.parameters.identifiability import Identifiability
from crl.parameters.network import Network
from crl.parameters.transitions import Transitions

_MOST_STEPS, _NUDGE = 4000, 0.05
_ABSENT, _SLIGHT = 0.1, 0.3  # One slope, as a share of another.
_PEAK = 2.0  # So many times more must be absent than slight. Slopes that only cross 0 give a half.
_LEAST_SHARE = 0.03  # Of all that a parameter does.


def split_by_input(encoder: Encoder, steps: Transitions) -> Tensor:
    """[step, parameter, part, feature].

    The parts are the tokens with the inputs at rest, and then what each adds.
    """

    def slopes(inputs: Tensor) -> Tensor:
        return encoder(replace(steps, inputs=inputs)).slopes.unflatten(2, (encoder.sizes.tokens, -1))

    if encoder.rest is None:
        return slopes(steps.inputs)
    rest = encoder.rest.to(steps.inputs.device).expand_as(steps.inputs)
    idle, own = slopes(rest), torch.eye(encoder.sizes.inputs, dtype=torch.bool)[..., None]
    return torch.cat([idle, *(slopes(torch.where(one, steps.inputs, rest)) - idle for one in own)], 2)


def confirm(criterion: Identifiability, network: Network, survey: Transitions) -> Identifiability:
    """Keeps what the graphs tell apart where the slopes agree, and adds what an input tells apart."""
    used = ~criterion.unused
    if not isinstance(network.encoder, Encoder) or not network.decoder.takes_rules or used.sum() < 2:
        return criterion
    apart = (~criterion.mixed_with & _told_apart(network, survey, False)) | apart_by_input(network, survey)
    mixed = np.outer(used, used) & ~apart & ~np.eye(len(used), dtype=bool)
    identifiable = used & ~criterion.undecided & ~mixed.any(1)
    return Identifiability(identifiable, criterion.unused, criterion.undecided, mixed)


def apart_by_input(network: Network, survey: Transitions) -> NDArray[np.bool_]:
    """[i, j]: whether i acts somewhere without j, once what each input adds is set apart.

    False without inputs.
    """
    if getattr(network.encoder, "rest", None) is None:
        return np.zeros((network.encoder.sizes.params,) * 2, bool)
    return _told_apart(network, survey, True)


@torch.no_grad()
def _told_apart(network: Network, survey: Transitions, by_input: bool) -> NDArray[np.bool_]:
    encoder, rows = network.encoder, torch.arange(0, len(survey), 1 + len(survey) // _MOST_STEPS)
    assert isinstance(encoder, Encoder)
    steps, carry = survey.rows(rows), _warp_slopes(network, survey)[survey.recording[rows]]
    slopes = (
        split_by_input(encoder, steps)
        if by_input
        else encoder(steps).slopes.unflatten(2, (encoder.sizes.tokens, -1))
    )
    return _apart(torch.einsum("spq,sqkf->spkf", carry, slopes))


def _warp_slopes(network: Network, survey: Transitions) -> Tensor:
    """[recording, final parameter, the encoder's]: how the latter move with the former."""
    used, unit = network.encoder.used, torch.eye(network.encoder.sizes.params)
    if network.warp is None:
        return unit.expand(survey.n_recordings, -1, -1)
    params = network.encoder.infer(survey).mean
    ahead, behind = (
        network.warp((params[:, None] + x * unit).flatten(0, 1), used) for x in (_NUDGE, -_NUDGE)
    )
    return torch.linalg.pinv((ahead - behind).unflatten(0, (len(params), -1)) / (2 * _NUDGE))


def _apart(slopes: Tensor) -> NDArray[np.bool_]:
    """[i, j]: whether some part has a whole region of states in which i acts and j does not."""
    sizes = slopes.norm(dim=3)
    result = []
    for own in sizes.unbind(1):
        absent, slight = (
            ((sizes < share * own[:, None]) * own[:, None]).sum(0) for share in (_ABSENT, _SLIGHT)
        )
        result.append(((absent > _PEAK * (slight - absent)) * absent).sum(1) > _LEAST_SHARE * own.sum())
    return torch.stack(result).numpy(force=True)

"""The decoders of the restarts that were not kept.

Where they disagree with the kept one, the data is silent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crl.parameters.decoders import Decoder
from crl.parameters.network import Network
from crl.parameters.transitions import Transitions

_MOST_RIVALS = 3
# Times the kept one's squared error. A restart that is worse has failed, or reads other parameters.
_WORST = 4.0


class Rival(NamedTuple):
    decoder: Decoder
    remix: Tensor  # [1 + parameter, parameter]: an affine map from the kept parameters to what it reads.

    @classmethod
    def of(cls, network: Network) -> "Rival":
        """The kept network itself."""
        corners = network.encoder.for_decoder(F.pad(torch.eye(network.decoder.sizes.params), (0, 0, 1, 0)))
        return cls(network.decoder, torch.cat([corners[:1], corners[1:] - corners[0]]))


@torch.no_grad()
def find_rivals(restarts: Sequence[Network], survey: Transitions, held: Transitions) -> tuple[Rival, ...]:
    """The first of `restarts` is the one that was kept."""
    kept, rivals = restarts[0], []
    params, held_params = kept.infer(survey).mean, kept.infer(held).mean[held.recording]

    def error(decoder: Decoder, remix: Tensor) -> Tensor:
        return (
            (decoder(held.states, held.inputs, remix[0] + held_params @ remix[1:]).mean - held.targets)
            .square()
            .mean()
        )

    for other in restarts[1 : 1 + _MOST_RIVALS]:
        remix = affine_map(
            params, other.encoder.for_decoder(other.infer(survey).mean), torch.ones(len(params)), 1e-3
        )
        if error(other.decoder, remix) < _WORST * error(*Rival.of(kept)):
            rivals.append(Rival(other.decoder.cpu(), remix.cpu()))
    return tuple(rivals)


def affine_map(sources: Tensor, targets: Tensor, weights: Tensor, ridge: float) -> Tensor:
    """[1 + source, target], by weighted least squares that is drawn towards the identity."""
    design = F.pad(sources, (1, 0), value=1.0).double()
    weighted, unit = design.T * weights, torch.eye(design.shape[1], dtype=torch.float64)
    return torch.linalg.solve(
        weighted @ design + ridge * unit, weighted @ targets.double() + ridge * unit[:, 1:]
    ).float()

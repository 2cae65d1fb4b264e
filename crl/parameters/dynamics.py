"""One step of the one-step model, in the user's units, as a module with gradients."""

import numpy as np
import torch
from torch import Tensor, nn

from crl.parameters import likelihood
from crl.parameters.network import Network
from crl.parameters.scaling import Scaling, as_differences


class Dynamics(nn.Module):
    """It scales in float64, since a variable may sit on an offset that float32 cannot resolve."""

    differences: Tensor
    center: Tensor
    spread: Tensor
    input_center: Tensor
    input_spread: Tensor
    inertia: Tensor
    unit: Tensor

    def __init__(self, network: Network, scaling: Scaling) -> None:
        super().__init__()
        self.network = network
        arrays = {
            "differences": as_differences(np.eye(scaling.lag)),
            "center": scaling.states.center,
            "spread": scaling.states.spread,
            "input_center": scaling.inputs.center,
            "input_spread": scaling.inputs.spread,
            "inertia": scaling.inertia,
            "unit": scaling.unit,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, past: Tensor, params: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The next frame and its noise, from [batch, token, feature, lag] and inputs [batch, input, lag]."""
        states = ((past @ self.differences - self.center) / self.spread).flatten(2)
        drives = (inputs @ self.differences - self.input_center) / self.input_spread
        linear = torch.einsum("skd,kdf->skf", states, self.inertia[:, :-1]) + self.inertia[:, -1]
        known = self.network.encoder.for_decoder(params.float())
        prediction = self.network.decoder(states.float(), drives.float(), known)
        noise = self.unit * likelihood.variance(prediction.log_scale).sqrt()
        return past[..., -1] + linear + self.unit * prediction.mean, noise

"""The paper's encoders: ordinary networks from a trajectory to its parameters, trained through a decoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters.encoder import Posterior
from crl.parameters.layers import gated_blocks, run
from crl.parameters.transitions import Sizes, Transitions

_FIRST_LOG_SPREAD = -5.0  # With a wide posterior, the decoder would learn to ignore the parameters.


class PlainEncoder(nn.Module):
    """It pools over the steps, so that it takes recordings of any length.

    The decoder reads its raw output. `infer` gives that output standardised, and `for_decoder` goes back.
    """

    used: Tensor
    center: Tensor
    spread: Tensor
    steps_per_batch = 3000  # A recording gives one noisy gradient however long it is, so a batch needs many.
    steps_per_recording = 128
    simple = False  # While it is set, the network is of the lowest order that can show a parameter.

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("used", torch.ones(sizes.params, dtype=torch.bool))
        self.register_buffer("center", torch.zeros(sizes.params))
        self.register_buffer("spread", torch.ones(sizes.params))

    def posterior(self, steps: Transitions) -> Posterior:
        mean, log_spread = self(steps).chunk(2, 1)
        return Posterior(mean, torch.diag_embed((2 * (log_spread + _FIRST_LOG_SPREAD).clamp(-15, 5)).exp()))

    @torch.no_grad()
    def infer(self, steps: Transitions) -> Posterior:
        mean, covariance = map(torch.cat, zip(*map(self.posterior, steps.chunks()), strict=True))
        scale = self.used / self.spread
        return Posterior((mean - self.center) * scale, covariance * scale.outer(scale))

    def for_decoder(self, params: Tensor) -> Tensor:
        return self.center + self.spread * self.used * params

    @torch.no_grad()
    def standardise(self, steps: Transitions) -> None:
        raw = self.for_decoder(self.infer(steps).mean)
        self.center.copy_(raw.mean(0)), self.spread.copy_(raw.std(0, correction=0).clamp(min=1e-6))


class MlpEncoder(PlainEncoder):
    """A perceptron with multiplicative units reads each step, and another reads their mean.

    While it is `simple` it sees only second moments. First moments hold a parameter times the sign of some
    variable, and a decoder that learns to undo that sign never lets go of it.
    """

    _WIDTH, _GATES, _GATE_WIDTH = 64, 8, 32

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        n_in, width, narrow = sizes.known + sizes.outputs, self._WIDTH, self._GATE_WIDTH
        self.factors = nn.ModuleList(nn.Linear(n_in, width) for _ in range(2))
        self.gates = nn.Sequential(
            nn.Linear(n_in, narrow), gated_blocks(1, narrow), last := nn.Linear(narrow, self._GATES)
        )
        for weight in (last.weight, last.bias, *(factor.get_parameter("bias") for factor in self.factors)):
            nn.init.zeros_(weight)  # So that nothing jumps when it stops being simple.
        self.head = nn.Sequential(
            nn.Linear(width, width), gated_blocks(3, width), nn.Linear(width, 2 * sizes.params)
        )

    def forward(self, steps: Transitions) -> Tensor:
        rows = torch.cat([x.flatten(1) for x in (steps.states, steps.inputs, steps.targets)], 1)
        first, second = (
            F.linear(rows, f.get_parameter("weight")) if self.simple else f(rows) for f in self.factors
        )
        features = (first * second).unflatten(1, (self._GATES, -1))
        if not self.simple:
            features = features * (2 * torch.sigmoid(2 * run(rows, self.gates)))[..., None]
        if steps.present is not None:
            features = features * steps.present[:, None, None]
        return run(F.layer_norm(steps.mean_by_recording(features.flatten(1)), [self._WIDTH]), self.head)


class BatchScale(nn.Module):
    """Batch normalisation without weights. Its `moments` are plain state, which ranks can average."""

    moments: Tensor  # The running mean and variance.
    _RATE = 0.1

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.stack([torch.zeros(size), torch.ones(size)]))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.batch_norm(x, self.moments[0], self.moments[1])
        self.moments.lerp_(torch.stack([x.detach().mean(0), x.detach().var(0)]), self._RATE)
        return F.batch_norm(x, None, None, training=True)


class CnnEncoder(PlainEncoder):
    """Filters slide over time, alike for every token, and each keeps its largest response.

    That suits objects of one kind whose parameters show in rare events. Each filter starts as one channel or
    its negative, so the first features are the extremes of each variable.
    """

    steps_per_recording = 512
    _WIDTH = 32
    _STEP_SCALE = 0.05  # A step is standardised apart from the state, and is truly about this much smaller.
    _DEEP_SCALE = 0.1  # The linear readout finds the parameters first, and the deep one refines it.

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        n_in = (sizes.features + sizes.inputs) * sizes.lag + sizes.features
        channels, width = math.ceil(sizes.params / sizes.tokens), self._WIDTH
        self.filters = nn.Parameter(torch.cat([torch.eye(n_in), -torch.eye(n_in)], 1))
        self.linear = nn.Linear(2 * n_in, channels, bias=False)
        self.deep = nn.Sequential(
            nn.Linear(2 * n_in, width), gated_blocks(1, width), last := nn.Linear(width, channels)
        )
        self.norms = nn.ModuleList(BatchScale(size) for size in (2 * n_in, channels))
        # A random rotation, so that only the loss can tie a parameter to a token.
        self.head = nn.Linear(channels * sizes.tokens, 2 * sizes.params)
        with torch.no_grad():
            self.linear.weight.mul_(0.2), last.weight.zero_(), self.head.weight.zero_()
            nn.init.orthogonal_(self.head.weight[: sizes.params])

    def forward(self, steps: Transitions) -> Tensor:
        inputs = steps.inputs.flatten(1)[:, None].expand(-1, self.sizes.tokens, -1)
        rows = torch.cat([steps.states, inputs, self._STEP_SCALE * steps.targets], 2)
        pooled = self.norms[0](steps.max_by_recording(rows @ self.filters).flatten(0, 1))
        channels = self.norms[1](self.linear(pooled) + self._DEEP_SCALE * run(pooled, self.deep))
        return self.head(channels.view(steps.n_recordings, -1))

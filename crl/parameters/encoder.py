"""The encoder: a learnt weighted least squares, which takes recordings of any length."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters import likelihood
from crl.parameters.layers import gated_blocks, run
from crl.parameters.transitions import Sizes, Transitions

REWEIGHTINGS = 4


class Evidence(NamedTuple):
    """What each step says: residual ≈ parameters @ slopes, with this variance."""

    residual: Tensor  # [step, output]
    variance: Tensor  # [step, output]
    slopes: Tensor  # [step, parameter, output]


class Posterior(NamedTuple):
    mean: Tensor  # [recording, parameter]
    covariance: Tensor  # [recording, parameter, parameter]

    @property
    def std(self) -> Tensor:
        return self.covariance.diagonal(dim1=1, dim2=2).sqrt()

    def of_steps(self, steps: Transitions) -> "Posterior":
        return Posterior(self.mean[steps.recording], self.covariance[steps.recording])

    def sample(self) -> Tensor:
        factor = torch.linalg.cholesky_ex(self.covariance.double()).L.float()
        return self.mean + (factor @ torch.randn_like(self.mean)[..., None])[..., 0]

    def divergence(self) -> Tensor:
        """The mean KL divergence from the unit normal prior."""
        squares = self.mean.square() + self.covariance.diagonal(dim1=1, dim2=2)
        return ((squares - 1).sum(1) - self.covariance.slogdet().logabsdet).mean() / 2


class Encoder(nn.Module):
    """From each state, a network gives the expected step, its slope in every parameter, and its noise.

    A step is then a Gaussian observation of the parameters, and the posterior is their product with the
    prior. A step that says nothing has no slope, so rare events are not diluted by the rest.
    """

    used: Tensor
    floor: Tensor  # [output]: the least noise that is assumed.
    steps_per_batch = 640  # A posterior pools many steps of one recording, and a batch needs several.
    steps_per_recording = 128
    simple = False  # While it is set, `posterior` takes the slopes to be linear in the state.
    rest: Tensor | None = None  # [input, lag]: the inputs when they drive nothing. Only a fit needs it.
    _reach: Tensor | None = None  # bool [parameter, output]

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        width, n_out = (64 if sizes.known <= 16 else 128), (2 + sizes.params) * sizes.outputs
        self.trunk = nn.Sequential(nn.Linear(sizes.known, width), gated_blocks(3, width))
        self.direct, self.head = nn.Linear(sizes.known, n_out), nn.Linear(width, n_out, bias=False)
        with torch.no_grad():
            self.direct.weight.mul_(0.1), self.direct.bias.zero_(), self.head.weight.zero_()
        self.register_buffer("used", torch.ones(sizes.params, dtype=torch.bool))
        self.register_buffer("floor", torch.full((sizes.outputs,), likelihood.FINEST_SCALE))

    def forward(self, steps: Transitions, nonlinear: str = "all") -> Evidence:
        """What may be `nonlinear` in the state is "nothing", the "mean" and its noise, or "all"."""
        known = torch.cat([steps.states.flatten(1), steps.inputs.flatten(1)], 1)
        out = self.direct(known)
        if nonlinear == "all":
            out = out + run(known, self.trunk, self.head)
        elif nonlinear == "mean":
            part = run(known, self.trunk) @ self.head.weight[: 2 * self.sizes.outputs].T
            out = out + F.pad(part, (0, self.sizes.params * self.sizes.outputs))
        mean, log_scale, slopes = out.unflatten(1, (-1, self.sizes.outputs)).tensor_split([1, 2], 1)
        variance = likelihood.variance(log_scale[:, 0], self.floor)
        reach = self.used[:, None] if self._reach is None else self._reach
        return Evidence(steps.targets.flatten(1) - mean[:, 0], variance, slopes * reach)

    def posterior(self, steps: Transitions) -> Posterior:
        return pool(self(steps, "nothing" if self.simple else "all"), steps)

    def for_decoder(self, params: Tensor) -> Tensor:
        return params * self.used

    @torch.no_grad()
    def infer(self, steps: Transitions) -> Posterior:
        parts = [pool(self(chunk), chunk, REWEIGHTINGS) for chunk in steps.chunks()]
        return Posterior(*map(torch.cat, zip(*parts, strict=True)))

    @contextmanager
    def confined(self) -> Iterator[None]:
        """Meanwhile each token has a parameter that acts on it alone. Any others act on all."""
        sizes = self.sizes
        owner, token = torch.arange(sizes.params)[:, None], torch.arange(sizes.outputs) // sizes.features
        self._reach = (owner == token) | (owner >= sizes.tokens)
        yield
        with torch.no_grad():
            for weight in (self.direct.weight, self.direct.bias, self.head.weight):
                weight.view(2 + sizes.params, sizes.outputs, -1)[2:].mul_(self._reach[..., None])
        self._reach = None

    @torch.no_grad()
    def reset_linear_part(self) -> None:
        self.direct.reset_parameters()
        self.direct.weight.mul_(0.1), self.direct.bias.zero_()

    @torch.no_grad()
    def straighten_slopes(self) -> None:
        self.head.weight[2 * self.sizes.outputs :] = 0

    @torch.no_grad()
    def remix(self, matrix: Tensor, shift: Tensor | None = None) -> None:
        """Changes to parameters z', where z = shift + z' @ matrix. No prediction changes."""
        for weight in (self.direct.weight, self.direct.bias, self.head.weight):
            rows = weight.view(2 + self.sizes.params, -1)
            rows[2:] *= self.used[:, None]
            if shift is not None:
                rows[0] += shift @ rows[2:]
            rows[2:] = matrix @ rows[2:]


def pool(evidence: Evidence, steps: Transitions, reweightings: int = 0) -> Posterior:
    """Each reweighting trusts less the values that the last posterior explains badly, as Student's t asks."""
    posterior = None
    for _ in range(reweightings + 1):
        terms = weigh(evidence, steps.present, None if posterior is None else posterior.of_steps(steps))
        posterior = solve_sums(
            terms.new_zeros(steps.n_recordings, *terms.shape[1:]).index_add(0, steps.recording, terms)
        )
    assert posterior is not None
    return posterior


def weigh(evidence: Evidence, shares: Tensor | None, posterior: Posterior | None) -> Tensor:
    """[step, parameter, parameter + 1]: each step's precision and information.

    `posterior` has a row a step.
    """
    residual, variance, slopes = evidence
    nu, precision = likelihood.DEGREES_OF_FREEDOM, 1 / variance
    if posterior is not None:
        precision = (nu + 1) / (nu * variance + _squared_error(evidence, posterior))
    if shares is not None:
        precision = precision * shares[:, None]
    return ((slopes * precision[:, None]) @ torch.cat([slopes, residual[:, None]], 1).mT).double()


def solve_sums(sums: Tensor) -> Posterior:
    """From each recording's sum of `weigh`."""
    # The terms were rounded to float32, which must not turn a large singular sum indefinite.
    prior = torch.diag_embed(1 + 1e-6 * sums.diagonal(dim1=1, dim2=2))
    covariance = torch.linalg.inv_ex(sums[..., :-1] + prior).inverse
    return Posterior((covariance @ sums[..., -1:])[..., 0].float(), covariance.float())


def expected_error(evidence: Evidence, posterior: Posterior, steps: Transitions) -> Tensor:
    """[step, output]: the squared error, averaged over the posterior."""
    return _squared_error(evidence, posterior.of_steps(steps))


def _squared_error(evidence: Evidence, posterior: Posterior) -> Tensor:
    moments = torch.cat([posterior.mean[:, None], posterior.covariance], 1) @ evidence.slopes
    spread = (moments[:, 1:] * evidence.slopes).sum(1).clamp(min=0)
    return (evidence.residual - moments[:, 0]).square() + spread

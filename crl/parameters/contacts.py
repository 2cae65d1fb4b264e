"""A decoder for objects of one kind that act on each other only when they touch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters import likelihood
from crl.parameters.decoders import GATE_SCALE, Arrivals, Decoder, Prediction
from crl.parameters.layers import TokenLinear, gated_blocks, run
from crl.parameters.transitions import Sizes, Transitions
from crl.training import student_t

_PROPERTIES, _WIDTH, _DEGREES_OF_FREEDOM = 2, 32, 4
_FIRST_LOGIT = -3.0
_QUIET = 0.2  # The median size of a step's residual, over its root mean square. Normal noise has 0.67.


def has_rare_events(steps: Transitions) -> bool:
    """Whether these are several objects, some feature of which mostly just follows its inertia."""
    _, tokens, features = steps.targets.shape
    if tokens < 2 or features < 2 or steps.inputs.shape[1]:
        return False
    sizes = steps.targets[:: 1 + len(steps) // 20_000].flatten(0, 1).abs()
    return bool((sizes.median(0).values < _QUIET * sizes.square().mean(0).sqrt()).any())


class _Contacts(NamedTuple):
    """Object i's k-th partner is object (i + k) mod n, so that the first is itself."""

    partners: Tensor  # [object, partner]
    logits: Tensor  # [step, object, partner]
    effects: Tensor  # [step, object, partner, feature]
    paths: Tensor  # [step, object, partner]: how many an edge would carry
    owned: Arrivals  # The parameters that each object reads.


class ContactSpartan(Decoder):
    """SPARTAN in two layers: each object reads its own parameters, and then the objects that it touches.

    One network serves every pair of objects. It sees the parameters of both, such as their radii, and gives
    the logit of their edge and the effect of the contact. An object's edge to itself is its contact with the
    surroundings. Parameters act only through these edges, so an object in free flight depends on none.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        tokens, n_in = sizes.tokens, sizes.features * sizes.lag
        self.ownership = nn.Parameter(torch.ones(tokens * sizes.params))
        self.properties = TokenLinear(tokens, sizes.params, _PROPERTIES, 0.1)
        self.pair, self.alone = (
            nn.Sequential(
                nn.Linear(count * (n_in + _PROPERTIES), _WIDTH),
                gated_blocks(blocks, _WIDTH),
                nn.Linear(_WIDTH, 1 + sizes.features),
            )
            for count, blocks in ((2, 3), (1, 2))
        )
        with torch.no_grad():  # A contact depends on how two objects differ, and hardly on where they are.
            difference, total = self.pair.get_parameter("0.weight").chunk(2, 1)
            difference.mul_(4), total.mul_(0.1)
        self.free = TokenLinear(tokens, n_in, sizes.features, 0)
        # Of the noise in free flight, and in a contact.
        self.log_scales = nn.Parameter(torch.tensor([-1.0, 0.5]).repeat_interleave(sizes.features))

    def forward(self, states: Tensor, inputs: Tensor, params: Tensor, graph: bool = False) -> Prediction:
        batch, tokens, _ = states.shape
        partners, logits, effects, paths, owned = self._contacts(states, params, graph)
        queries = states.new_ones(()).expand(batch * tokens, 1, 1)
        keys, values, paths = (x.flatten(0, 1) for x in (logits[..., None], effects, paths[..., None]))
        touched = self.add_up(queries, keys / GATE_SCALE, values, True, paths=paths)
        assert touched.edges is not None
        touches = touched.edges.view_as(logits)
        disturbed = touches.any(2, keepdim=True)

        edges = None
        if owned.edges is not None:
            touches = touches.gather(2, partners.argsort().expand(batch, -1, -1))
            itself = torch.eye(tokens, dtype=torch.bool)
            reads = touches | (itself & disturbed)
            edges = torch.cat([touches | itself, (reads[..., None] & owned.edges[:, None]).any(2)], 2)
        mean = self._free_flight(states) + touched.total.view(batch, tokens, -1)
        quiet, touching = self.log_scales.chunk(2)
        log_scale = torch.where(disturbed, touching, quiet)
        return Prediction(mean, log_scale, touched.paths.sum() / batch, owned.penalty, edges)

    def marginal(self, states: Tensor, params: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The negative log-likelihood of a value, and the paths of a step, averaged over the contacts' gates.

        A sampled gate would seldom meet so rare an event. Here each object is in free flight with the
        probability that all of its gates are shut, so that a gate learns the probability of its contact.
        """
        _, logits, effects, paths, _ = self._contacts(states, params, False)
        gates, log_free = logits.sigmoid(), F.logsigmoid(-logits).sum(2)
        disturbed = (-log_free.expm1()).clamp(min=1e-12)
        residual = targets - self._free_flight(states)
        effect = (gates[..., None] * effects).sum(2) / disturbed[..., None]
        free, touching = (
            student_t.negative_log_likelihood(x.square(), _DEGREES_OF_FREEDOM, likelihood.variance(s)).sum(2)
            for x, s in zip((residual, residual - effect), self.log_scales.chunk(2), strict=True)
        )
        nll = -torch.logaddexp(log_free - free, disturbed.log() - touching)
        return nll.sum() / targets.numel(), (gates.detach() * paths).sum() / len(states)

    def _free_flight(self, states: Tensor) -> Tensor:
        return self.free(states.transpose(0, 1)).transpose(0, 1)

    def _contacts(self, states: Tensor, params: Tensor, graph: bool) -> _Contacts:
        (batch, tokens, _), count = states.shape, self.sizes.params
        slots = torch.eye(count, dtype=params.dtype, device=params.device).expand(batch, -1, -1)
        queries = self.ownership.view(tokens, count).expand(batch, -1, -1)
        owned = self.add_up(queries, slots, slots * params[:, None], graph)
        objects = torch.cat([states, self.properties(owned.total.transpose(0, 1)).transpose(0, 1)], 2)

        index = torch.arange(tokens, device=states.device)
        partners = (index[:, None] + index) % tokens
        own, others = objects[:, :, None], objects[:, partners[:, 1:]]
        pairs = run(torch.cat([own - others, own + others], 3).flatten(0, 2), self.pair)
        alone = run(objects.flatten(0, 1), self.alone)
        events = torch.cat([alone[:, None], pairs.unflatten(0, (-1, tokens - 1))], 1).unflatten(
            0, (batch, -1)
        )
        # A contact is mutual, so both objects vote on it.
        logits = events[..., 0] + events[:, partners, -index, 0] + _FIRST_LOGIT
        # Along an edge come the object's own parameters and, from another, its state and its parameters.
        paths = owned.paths + (1 + owned.paths[:, partners, 0]) * (index > 0)
        return _Contacts(partners, logits, events[..., 1:], paths, owned)

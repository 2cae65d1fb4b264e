"""The decoders, which predict a step from the state, the inputs and the parameters."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from crl.parameters.layers import TokenLinear, gated_blocks, run
from crl.parameters.transitions import Sizes
from sparse_attn import AttentionResult, SparseTransformer, sparse_attention


class Prediction(NamedTuple):
    mean: Tensor  # [step, token, feature]
    log_scale: Tensor
    path_loss: Tensor  # Paths into the tokens in an average step, besides each one's own residual path.
    logit_loss: Tensor
    graph: Tensor | None  # bool [step, token, token + parameter + input], if asked for


class Decoder(nn.Module):
    """A call takes states, inputs and parameters, with a row each for every step.

    Gates are sampled in `train()` and thresholded in `eval()`. An infinite `gate_bias` opens them all.
    """

    gate_bias: Tensor
    has_gates = True

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.sources = sizes.tokens + sizes.params + sizes.inputs
        self.width = 32 if sizes.known <= 16 else 48
        self.register_buffer("gate_bias", torch.zeros(()))


class AdditiveSpartan(Decoder):
    """SPARTAN in two layers: tokens read each other and the inputs, and then the parameters.

    The softmax has infinite temperature, so a layer adds up what arrives, and closing an idle edge disturbs
    nothing. A parameter's key is constant: the graph depends on the state alone, as in the theory, and a
    gate cannot pass on a parameter's value by opening or closing.
    """

    _KEY_DEPTH, _GATE_SCALE = 16, 2.0

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        tokens, width, n_in = sizes.tokens, self.width, sizes.features * sizes.lag
        self.embed = nn.Sequential(TokenLinear(tokens, n_in, width), gated_blocks(1, width, tokens))
        self.key = TokenLinear(tokens, width, self._KEY_DEPTH, 0.5)
        nn.init.normal_(self.key.bias, std=0.3)
        self.input_keys = nn.Parameter(0.3 * torch.randn(sizes.inputs, self._KEY_DEPTH))
        self.value = TokenLinear(tokens, n_in, width)
        self.input_value = TokenLinear(sizes.inputs, sizes.lag, width)
        for value in (self.value, self.input_value):
            nn.init.normal_(value.weight, std=0.6 * sizes.known**-0.5)
        # Queries start at zero, so that every edge starts with the same probability.
        self.query = TokenLinear(tokens, width, self._KEY_DEPTH, 0)
        self.parameter_query = TokenLinear(tokens, width, sizes.params, 0)
        self.mix = gated_blocks(2, width, tokens)
        self.absorb = TokenLinear(tokens, sizes.params, width, 0.1)
        n_out = (2 + sizes.params) * sizes.features
        self.head = nn.Sequential(gated_blocks(1, width, tokens), TokenLinear(tokens, width, n_out, 0))

    def forward(self, states: Tensor, inputs: Tensor, params: Tensor, graph: bool = False) -> Prediction:
        sizes, batch = self.sizes, len(states)
        states = states.transpose(0, 1)
        hidden = run(states, self.embed)
        keys, values = self.key(hidden), self.value(states)
        if sizes.inputs:
            keys = torch.cat([keys, self.input_keys[:, None].expand(-1, batch, -1)])
            values = torch.cat([values, self.input_value(inputs.transpose(0, 1))])
        others = ~torch.eye(sizes.tokens, len(keys), dtype=torch.bool)
        first = self._attend(self.query(hidden), keys, values, others, graph)
        hidden = run(hidden.add(first.out, alpha=len(keys) - 1), self.mix)

        slots = torch.eye(sizes.params, dtype=params.dtype)[:, None].expand(-1, batch, -1)
        second = self._attend(self.parameter_query(hidden), slots, slots * params, None, graph)
        arrived = sizes.params * second.out  # The parameters that each token may see, and 0 for the others.
        out = run(hidden + self.absorb(arrived), self.head).unflatten(2, (-1, sizes.features))
        mean, log_scale, slopes = out.tensor_split([1, 2], 2)
        mean = mean[:, :, 0] + (slopes * arrived[..., None]).sum(2)

        edges = None
        if first.edges is not None and second.edges is not None:
            from_tokens, from_inputs = (first.edges[:, 0] | ~others).tensor_split([sizes.tokens], 2)
            edges = torch.cat([from_tokens, second.edges[:, 0], from_inputs], 2)
        paths = _total(first.paths, second.paths)
        penalty = _total(first.logit_penalty, second.logit_penalty)
        return Prediction(
            mean.transpose(0, 1),
            log_scale[:, :, 0].transpose(0, 1),
            paths / batch,
            penalty / batch / 2,
            edges,
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, graph: bool) -> AttentionResult:
        """On [token, batch, feature]. The output is the edges' sum, over the number of keys allowed."""
        result = sparse_attention(
            *(x.transpose(0, 1)[:, None] for x in (q, k, v)),
            paths=q.new_ones(()).expand(k.shape[1], len(k), 1),
            attn_mask=mask,
            scale=0.0,
            normalize="all",
            gate_scale=self._GATE_SCALE,
            gate_bias=self.gate_bias,
            gates="sample" if self.training else "threshold",
            straight_through=self.training,
            return_edges=graph,
        )
        return result._replace(out=result.out[:, 0].transpose(0, 1))


def _total(first: Tensor | None, second: Tensor | None) -> Tensor:
    assert first is not None
    assert second is not None
    return first.sum() + second.sum()


class Spartan(Decoder):
    """SPARTAN as the paper has it: a transformer in which the parameters are tokens."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        width = self.width
        self.embed = TokenLinear(sizes.tokens, sizes.features * sizes.lag, width)
        self.embed_params = TokenLinear(sizes.params, 1, width)
        self.embed_inputs = TokenLinear(sizes.inputs, sizes.lag, width)
        for layer in (self.embed, self.embed_params, self.embed_inputs):
            nn.init.normal_(layer.bias)
        self.stack = SparseTransformer(width, 1, 2, 2 * width, gate_scale=width**-0.5)
        self.stack.gates = None if self.has_gates else "open"
        self.head = TokenLinear(sizes.tokens, width, 2 * sizes.features, 0.1)

    def forward(self, states: Tensor, inputs: Tensor, params: Tensor, graph: bool = False) -> Prediction:
        for block in self.stack.blocks:
            block.get_buffer("attention.gate_bias").copy_(self.gate_bias)
        context = torch.cat(
            [self.embed_params(params.T[..., None]), self.embed_inputs(inputs.transpose(0, 1))]
        )
        tokens = self.embed(states.transpose(0, 1))
        result = self.stack(tokens.transpose(0, 1), context.transpose(0, 1), matrix=graph)
        mean, log_scale = self.head(result.tokens.transpose(0, 1)).transpose(0, 1).chunk(2, 2)
        edges = None if result.path_matrix is None else result.path_matrix > 0
        return Prediction(mean, log_scale, result.path_loss - self.sizes.tokens, result.logit_loss, edges)


class Transformer(Spartan):
    has_gates = False


class Vcd(Decoder):
    """One network a token, which reads through a learnt graph that is the same in every state."""

    _GATE_SCALE = 4.0  # Lets a logit cross its range within a phase.
    source: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        widths = [sizes.features * sizes.lag] * sizes.tokens + [1] * sizes.params + [sizes.lag] * sizes.inputs
        self.register_buffer("source", torch.repeat_interleave(torch.tensor(widths)), persistent=False)
        self.logits = nn.Parameter(torch.zeros(sizes.tokens * self.sources))
        self.network = nn.Sequential(
            TokenLinear(sizes.tokens, sum(widths), self.width),
            gated_blocks(3, self.width, sizes.tokens),
            TokenLinear(sizes.tokens, self.width, 2 * sizes.features, 0.1),
        )

    def forward(self, states: Tensor, inputs: Tensor, params: Tensor, graph: bool = False) -> Prediction:
        tokens = self.sizes.tokens
        probability = torch.sigmoid(self._GATE_SCALE * self.logits.view(tokens, 1, -1) + self.gate_bias)
        shape = (tokens, len(states), self.sources)
        level = torch.rand(shape) if self.training else torch.full(shape, 0.5)
        edges = (level < probability) + (probability - probability.detach())
        edges = edges.masked_fill(torch.eye(tokens, self.sources, dtype=torch.bool)[:, None], 1)
        out = run(edges[..., self.source] * _flat(states, inputs, params), self.network).transpose(0, 1)
        mean, log_scale = out.chunk(2, 2)
        paths = edges.sum() / len(states) - tokens
        return Prediction(
            mean, log_scale, paths, torch.zeros(()), edges.transpose(0, 1) > 0 if graph else None
        )


class Mlp(Decoder):
    has_gates = False

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        width = 2 * self.width
        self.network = nn.Sequential(
            nn.Linear(sizes.known + sizes.params, width),
            gated_blocks(3, width),
            nn.Linear(width, 2 * sizes.outputs),
        )

    def forward(self, states: Tensor, inputs: Tensor, params: Tensor, graph: bool = False) -> Prediction:
        tokens = self.sizes.tokens
        mean, log_scale = (
            run(_flat(states, inputs, params), self.network).unflatten(1, (tokens, -1)).chunk(2, 2)
        )
        edges = torch.ones(len(states), tokens, self.sources, dtype=torch.bool) if graph else None
        return Prediction(
            mean, log_scale, torch.full((), tokens * (self.sources - 1.0)), torch.zeros(()), edges
        )


def _flat(states: Tensor, inputs: Tensor, params: Tensor) -> Tensor:
    return torch.cat([states.flatten(1), params, inputs.flatten(1)], 1)

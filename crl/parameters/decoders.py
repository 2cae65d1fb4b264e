"""The decoders, which predict a step from the state, the inputs and the parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from crl.parameters.layers import TokenLinear, gated_blocks, run
from crl.parameters.transitions import Sizes
from sparse_attn import SparseTransformer, sparse_attention

FORBIDDEN, FREE, REQUIRED = -1, 0, 1
GATE_SCALE = 2.0


class Prediction(NamedTuple):
    mean: Tensor  # [step, token, feature]
    log_scale: Tensor
    path_loss: Tensor  # Paths into the tokens in an average step, besides each one's own residual path.
    logit_loss: Tensor
    graph: Tensor | None  # bool [step, token, token + parameter + input], if asked for


class Arrivals(NamedTuple):
    """What one additive layer of attention gives."""

    total: Tensor  # [..., query, feature]: the sum of the values that have an edge
    paths: Tensor  # [..., query, 1]
    penalty: Tensor
    edges: Tensor | None


class Decoder(nn.Module):
    """A call takes states, inputs and parameters, with a row each for every step.

    Gates are sampled in `train()` and thresholded in `eval()`. An infinite `gate_bias` opens them all.
    """

    gate_bias: Tensor
    rules: Tensor | None  # [token, source], laid out as the graph: FORBIDDEN, FREE or REQUIRED
    has_gates = True
    takes_rules = False
    settled = False  # Once it is set, a call changes nothing in place, as torch.func demands.
    simple = False  # While it is set, the tokens reach the parameters by the shortest way.

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.sources = sizes.tokens + sizes.params + sizes.inputs
        self.width = 32 if sizes.known <= 16 else 48
        self.register_buffer("gate_bias", torch.zeros(()))
        self.register_buffer("rules", None, persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of format 1 has no rules."""
        super().__setstate__(state)
        self._buffers.setdefault("rules", None)

    def add_up(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        graph: bool,
        rules: Tensor | None = None,
        paths: Tensor | None = None,
    ) -> Arrivals:
        """Sparse attention at infinite temperature, on [batch, token, feature]. `rules` is [query, key]."""
        free = None if rules is None else rules == FREE
        result = sparse_attention(
            *(x[:, None] for x in (q, k, v)),
            paths=q.new_ones(()).expand(*k.shape[:2], 1) if paths is None else paths,
            attn_mask=free,
            scale=0.0,
            normalize="all",
            gate_scale=GATE_SCALE,
            gate_bias=self.gate_bias,
            gates="sample" if self.training else "threshold",
            straight_through=self.training,
            return_edges=graph,
        )
        assert result.paths is not None
        assert result.logit_penalty is not None
        total = result.out[:, 0] * (k.shape[1] if free is None else free.sum(1, keepdim=True))
        edges = None if result.edges is None else result.edges[:, 0]
        if rules is not None and self.rules is not None:
            total = total + (rules == REQUIRED).to(v) @ v
            edges = None if edges is None else edges | (rules == REQUIRED)
        return Arrivals(total, result.paths, result.logit_penalty.mean(), edges)


class AdditiveSpartan(Decoder):
    """SPARTAN in two layers: tokens read each other and the inputs, and then the parameters.

    The softmax has infinite temperature, so a layer adds up what arrives, and closing an idle edge disturbs
    nothing. A parameter's key is constant: the graph depends on the state alone, as in the theory, and a
    gate cannot pass on a parameter's value by opening or closing.
    """

    takes_rules = True
    _KEY_DEPTH = 16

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
        state_rules, param_rules = self.split_rules()
        q, k, v = (x.transpose(0, 1) for x in (self.query(hidden), keys, values))
        first = self.add_up(q, k, v, graph, state_rules)
        hidden = run(hidden + first.total.transpose(0, 1), self.mix)

        slots = torch.eye(sizes.params, dtype=params.dtype, device=params.device).expand(batch, -1, -1)
        q = self.parameter_query(hidden).transpose(0, 1)
        second = self.add_up(q, slots, slots * params[:, None], graph, param_rules)
        # The parameters that each token may see, and 0 for the others.
        arrived = second.total.transpose(0, 1)
        out = run(hidden + self.absorb(arrived), self.head).unflatten(2, (-1, sizes.features))
        mean, log_scale, slopes = out.tensor_split([1, 2], 2)
        mean = mean[:, :, 0] + (slopes * arrived[..., None]).sum(2)

        edges = None
        if first.edges is not None and second.edges is not None:
            from_tokens, from_inputs = first.edges.tensor_split([sizes.tokens], 2)
            itself = torch.eye(sizes.tokens, dtype=torch.bool)
            edges = torch.cat([from_tokens | itself, second.edges, from_inputs], 2)
        return Prediction(
            mean.transpose(0, 1),
            log_scale[:, :, 0].transpose(0, 1),
            (first.paths.sum() + second.paths.sum()) / batch,
            (first.penalty + second.penalty) / 2,
            edges,
        )

    def split_rules(self) -> tuple[Tensor, Tensor | None]:
        """Those of the two layers. A token has its own state already, and so does not attend to it."""
        tokens, params = self.sizes.tokens, self.sizes.params
        itself = torch.eye(tokens, tokens + self.sizes.inputs, dtype=torch.int8, device=self.gate_bias.device)
        if self.rules is None:
            return FORBIDDEN * itself, None
        from_tokens, from_params, from_inputs = self.rules.tensor_split([tokens, tokens + params], 1)
        return torch.cat([from_tokens, from_inputs], 1).masked_fill(itself > 0, FORBIDDEN), from_params


class Spartan(Decoder):
    """SPARTAN as the paper has it: a transformer in which the parameters are tokens.

    Of its two layers only the second reads the parameters. Were there two ways from a parameter to a token,
    one would cover for the other whenever that is dropped, and the parameters would stay mixed.
    """

    front: SparseTransformer | None
    tail: nn.ModuleList | None

    def __init__(self, sizes: Sizes, normalize: str = "all", read_twice: bool = False) -> None:
        """With `read_twice` it is one plain stack, as the models of format 1 are."""
        super().__init__(sizes)
        tokens, n_in, width = sizes.tokens, sizes.features * sizes.lag, self.width if read_twice else 32
        self.embed = TokenLinear(tokens, n_in, width, 3**0.5)
        self.embed_params = TokenLinear(sizes.params, 1, width)
        self.embed_inputs = TokenLinear(sizes.inputs, sizes.lag, width)
        for weight in (self.embed_params.weight, self.embed_params.bias, self.embed_inputs.bias):
            nn.init.normal_(weight)
        nn.init.normal_(self.embed.bias, std=0.5), nn.init.normal_(self.embed_inputs.weight, std=0.5)
        self.head = TokenLinear(tokens, width, 2 * sizes.features, 0.1)
        self.front = self.tail = None
        if read_twice:
            self.stack = SparseTransformer(
                width, 1, 2, 2 * width, gate_scale=width**-0.5, normalize=normalize
            )
        else:
            self.front, self.stack = _layer(width, normalize, silent=True), _layer(width, normalize)
            self.tail = nn.ModuleList([TokenLinear(tokens, width, width, 0), gated_blocks(2, width)])
        for stack in filter(None, (self.front, self.stack)):
            stack.gates = None if self.has_gates else "open"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.front, self.tail = getattr(self, "front", None), getattr(self, "tail", None)

    @property
    def normalize(self) -> str:
        return str(self.stack.get_submodule("blocks.0.attention").normalize)

    def forward(self, states: Tensor, inputs: Tensor, params: Tensor, graph: bool = False) -> Prediction:
        count = self.sizes.tokens
        for stack in filter(None, (self.front, self.stack)):
            for block in () if self.settled else stack.blocks:
                block.get_buffer("attention.gate_bias").copy_(self.gate_bias)
        context = torch.cat(
            [self.embed_params(params.T[..., None]), self.embed_inputs(inputs.transpose(0, 1))]
        )
        tokens = self.embed(states.transpose(0, 1)).transpose(0, 1)
        first = None if self.front is None or self.simple else self.front(tokens, matrix=True)
        last = self.stack(tokens if first is None else first.tokens, context.transpose(0, 1), matrix=True)
        paths, penalty = last.path_matrix, last.logit_loss
        if first is not None:
            paths = torch.cat([paths[..., :count] @ first.path_matrix, paths[..., count:]], 2)
            penalty = (penalty + first.logit_loss) / 2

        hidden = last.tokens.transpose(0, 1)
        if self.tail is not None:
            own, shared = self.tail
            hidden = run((hidden + own(hidden)).flatten(0, 1), shared).unflatten(0, (count, -1))
        mean, log_scale = self.head(hidden).transpose(0, 1).chunk(2, 2)
        path_loss = paths.sum() / len(states) - count
        return Prediction(mean, log_scale, path_loss, penalty, paths > 0 if graph else None)


def _layer(width: int, normalize: str, silent: bool = False) -> SparseTransformer:
    """Its logits start small and its values large. A `silent` one starts as the identity."""
    stack = SparseTransformer(width, 1, 1, 2 * width, normalize=normalize)
    with torch.no_grad():
        queries_and_keys, values = stack.get_parameter("blocks.0.attention.in_proj_weight").split(2 * width)
        queries_and_keys.mul_(0.3), values.mul_(2)
        for name in ("attention.out_proj.weight", "feedforward.3.weight", "feedforward.3.bias") * silent:
            stack.get_parameter(f"blocks.0.{name}").zero_()
    return stack


class Transformer(Spartan):
    has_gates = False


class Vcd(Decoder):
    """One network a token, which reads through a learnt graph that is the same in every state."""

    takes_rules = True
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
        logits = self._GATE_SCALE * self.logits.view(tokens, 1, -1)
        probability = torch.sigmoid(logits + self.gate_bias)
        shape = (tokens, len(states), self.sources)
        level = torch.rand(shape) if self.training else logits.new_full(shape, 0.5)
        edges = (level < probability) + (probability - probability.detach())
        if self.rules is not None:
            edges = torch.where(self.rules[:, None] == FREE, edges, self.rules[:, None] == REQUIRED)
        edges = edges.masked_fill(
            torch.eye(tokens, self.sources, dtype=torch.bool, device=edges.device)[:, None], 1
        )
        out = run(edges[..., self.source] * _flat(states, inputs, params), self.network).transpose(0, 1)
        mean, log_scale = out.chunk(2, 2)
        paths = edges.sum() / len(states) - tokens
        penalty = 2 * logits.clamp(-20, 20).cosh().mean()
        return Prediction(mean, log_scale, paths, penalty, edges.transpose(0, 1) > 0 if graph else None)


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

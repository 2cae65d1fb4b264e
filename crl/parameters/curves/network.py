"""The decoder that is rolled out. Several independent members share one set of tensors, and train at once."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from crl.parameters.curves.units import Batch
from crl.parameters.decoders import FORBIDDEN, FREE, REQUIRED
from crl.parameters.transitions import Sizes
from sparse_attn import sparse_attention

_GATE_SCALE, _FIRST_LOGIT = 8.0, 3.0
_FREE_STARTS = 2  # For each variable: its own start, and that of one hidden state, such as its speed.
_DECAY = 4.0  # Half the precision of the weights' prior. With less, a dozen curves are learnt by heart.
_FASTEST = 8.0  # The logarithm of a rate, in inverse spans.


class Rollouts(nn.Module):
    """Each variable has a few states. Each state relaxes to a target, at a rate, so any step is stable.

    A token's network sets both, from the time and from the tokens, parameters and inputs that have an edge
    to it. The *latents* of a recording are its parameters, and then how its start differs from the usual.
    """

    free: Tensor  # [member, latent]: 0 where a member must do without a latent.
    rules: Tensor

    def __init__(self, sizes: Sizes, members: int, rules: Tensor | None = None) -> None:
        super().__init__()
        self.sizes, self.members = sizes, members
        self.depth = 4 if sizes.outputs <= 2 else 3  # States for each variable.
        self.width = 24 if sizes.tokens <= 2 else 16
        self.latents = sizes.params + _FREE_STARTS * sizes.outputs
        states, units = self.depth * sizes.outputs, self.width * sizes.tokens
        given = sizes.params + sizes.inputs

        def weight(rows: int, columns: int, size: float) -> nn.Parameter:
            return nn.Parameter(size / math.sqrt(columns) * torch.randn(members, rows, columns))

        # The columns are the states, the parameters, the inputs, the time and a constant.
        self.into = weight(units, states + given + 2, 0.7)
        self.direct = weight(2 * states, states + given + 2, 0.3)
        self.out = weight(2 * states, units, 0.3)
        self.start = weight(states, given + 1, 0.3)
        self.kick = weight(states, max(1, sizes.inputs) * (1 + sizes.params), 0.3)
        self.readout = weight(sizes.outputs, states + sizes.params + 1, 0.3)
        self.log_starts = nn.Parameter(torch.zeros(members * _FREE_STARTS * sizes.outputs))
        sources = sizes.tokens + given
        self.logits = nn.Parameter(
            torch.full((members * sizes.tokens * sources,), _FIRST_LOGIT / _GATE_SCALE)
        )
        self.register_buffer("free", torch.ones(members, self.latents))
        rules = torch.full((sizes.tokens, sources), FREE, dtype=torch.int8) if rules is None else rules
        if sizes.tokens == 1:  # There is no choice of where a parameter acts.
            rules = rules.masked_fill((rules == FREE) & (torch.arange(sources) <= sizes.params), REQUIRED)
        self.register_buffer("rules", rules.masked_fill(torch.eye(sizes.tokens, sources) > 0, REQUIRED))

    def edges(self, gates: str = "threshold", members: slice = slice(None)) -> Tensor:
        """[member, token, token + parameter + input], with gradients by the gates' logits."""
        logits = self.logits.view(self.members, 1, *self.rules.shape)[members]
        slots = torch.eye(self.rules.shape[1]).expand(len(logits), 1, -1, -1)
        options: Any = {"gate_scale": _GATE_SCALE, "gates": gates, "straight_through": gates == "sample"}
        shares = sparse_attention(logits, slots, slots, scale=0.0, normalize="all", **options).out[:, 0]
        return torch.where(self.rules == FREE, shares * self.rules.shape[1], self.rules != FORBIDDEN)

    @torch.no_grad()
    def set_logits(self, logits: Tensor) -> None:
        self.logits.copy_(logits.flatten() / _GATE_SCALE)

    def decay(self) -> Tensor:
        """[member]: the negative log-density of the weights under their prior."""
        weights = (self.into, self.direct, self.out, self.start, self.kick, self.readout)
        return _DECAY * torch.stack([w.square().sum((1, 2)) for w in weights]).sum(0)

    def strengths(self) -> Tensor:
        """[member]: the sum, over the edges that may close, of the norm of the weights that each carries."""
        sizes, each = self.sizes, self.depth * self.sizes.features

        def by_token(weights: Iterable[Tensor]) -> Tensor:
            return torch.cat([w.unflatten(1, (sizes.tokens, -1)) for w in weights], 2).square().sum(2)

        squares = by_token((self.into, *self.direct.chunk(2, 1)))[..., :-2]
        states, _, inputs = squares.split([sizes.tokens * each, sizes.params, sizes.inputs], 2)
        parts = [states.unflatten(2, (sizes.tokens, each)).sum(3), by_token(self.parameter_weights()), inputs]
        return ((torch.cat(parts, 2) + 1e-6).sqrt() * (self.rules == FREE)).sum((1, 2))

    def parameter_weights(self) -> list[Tensor]:
        """Views [member, row, parameter] of the weights that read the parameters, token by token."""
        count, states = self.sizes.params, self.depth * self.sizes.outputs
        after_states = (self.into, *self.direct.chunk(2, 1), self.readout)
        kicks = self.kick.view(self.members, -1, 1 + count)
        return [
            self.start[..., :count],
            kicks[..., :count],
            *(w.narrow(2, states, count) for w in after_states),
        ]

    def forward(self, latents: Tensor, batch: Batch, edges: Tensor, members: slice = slice(None)) -> Tensor:
        """From [member, recording, draw, latent] to curves [draw, member, recording, variable, time]."""
        sizes, (count, recordings, draws, _) = self.sizes, latents.shape
        states, units = self.depth * sizes.outputs, self.width * sizes.tokens
        latents = (latents * self.free[members, None, None]).permute(0, 3, 1, 2)
        params, starts = latents.tensor_split([sizes.params], 1)
        first, out, start, kick, readout = self._weights(edges, members)
        by_state, by_param, by_drive, constant = first.split([states, sizes.params, sizes.inputs + 1, 1], 2)

        def by_recording(matrix: Tensor, values: Tensor) -> Tensor:
            """From [member, recording, knot, column] to [knot, member, row, recording, 1]."""
            return torch.einsum("mrc,mbkc->kmrb", matrix, values.expand(count, -1, -1, -1))[..., None]

        def by_draw(matrix: Tensor) -> Tensor:
            """Of the parameters and a constant."""
            return torch.baddbmm(matrix[..., -1:], matrix[..., :-1], params.flatten(2)).view(shape)

        shape = (count, -1, recordings, draws)
        fixed = by_draw(torch.cat([by_param, constant], 2))
        inputs_at_start = by_recording(start[..., sizes.params : -1], batch.drives[:, :, :1, :-1])[0]
        state = by_draw(torch.cat([start[..., : sizes.params], start[..., -1:]], 2)) + inputs_at_start
        own = starts * self.log_starts.view(self.members, -1, 1, 1)[members].exp()
        own = own.view(count, sizes.outputs, _FREE_STARTS, -1)
        state = state + nn.functional.pad(own, (0, 0, 0, self.depth - _FREE_STARTS)).view(shape)
        usual_rates = torch.linspace(0.5, 3, self.depth).repeat(sizes.outputs)[:, None, None]
        kicked = batch.kicks.any(3).any(1).any(0).tolist()
        jumps = by_draw(kick.reshape(count, -1, 1 + sizes.params)) if any(kicked) else state

        path, steps = [], -batch.steps.permute(2, 0, 1)[:, :, None, :, None]
        for n, drive in enumerate(by_recording(by_drive, batch.drives)):
            if kicked[n]:
                amounts = batch.kicks[:, :, n].mT[:, None, :, :, None]
                state = state + (jumps.unflatten(1, (states, -1)) * amounts).sum(2)
            read = torch.baddbmm((fixed + drive).flatten(2), by_state, state.flatten(2))
            hidden, direct = read.split([units, 2 * states], 1)
            target, rate = torch.baddbmm(direct, out, hidden.tanh()).view(shape).chunk(2, 1)
            rate = (rate + usual_rates).clamp(max=_FASTEST).exp()
            path.append((state, target, rate))
            state = torch.lerp(target, state, (rate * steps[n]).exp())

        index = batch.knot.expand(count, -1, -1).permute(2, 0, 1)[:, :, None, :, None]
        index = index.expand(-1, -1, states, -1, draws)
        state, target, rate = (torch.stack(part).gather(0, index) for part in zip(*path, strict=True))
        state = torch.lerp(target, state, (rate * -batch.since.permute(2, 0, 1)[:, :, None, :, None]).exp())
        curves = (readout[..., :states] @ state.flatten(3)).unflatten(3, (recordings, draws))
        return (curves + by_draw(readout[..., states:])).permute(4, 1, 3, 2, 0)

    def _weights(self, edges: Tensor, members: slice) -> tuple[Tensor, ...]:
        """Without those that have no edge."""
        sizes, each = self.sizes, self.depth * self.sizes.features
        tokens = torch.arange(sizes.tokens)
        of_state, of_unit = tokens.repeat_interleave(each), tokens.repeat_interleave(self.width)
        of_output, twice = tokens.repeat_interleave(sizes.features), of_state.repeat(2)
        given = edges[..., sizes.tokens :]
        params, inputs = given.tensor_split([sizes.params], 2)
        ones = edges.new_ones(*edges.shape[:2], 1)
        reads = torch.cat([edges[..., of_state], given, ones, ones], 2)
        first = torch.cat([self.into[members] * reads[:, of_unit], self.direct[members] * reads[:, twice]], 1)
        kicks = (inputs[..., None] * torch.cat([params, ones], 2)[:, :, None]).flatten(2)
        own = (tokens[:, None] == of_state).expand(len(edges), -1, -1)
        readout = self.readout[members] * torch.cat([own, params, ones], 2)[:, of_output]
        itself = torch.arange(sizes.outputs)[:, None] * self.depth == torch.arange(readout.shape[2])
        return (
            first,
            self.out[members] * (twice[:, None] == of_unit),
            self.start[members] * torch.cat([given, ones], 2)[:, of_state],
            self.kick[members, :, : kicks.shape[2]] * kicks[:, of_state],
            readout + itself,
        )

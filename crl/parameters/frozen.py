"""The default decoder with its gates at their thresholds, in three fused calls and the few operations between."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters.decoders import FORBIDDEN, GATE_SCALE, REQUIRED, AdditiveSpartan
from crl.parameters.layers import TokenLinear, steps_of
from sparse_attn.ops import rowwise

MOST_SOURCES = (
    32  # With more, the attention kernel is faster than a gated copy of the sources for each token.
)


class FrozenSpartan(nn.Module):
    """It computes what `AdditiveSpartan` does in `eval()`, without the paths and the penalty.

    A source is a token or an input. Each has a row of the same width, which ends in a 1 that carries its bias.
    """

    input_keys: Tensor
    thresholds: Tensor  # [token, source], for the products of queries and keys.
    values: Tensor  # [token, source * row, width]
    parameter_query: Tensor
    parameter_thresholds: Tensor
    absorb: Tensor

    @torch.no_grad()
    def __init__(self, decoder: AdditiveSpartan) -> None:
        super().__init__()
        decoder, sizes, width = copy.deepcopy(decoder), decoder.sizes, decoder.width
        tokens, self.own, self.features = sizes.tokens, sizes.features * sizes.lag, sizes.features
        self.widths = [width, *[decoder.input_keys.shape[1]] * 2]
        spread = TokenLinear(tokens, width, sum(self.widths))  # To the hidden state, the query and the key.
        spread.weight.copy_(
            torch.cat([torch.eye(width).expand(tokens, -1, -1), decoder.query.weight, decoder.key.weight], 2)
        )
        spread.bias.copy_(
            torch.cat([torch.zeros(tokens, width), _bias(decoder.query), _bias(decoder.key)], 1).flatten()
        )
        # The bias of `absorb` moves to the end of the layers before it, and the parameters' query makes up for that.
        shift = _bias(decoder.absorb)
        decoder.mix.get_parameter("1.reduce.bias").add_(shift.flatten())
        query_bias = _bias(decoder.parameter_query) - (shift[:, None] @ decoder.parameter_query.weight)[:, 0]
        state_rules, parameter_rules = decoder.split_rules()
        threshold = -decoder.gate_bias / GATE_SCALE
        rows = [
            torch.cat(
                [F.pad(layer.weight, (0, 0, 0, self.own - layer.weight.shape[1])), _bias(layer)[:, None]], 1
            )
            for layer in (decoder.value, decoder.input_value)
        ]
        buffers = {
            "input_keys": decoder.input_keys[:, None],
            "thresholds": _ruled(threshold.expand(state_rules.shape), state_rules),
            "values": torch.cat(rows).flatten(0, 1).repeat(tokens, 1, 1),
            "parameter_query": decoder.parameter_query.weight,
            "parameter_thresholds": _ruled(threshold - query_bias, parameter_rules)[:, None],
            "absorb": decoder.absorb.weight,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.detach().clone())
        self.stages = nn.ModuleList([nn.Sequential(decoder.embed, spread), decoder.mix, decoder.head])
        self._collect_steps()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._collect_steps()

    def forward(self, sources: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, source, row] to the mean and the log-scale, each [batch, token, feature]."""
        (embed, mix, head), thresholds = self._steps, self.thresholds
        tokens, count = thresholds.shape
        hidden, queries, keys = rowwise.apply(sources[:, :tokens, :-1].transpose(0, 1), embed).split(
            self.widths, 2
        )
        if count > tokens:
            keys = torch.cat([keys, self.input_keys.expand(-1, len(sources), -1)])
        edges = torch.bmm(queries.transpose(0, 1), keys.permute(1, 2, 0)) > thresholds
        read = (edges[..., None] * sources[:, None]).flatten(2).transpose(0, 1)
        hidden = rowwise.apply(torch.baddbmm(hidden, read, self.values), mix)
        arrived = (torch.bmm(hidden, self.parameter_query) > self.parameter_thresholds) * params
        out = rowwise.apply(torch.baddbmm(hidden, arrived, self.absorb), head)
        mean, log_scale, slopes = out.unflatten(2, (-1, self.features)).tensor_split([1, 2], 2)
        mean = mean + (slopes * arrived[..., None]).sum(2, keepdim=True)
        return mean[:, :, 0].transpose(0, 1), log_scale[:, :, 0].transpose(0, 1)

    def _apply(self, *arguments: Any, **settings: Any) -> Any:
        """A move to another device may replace the parameters."""
        super()._apply(*arguments, **settings)
        self._collect_steps()
        return self

    def _collect_steps(self) -> None:
        """Walking through the layers at each call would take as long as the kernels do."""
        self._steps = [steps_of(stage) for stage in self.stages]


def _bias(layer: TokenLinear) -> Tensor:
    return layer.bias.view(len(layer.weight), layer.weight.shape[2])


def _ruled(thresholds: Tensor, rules: Tensor | None) -> Tensor:
    if rules is None:
        return thresholds
    return thresholds.masked_fill(rules == FORBIDDEN, torch.inf).masked_fill(rules == REQUIRED, -torch.inf)

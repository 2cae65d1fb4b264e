"""The default decoder with its gates at their thresholds, in the form that the recurrence's kernel takes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters.decoders import FORBIDDEN, GATE_SCALE, REQUIRED, AdditiveSpartan
from crl.parameters.layers import TokenLinear, steps_of
from sparse_attn.ops.recurrence import Cell, Weights

# With more, the attention kernel is faster than a gated copy of the sources for each token.
MOST_SOURCES = 32


class FrozenSpartan(nn.Module):
    """Its cell computes what `AdditiveSpartan` does in `eval()`, without the paths and the penalty."""

    @torch.no_grad()
    def __init__(self, decoder: AdditiveSpartan) -> None:
        super().__init__()
        decoder, own = copy.deepcopy(decoder), decoder.sizes.features * decoder.sizes.lag
        # The bias of `absorb` moves to the end of the layers before it, and the parameters' query makes up
        # for that.
        shift = _bias(decoder.absorb)
        decoder.mix.get_parameter("1.reduce.bias").add_(shift.flatten())
        query_bias = _bias(decoder.parameter_query) - shift @ decoder.parameter_query.weight
        (state_rules, parameter_rules), threshold = decoder.split_rules(), -decoder.gate_bias / GATE_SCALE
        rows = [
            torch.cat([F.pad(layer.weight, (0, 0, 0, own - layer.weight.shape[1])), _bias(layer)], 1)
            for layer in (decoder.value, decoder.input_value)
        ]
        flat, self._layout = Weights(
            probe=torch.cat([decoder.query.weight, decoder.key.weight], 2),
            probe_bias=torch.cat([_bias(decoder.query), _bias(decoder.key)], 2),
            input_keys=decoder.input_keys,
            values=torch.cat(rows).flatten(0, 1),
            context_query=decoder.parameter_query.weight,
            absorb=decoder.absorb.weight,
            stages=[steps_of(stage) for stage in (decoder.embed, decoder.mix, decoder.head)],
        ).flatten()
        self.weights = nn.Parameter(flat)
        for name, thresholds in {
            "thresholds": _ruled(threshold.expand(state_rules.shape), state_rules),
            "context_thresholds": _ruled(threshold - query_bias[:, 0], parameter_rules)[:, None],
        }.items():
            self.register_buffer(name, thresholds.contiguous())

    def cell(self, reading: Tensor, offsets: Tensor, unit: Tensor) -> Cell:
        buffers: Any = self._buffers
        return Cell(reading, offsets, unit, **buffers, weights=self.weights, layout=self._layout)


def _bias(layer: TokenLinear) -> Tensor:
    return layer.bias.view(len(layer.weight), 1, layer.weight.shape[2])


def _ruled(thresholds: Tensor, rules: Tensor | None) -> Tensor:
    if rules is None:
        return thresholds
    return thresholds.masked_fill(rules == FORBIDDEN, torch.inf).masked_fill(rules == REQUIRED, -torch.inf)

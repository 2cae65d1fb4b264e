"""The default decoder with its gates at their thresholds, in the form that the recurrence's kernel takes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crl.parameters.decoders import FORBIDDEN, GATE_SCALE, REQUIRED, AdditiveSpartan
from crl.parameters.layers import TokenLinear, steps_of
from sparse_attn.ops.recurrence import Cell

MOST_SOURCES = (
    32  # With more, the attention kernel is faster than a gated copy of the sources for each token.
)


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
        buffers = {
            "probe": torch.cat([decoder.query.weight, decoder.key.weight], 2),
            "probe_bias": torch.cat([_bias(decoder.query), _bias(decoder.key)], 2),
            "input_keys": decoder.input_keys,
            "thresholds": _ruled(threshold.expand(state_rules.shape), state_rules),
            "values": torch.cat(rows).flatten(0, 1),
            "context_query": decoder.parameter_query.weight,
            "context_thresholds": _ruled(threshold - query_bias[:, 0], parameter_rules)[:, None],
            "absorb": decoder.absorb.weight,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.detach().clone(memory_format=torch.contiguous_format))
        self.stages = nn.ModuleList([decoder.embed, decoder.mix, decoder.head])
        self._collect_steps()

    def cell(self, reading: Tensor, offsets: Tensor, unit: Tensor) -> Cell:
        buffers: Any = self._buffers
        return Cell(reading, offsets, unit, **buffers, stages=self._steps)

    def _apply(self, *arguments: Any, **settings: Any) -> Any:
        """A move to another device may replace the parameters."""
        super()._apply(*arguments, **settings)
        self._collect_steps()
        return self

    def _collect_steps(self) -> None:
        """Walking through the layers at each call would take as long as the kernels do."""
        self._steps = [steps_of(stage) for stage in self.stages]


def _bias(layer: TokenLinear) -> Tensor:
    return layer.bias.view(len(layer.weight), 1, layer.weight.shape[2])


def _ruled(thresholds: Tensor, rules: Tensor | None) -> Tensor:
    if rules is None:
        return thresholds
    return thresholds.masked_fill(rules == FORBIDDEN, torch.inf).masked_fill(rules == REQUIRED, -torch.inf)

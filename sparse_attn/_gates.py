"""What a gated layer holds besides its projections: the settings of its gates."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from sparse_attn._buffers import NumberAssignment
from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._distributed import rank
from sparse_attn.backends import BACKENDS
from sparse_attn.ops import checks
from sparse_attn.ops.attention import sparse_attention
from sparse_attn.ops.seeds import draw_seed


class Site(NamedTuple):
    """Where a call sits in its model, as far as the layer can tell."""

    crossing: bool  # Whether the keys are other tokens than the queries.
    key_padding: Tensor | None  # Bool [B, Nk].
    learnt_keys: int = 0  # The last keys, which are no tokens.


class Recorder(Protocol):
    def attend(self, x: Operands, options: Options, backend: str, site: Site) -> AttentionResult: ...


class Gated(NumberAssignment):
    gate_bias: Any  # Read as a Tensor, but may be assigned a number.
    gate_scale: float
    gates: str | None
    normalize: str
    backend: str
    _recorder: Recorder | None = None  # Set for the length of a `record_paths` block.

    def _configure(
        self,
        heads: int,
        like: Tensor,
        *,
        gate_scale: float,
        gate_bias: float | Tensor,
        gates: str | None = None,
        normalize: str = "kept",
        backend: str = "auto",
    ) -> None:
        checks.check_choice("gates", gates, (None, *checks.GATES))
        checks.check_choice("normalize", normalize, checks.NORMALIZATIONS)
        checks.check_choice("backend", backend, BACKENDS)
        self.gate_scale = checks.check_number("gate_scale", gate_scale)
        self.gates, self.normalize, self.backend = gates, normalize, backend
        if isinstance(gate_bias, Tensor):
            checks.check_gate_bias(gate_bias, heads, gate_bias.device, gate_bias.dtype)
        else:
            checks.check_number("gate_bias", gate_bias, -torch.inf, torch.inf)
        if isinstance(gate_bias, nn.Parameter):
            self.gate_bias = gate_bias
        else:
            self.register_buffer("gate_bias", torch.as_tensor(gate_bias).detach().to(like, copy=True))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The checkpoints of dense attention have no gate_bias."""
        state_dict.setdefault(prefix + "gate_bias", self.gate_bias)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _gate(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dense: Options
    ) -> tuple[Operands, Options]:
        """Completes a call of dense attention with this layer's gates."""
        options = self._gated(dense)
        seed = self._draw_seed(q.device) if options.gates == "sample" or options.dropout_p > 0 else None
        # A copy, since the buffer may be annealed in place before backward runs.
        return Operands(q, k, v, None, self.gate_bias.clone(), mask, None, seed), options

    def _gated(self, dense: Options) -> Options:
        return dense._replace(
            gate_scale=self.gate_scale,
            gates=self.gates or ("sample" if self.training else "threshold"),
            straight_through=self.training or self.gates is not None,
            normalize=self.normalize,
        )

    @staticmethod
    def _draw_seed(device: torch.device) -> Tensor:
        """Ranks are usually seeded alike, to start from the same weights, yet must draw different edges."""
        seed = draw_seed(device)
        return seed ^ (rank() << 32) if rank() else seed


def run(x: Operands, options: Options, backend: str) -> AttentionResult:
    return sparse_attention(**x._asdict(), **options._asdict(), backend=backend)


def gated_layers(model: nn.Module) -> list[Gated]:
    checks.check_module("model", model)
    layers = [module for module in model.modules() if isinstance(module, Gated)]
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no sparse attention. Call convert(model) first")
    return layers


def set_gate_bias(model: nn.Module, value: float) -> None:
    """Sets the gate's bias in every sparse layer of `model`, in place, so that nothing recompiles."""
    value = checks.check_number("value", value, -torch.inf, torch.inf)
    for layer in gated_layers(model):
        layer.gate_bias = value

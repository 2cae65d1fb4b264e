"""What a gated layer holds besides its projections: the settings of its gates."""

import array
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from sparse_attn._buffers import NumberAssignment
from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._distributed import rank
from sparse_attn.backends import BACKENDS, masking, reference
from sparse_attn.ops import checks
from sparse_attn.ops.attention import sparse_attention
from sparse_attn.ops.layouts import with_four_axes
from sparse_attn.ops.seeds import draw_seed

# State dicts hold a choice by its place here, so a new one goes last.
_GATES, _NORMALIZATIONS = (None, *checks.GATES), checks.NORMALIZATIONS


class Site(NamedTuple):
    """Where a call sits in its model, as far as the layer can tell."""

    crossing: bool | None  # Whether the keys are other tokens than the queries. None if it cannot tell.
    key_padding: Tensor | None  # Bool [B, Nk].
    learnt_keys: int = 0  # The last keys, which are no tokens.


class Recorder(Protocol):
    def attend(self, x: Operands, options: Options, backend: str, site: Site) -> AttentionResult: ...


class GateSettings(NamedTuple):
    """All that decides a layer's output besides its tensors. It is saved with them."""

    gate_scale: float | None  # None is 1/√D, for the depth of each call.
    gates: str | None
    normalize: str
    relative: bool

    def checked(self) -> "GateSettings":
        checks.check_choice("gates", self.gates, _GATES)
        checks.check_choice("normalize", self.normalize, _NORMALIZATIONS)
        checks.check_flags(relative=self.relative)
        scale = None if self.gate_scale is None else checks.check_number("gate_scale", self.gate_scale)
        return self._replace(gate_scale=scale)

    def to_tensor(self) -> Tensor:
        """Numbers, since safetensors holds nothing else, and weights may be averaged or cast.

        Not every device has float64, so the scale is the exact sum of three terms in float32.
        """
        terms = array.array("f")
        for _ in range(3):
            terms.append((self.gate_scale or 0.0) - sum(terms))
        choices = _GATES.index(self.gates), _NORMALIZATIONS.index(self.normalize), self.gate_scale is None
        return torch.tensor([*choices, self.relative, *terms], dtype=torch.float32, device="cpu")

    @staticmethod
    def from_tensor(saved: Tensor) -> "GateSettings":
        gates, normalize, by_depth, relative, *terms = saved.tolist()
        scale = None if round(by_depth) else sum(terms)
        return GateSettings(
            scale, _GATES[round(gates)], _NORMALIZATIONS[round(normalize)], bool(round(relative))
        )


class Gated(NumberAssignment):
    gate_bias: Any  # Read as a Tensor, but may be assigned a number.
    gate_scale: float | None
    gates: str | None
    normalize: str
    relative: bool = False  # Pickles of release 0.1 lack it.
    backend: str  # It suits a machine and changes no result, so checkpoints leave it out.
    num_heads: Any = None  # None where only a call shows it.
    _recorder: Recorder | None = None  # Set for the length of a `record_paths` block.

    def _configure(
        self,
        like: Tensor,
        *,
        gate_scale: float | None,
        gate_bias: float | Tensor,
        gates: str | None = None,
        normalize: str = "kept",
        relative: bool = False,
        backend: str = "auto",
    ) -> None:
        self.settings = GateSettings(gate_scale, gates, normalize, relative)
        checks.check_choice("backend", backend, BACKENDS)
        self.backend = backend
        self._check_bias("gate_bias", gate_bias)
        if isinstance(gate_bias, nn.Parameter):
            self._buffers.pop("gate_bias", None)
            self.gate_bias = gate_bias
            return
        if not isinstance(gate_bias, Tensor):
            gate_bias = torch.tensor(gate_bias, device="cpu")
        device = "cpu" if like.is_meta and not gate_bias.is_meta else like.device  # See `_apply`.
        self._parameters.pop("gate_bias", None)
        self.register_buffer("gate_bias", gate_bias.detach().to(device, like.dtype, copy=True))

    @property
    def settings(self) -> GateSettings:
        return GateSettings(self.gate_scale, self.gates, self.normalize, self.relative)

    @settings.setter
    def settings(self, settings: GateSettings) -> None:
        self.gate_scale, self.gates, self.normalize, self.relative = settings.checked()

    def _check_bias(self, name: str, bias: float | Tensor) -> None:
        if not isinstance(bias, Tensor):
            checks.check_number(name, bias, -torch.inf, torch.inf)
            return
        checks.check_tensor(name, bias, checks.FLOATS)
        if bias.ndim:
            checks.check_shape(name, bias, H=self.num_heads)

    def _fit_bias(self, shape: torch.Size) -> None:
        """Changes between one bias and one for each head. Optimisers keep their reference to it."""
        if self.gate_bias.shape != shape:
            self.gate_bias.data, self.gate_bias.grad = self.gate_bias.new_empty(shape), None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The bias keeps its value through the meta device and `to_empty`: a dense checkpoint has none."""
        bias = self.gate_bias

        def keeping(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if tensor is not bias or moved is bias or bias.is_meta:
                return moved
            return bias.to("cpu", moved.dtype) if moved.is_meta else moved.copy_(bias)

        return super()._apply(keeping, recurse)

    def get_extra_state(self) -> Tensor:
        return self.settings.checked().to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        if not state.is_meta:
            self.settings = GateSettings.from_tensor(state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """What a checkpoint lacks, as one of dense attention does, stays as it is."""
        state_dict.setdefault(prefix + "_extra_state", self.get_extra_state())
        bias = state_dict.setdefault(prefix + "gate_bias", self.gate_bias)
        self._check_bias(prefix + "gate_bias", bias)
        self._fit_bias(bias.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _gate(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dense: Options
    ) -> tuple[Operands, Options]:
        """Completes a call of dense attention with this layer's gates."""
        options = self._gated(dense, q.shape[3])
        seed = self._draw_seed(q.device) if options.gates == "sample" or options.dropout_p > 0 else None
        # A copy, since the buffer may be annealed in place before backward runs.
        x = Operands(q, k, v, None, self.gate_bias.to(q.device, copy=True), mask, None, seed)
        return x, options

    def _gated(self, dense: Options, depth: int) -> Options:
        return dense._replace(
            gate_scale=max(depth, 1) ** -0.5 if self.gate_scale is None else self.gate_scale,
            gates=self.gates or ("sample" if self.training else "threshold"),
            straight_through=self.training or self.gates is not None,
            normalize=self.normalize,
            relative=self.relative,
        )

    @staticmethod
    def _draw_seed(device: torch.device) -> Tensor:
        """Ranks are usually seeded alike, to start from the same weights, yet must draw different edges."""
        seed = draw_seed(device)
        return seed ^ (rank() << 32) if rank() else seed


class Gates(Gated):
    """The gates of one call of attention, in a module that makes its own queries, keys and values."""

    def __init__(self, like: Tensor, heads: int | None, crossing: bool | None, **options: Any) -> None:
        super().__init__()
        self.num_heads, self.crossing = heads, crossing
        self._configure(like, **options)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dense: Options
    ) -> tuple[Tensor, Tensor | None]:
        """Takes any shapes that scaled_dot_product_attention does. Weights need `dense.return_edges`."""
        q, k, v, mask, leading = with_four_axes(q, k, v, mask, dense.enable_gqa)
        x, options = self._gate(q, k, v, mask, dense._replace(enable_gqa=True, penalty=False))
        if (recorder := self._recorder) is None:
            result = run(x, options, self.backend)
        else:
            x = masking.forbid_negligible(x, options)
            result = recorder.attend(x, options, self.backend, Site(self.crossing, _unread(x)))
        out, weights = result.out, None
        if result.edges is not None:
            out, weights = with_weights(x, options, result, columns=k.shape[2])
        if len(leading) == 2:
            return out, weights
        out = out.reshape(*leading, *out.shape[2:])
        return out, None if weights is None else weights.reshape(*leading, *weights.shape[2:])

    def extra_repr(self) -> str:
        return f"gates={self.gates!r}, normalize={self.normalize!r}"


def _unread(x: Operands) -> Tensor | None:
    """Such a call shows padding only as keys that no query may read."""
    if x.attn_mask is None:
        return None
    return ~masking.allowed_by(x.attn_mask).any((1, 2)).expand(x.k.shape[0], x.k.shape[2])


def run(x: Operands, options: Options, backend: str) -> AttentionResult:
    return sparse_attention(**x._asdict(), **options._asdict(), backend=backend)


def with_weights(
    x: Operands, options: Options, result: AttentionResult, columns: int | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the weights, joined so that a loss has a gradient with respect to the weights."""
    assert result.edges is not None
    weights = reference.weights(x, options, result.edges)[..., :columns]
    if not weights.requires_grad:
        return result.out, weights
    # The difference is zero, and so is its gradient: the kernel's backward pass serves q and k already.
    shown = weights.clone()
    values = x.v.detach().nan_to_num(0, 0, 0).repeat_interleave(x.q.shape[1] // x.v.shape[1], 1)
    change = (shown - weights)[..., : values.shape[2]] @ values.to(weights.dtype)
    return result.out + change.to(result.out.dtype), shown


def gated_layers(model: nn.Module) -> list[Gated]:
    checks.check_module("model", model)
    layers = [module for module in model.modules() if isinstance(module, Gated)]
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no sparse attention. Call convert(model) first")
    return layers


def set_gate_bias(model: nn.Module, value: float | Tensor) -> None:
    """Sets the gate's bias in every sparse layer of `model`, in place, so that nothing recompiles.

    Args:
        model: A model, or any part of one.
        value: A number, or a tensor [] or [H] with a bias for each head. Each layer gets a copy.
    """
    layers = gated_layers(model)
    for layer in layers:
        layer._check_bias("value", value)
    if isinstance(value, Tensor) and value.isnan().any():
        raise ValueError("value holds NaN")
    for layer in layers:
        if isinstance(value, Tensor) and value.ndim:
            layer._fit_bias(value.shape)
            layer.gate_bias.detach().copy_(value.detach())
        else:
            layer.gate_bias = float(value.detach() if isinstance(value, Tensor) else value)

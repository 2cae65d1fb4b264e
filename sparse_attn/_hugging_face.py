"""Sparse attention behind the attention interface of Hugging Face Transformers. Importing it registers it."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sparse_attn._call import Options
from sparse_attn._gates import Gated, Site, run
from sparse_attn.backends import masking, reference

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):
    raise ImportError("convert needs Transformers 5.4 or later. Run `pip install -U transformers`")

from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "sparse_attn"
_UNSUPPORTED = ("softcap", "position_bias", "s_aux", "head_mask")
_COLLECTOR = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


class Gates(Gated):
    """Added to each attention module, as `sparse_gates`."""

    def __init__(self, attention: Any, gate_scale: float | None, options: dict[str, Any]) -> None:
        super().__init__()
        heads, width = attention.config.num_attention_heads, attention.config.hidden_size
        depth = getattr(attention, "head_dim", None) or width // heads
        like = next(weight for weight in attention.parameters() if weight.is_floating_point())
        self._configure(heads, like, gate_scale=depth**-0.5 if gate_scale is None else gate_scale, **options)
        self.crossing = bool(
            getattr(attention, "is_cross_attention", False)
            or "CrossAttention" in type(attention).__name__
            or (getattr(attention, "is_decoder", False) and not getattr(attention, "is_causal", True))
        )
        self.train(attention.training)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dense: Options
    ) -> tuple[Tensor, Tensor | None]:
        x, options = self._gate(q, k, v, mask, dense)
        if self._recorder is None:
            result = run(x, options, self.backend)
        else:
            result = self._recorder.attend(x, options, self.backend, Site(self.crossing, _unread(mask, k)))
        weights = None if result.edges is None else reference.weights(x, options, result.edges)
        return result.out.transpose(1, 2).contiguous(), weights


def plan_conversion(
    model: nn.Module, gate_scale: float | None, options: dict[str, Any]
) -> list[Callable[[], None]]:
    """The changes that convert every attention module. Raises if one cannot be."""
    changes: list[Callable[[], None]] = []
    for name, module in model.named_modules():
        if _uses_the_interface(module):
            if not hasattr(module, "sparse_gates"):
                changes.append(partial(_attach, module, Gates(module, gate_scale, options)))
        elif type(module).__name__.endswith("Attention") and not any(map(_is_known, module.modules())):
            raise TypeError(
                f"Cannot convert {name}: {type(module).__name__} does not use the attention interface of "
                "Transformers. BERT, GPT-2 and ViT do"
            )
    return changes


def _uses_the_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _is_known(module: nn.Module) -> bool:
    return _uses_the_interface(module) or isinstance(module, nn.MultiheadAttention)


def _attach(attention: Any, gates: Gates) -> None:
    attention.sparse_gates = gates
    attention.config._attn_implementation = _NAME


def _unread(mask: Tensor | None, k: Tensor) -> Tensor | None:
    """The interface shows padding only as keys that no query may read."""
    if mask is None:
        return None
    allowed = mask if mask.dtype == torch.bool else mask > masking.FORBIDDING_MASK
    return ~allowed.any((1, 2)).expand(k.shape[0], k.shape[2])


def _weights_are_collected() -> bool:
    """GPT-2 does not pass output_attentions on."""
    return _COLLECTOR is not None and "attentions" in (_COLLECTOR.get() or ())


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    if not hasattr(module, "sparse_gates"):  # A dense model that shares its config with a converted one.
        return sdpa_attention_forward(module, q, k, v, attention_mask, **arguments)
    for name in _UNSUPPORTED:
        if arguments.get(name) is not None:
            raise ValueError(f"Sparse attention does not support {name}, which {type(module).__name__} uses")
    causal, scale = arguments.get("is_causal"), arguments.get("scaling")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    # Without a mask, a single query is the newest token and reads the whole cache.
    triangular = False
    if causal and attention_mask is None and q.shape[2] > 1:
        triangular = True
    dense = Options(
        is_causal=triangular,
        dropout_p=arguments.get("dropout", 0.0),
        scale=q.shape[3] ** -0.5 if scale is None else scale,
        penalty=False,
        enable_gqa=True,
        return_edges=bool(arguments.get("output_attentions")) or _weights_are_collected(),
    )
    return module.sparse_gates(q, k, v, attention_mask, dense)


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)

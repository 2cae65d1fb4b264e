"""Sparse attention behind the attention interface of Hugging Face Transformers. Importing it registers it.

A converted model keeps its own implementation, "eager" or "sdpa", and so makes the masks that it always did.
Only its attention modules read another name, from a `ConfigView`.
"""

import sys
from typing import Any

import torch
import transformers
from torch import Tensor

from sparse_attn._call import Options
from sparse_attn._gates import Gates

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):
    raise ImportError("convert needs Transformers 5.4 or later. Run `pip install -U transformers`")

from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

NAME = "sparse_attn"
# Under these implementations the mask is complete, apart from SDPA's `is_causal`. Flash Attention's is not.
IMPLEMENTATIONS = (None, "eager", "sdpa", "flex_attention", NAME)
_COLLECTOR = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)

__all__ = ["Gates"]  # Pickles of release 0.1 look for it here.


class ConfigView:
    """The model's config, as a converted attention module sees it. Other models may share the config."""

    _attn_implementation = NAME
    stock: Any

    def __init__(self, config: Any) -> None:
        vars(self)["stock"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # Copying asks for these before `stock` is set.
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    if not hasattr(module, "sparse_gates"):  # Its config came from a pickle of release 0.1, which sets NAME.
        arguments["is_causal"] = False
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **arguments
        )
    mask, causal = _read_mask(module, query, key, attention_mask, arguments.get("is_causal"))
    mask = _add(mask, arguments.get("position_bias"))
    sinks = arguments.get("s_aux", arguments.get("sinks"))
    if sinks is not None:  # A sink adds e^s to the denominator. Dividing by e^s makes that add_zero_attn.
        mask = _add(mask, -(sinks[:, None, None] if sinks.ndim == 1 else sinks).float())
    dense = Options(
        is_causal=causal,
        dropout_p=dropout if module.training else 0.0,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        add_zero_attn=sinks is not None,
        enable_gqa=True,
        softcap=arguments.get("softcap") or 0.0,
        return_edges=_wants_weights(module, arguments.get("output_attentions")),
    )
    out, weights = module.sparse_gates(query.to(value.dtype), key.to(value.dtype), value, mask, dense)
    return out.transpose(1, 2).contiguous(), weights


def _read_mask(
    module: Any, q: Tensor, k: Tensor, mask: Any, causal: bool | None
) -> tuple[Tensor | None, bool]:
    """The mask and `is_causal`, as the model's own implementation would take them."""
    implementation = _implementation(module)
    if implementation not in IMPLEMENTATIONS:
        raise RuntimeError(
            f'Sparse attention cannot read the masks of "{implementation}". Call '
            'set_attn_implementation("sdpa") on the model, which stays sparse'
        )
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import create_mask

        mask = create_mask(mask.mask_mod, len(q), mask.shape[1], q.shape[2], k.shape[2], q.device)
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        mask = mask.to(q.dtype)  # Eager attention adds it.
    # Only SDPA reads `is_causal`, which is wrong or missing in models that do not support SDPA. Without a
    # mask, a single query is the newest token and reads the whole cache.
    if implementation == "sdpa" and mask is None and q.shape[2] > 1:
        return None, bool(getattr(module, "is_causal", True) if causal is None else causal)
    return mask, False


def _add(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _wants_weights(module: Any, asked: bool | None) -> bool:
    """Not every model passes output_attentions on. Eager attention need not ask: it always has weights."""
    collected = None if _COLLECTOR is None else _COLLECTOR.get()
    if collected is not None:
        wanted = bool(asked) or any("attentions" in name for name in collected)
    else:
        wanted = _implementation(module) == "eager" if asked is None else bool(asked)
    if torch.compiler.is_compiling():
        return wanted
    # A checkpoint repeats the layer during backward, without the collector, and must save the same tensors.
    if torch._C._current_graph_task_id() != -1:
        return vars(module.sparse_gates).get("_gave_weights", wanted)
    vars(module.sparse_gates)["_gave_weights"] = wanted
    return wanted


def _implementation(module: Any) -> str | None:
    config = module.config
    return (config.stock if isinstance(config, ConfigView) else config)._attn_implementation


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, eager_mask)

"""Turns the attention of an existing model into sparse attention."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from sparse_attn._gates import Gated
from sparse_attn._layer import SparseCausalAttention
from sparse_attn.ops import checks

# A softmax ignores a row's offset, so trained scores can lie anywhere.
_OPEN_BIAS = 1e4
_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    *,
    gate_scale: float | None = None,
    gate_bias: float | Tensor = _OPEN_BIAS,
    gates: str | None = None,
    normalize: str = "kept",
    backend: str = "auto",
) -> _Model:
    """Makes every attention layer of `model` sparse, in place, and returns it.

    It converts nn.MultiheadAttention, and the layers of Hugging Face models that use their attention
    interface. Parameters, hooks and shared layers stay as they are. With the default bias every edge is
    open, so the model computes what it did. Lower it with `set_gate_bias`.

    The arguments are those of `SparseCausalAttention`. `gate_scale` defaults to the softmax's 1/√D.
    """
    checks.check_module("model", model)
    options: dict[str, Any] = {
        "gate_bias": gate_bias,
        "gates": gates,
        "normalize": normalize,
        "backend": backend,
    }
    # Every check comes before the first change, so that a refusal leaves the model as it was.
    changes: list[Callable[[], None]] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and not isinstance(module, Gated):
            if type(module) is not nn.MultiheadAttention or "forward" in vars(module):
                raise TypeError(
                    f"Cannot convert {name or 'the model'}: this {type(module).__name__} may change what "
                    "nn.MultiheadAttention does. Derive it from SparseCausalAttention instead"
                )
            own = {**options, "gate_scale": module.head_dim**-0.5 if gate_scale is None else gate_scale}
            Gated()._configure(module.num_heads, module.out_proj.weight, **own)
            changes.append(partial(_adopt, module, own))
    if any(map(_is_from_hugging_face, model.modules())):
        from sparse_attn._hugging_face import plan_conversion

        changes += plan_conversion(model, gate_scale, options)
    if not changes:
        done = any(isinstance(module, Gated) for module in model.modules())
        raise ValueError(
            f"Found nothing to convert in {type(model).__name__}: "
            + (
                "its attention is sparse already. Use set_gate_bias to change the bias"
                if done
                else "it holds no nn.MultiheadAttention and no Hugging Face attention. Where it calls "
                "scaled_dot_product_attention itself, call sparse_attention instead"
            )
        )
    for change in changes:
        change()
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def _adopt(layer: Any, options: dict[str, Any]) -> None:
    """Changing the class keeps every reference to the layer and to its parameters valid."""
    layer.__class__ = SparseCausalAttention
    layer._configure(layer.num_heads, layer.out_proj.weight, **options)
    layer._qkv_same_embed_dim = False


def _is_from_hugging_face(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)

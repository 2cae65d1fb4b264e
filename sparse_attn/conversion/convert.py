"""Turns the attention of an existing model into sparse attention."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_attn._gates import Gated, Gates
from sparse_attn._layer import SparseCausalAttention
from sparse_attn.conversion import bytecode, call_sites
from sparse_attn.conversion.report import Kind, conversion_report, kind_of
from sparse_attn.ops import checks

# A softmax ignores a row's offset, so trained scores can lie anywhere.
_OPEN_BIAS = 1e4
_HEADS = ("num_heads", "n_heads", "n_head", "num_attention_heads")
_Model = TypeVar("_Model", bound=nn.Module)
_Change = Callable[[], None]

_log = logging.getLogger("sparse_attn")


def convert(
    model: _Model,
    *,
    gate_scale: float | None = None,
    gate_bias: float | Tensor = _OPEN_BIAS,
    gates: str | None = None,
    normalize: str = "kept",
    relative: bool = False,
    backend: str = "auto",
) -> _Model:
    """Makes every attention layer of `model` sparse, in place, and returns it.

    It converts nn.MultiheadAttention, modules that call scaled_dot_product_attention, and the layers of
    Hugging Face models that use their attention interface. `model` may be any part of a larger one.
    Parameters, hooks and shared layers stay as they are. With the default bias every edge is open, so the
    model computes what it did. Lower it with `set_gate_bias`.

    It warns of attention that stays dense, and `conversion_report` lists every layer. A model that it refuses
    is left as it was.

    The arguments are those of `SparseCausalAttention`. `gate_scale` defaults to the softmax's 1/√D.
    """
    checks.check_module("model", model)
    options: dict[str, Any] = {
        "gate_scale": gate_scale,
        "gate_bias": gate_bias,
        "gates": gates,
        "normalize": normalize,
        "relative": relative,
        "backend": backend,
    }
    # Every check comes before the first change.
    changes, dense = [], {}
    for name, module in model.named_modules():
        if (kind := kind_of(module)) and kind.is_convertible:
            changes.append(plan(model, name, kind, options))
        elif kind:
            dense[name] = kind
        elif vars(module).get("_was_loaded"):
            changes.append(_plan_override(module, options))
    for name, kind in dense.items():
        # Users can rewrite their own attention, but not that of Transformers.
        stock = type(model.get_submodule(name))
        theirs = stock.__module__.startswith("transformers.") and stock.__name__.endswith("Attention")
        if theirs and (kind is Kind.BY_HAND or not changes):
            raise TypeError(
                f"Cannot convert {name or 'the model'}: {stock.__name__} does not use the attention "
                "interface of Transformers. Convert the parts of the model that do not hold it"
            )
    notes = [
        f"{n or 'The model'} ({type(model.get_submodule(n)).__name__}) {k.value}" for n, k in dense.items()
    ]
    if not changes:
        raise ValueError(f"Found nothing to convert in {type(model).__name__}: {_why_nothing(model, notes)}")
    for change in changes:
        change()
    finish(model)
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s: %r", type(model).__name__, conversion_report(model))
    if notes:
        more = f" So do {len(notes) - 1} more, which conversion_report lists." if len(notes) > 1 else ""
        warnings.warn(f"{notes[0]}, and stays dense.{more}", UserWarning, stacklevel=2)
    return model


def plan(model: nn.Module, name: str, kind: Kind, options: dict[str, Any]) -> _Change:
    """The change that converts one module. It raises, having changed nothing, if there is none."""
    module: Any = model.get_submodule(name)
    refusal = f"Cannot convert {name or 'the model'}: this {type(module).__name__}"
    if kind is Kind.LAYER:
        if type(module) is not nn.MultiheadAttention or "forward" in vars(module):
            raise TypeError(
                f"{refusal} may change what nn.MultiheadAttention does. Derive it from SparseCausalAttention "
                "instead"
            )
        if options["gate_scale"] is None:
            options = {**options, "gate_scale": module.head_dim**-0.5}
        Gates(module.out_proj.weight, module.num_heads, None, **options)
        return partial(_adopt, module, options)
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"{refusal} would take its gates for a layer. Move its attention into a submodule")
    weights = (weight for part in (module, model) for weight in part.parameters())
    like = next((weight for weight in weights if weight.dtype in checks.FLOATS), torch.empty(()))
    heads = next((value for key in _HEADS if isinstance(value := vars(module).get(key), int)), None)
    if kind is Kind.INTERFACE:
        return _plan_interface(module, refusal, partial(Gates, like, heads), options)
    counts = bytecode.count_sdpa_calls(module)
    for method in counts.keys() & vars(module).keys():
        raise TypeError(
            f"{refusal} has had its {method} replaced, as Accelerate's hooks do. Convert it first"
        )
    total = sum(counts.values())
    gates = nn.ModuleList(Gates(like, heads if total == 1 else None, None, **options) for _ in range(total))
    return partial(call_sites.attach, module, counts, gates.train(module.training))


def _adopt(layer: Any, options: dict[str, Any]) -> None:
    """Changing the class keeps every reference to the layer and to its parameters valid."""
    layer.__class__ = SparseCausalAttention
    layer._configure(layer.out_proj.weight, **options)
    layer._close_fast_path()


def _plan_interface(
    module: Any, refusal: str, build: Callable[..., Gates], options: dict[str, Any]
) -> _Change:
    from sparse_attn._hugging_face import ConfigView

    if not hasattr(getattr(module, "config", None), "_attn_implementation") or hasattr(
        module, "save_pretrained"
    ):
        raise TypeError(f"{refusal} is no layer that finds its attention through its config")
    if options["gate_scale"] is None and isinstance(depth := getattr(module, "head_dim", None), int):
        options = {**options, "gate_scale": depth**-0.5}
    crossing = bool(
        getattr(module, "is_cross_attention", False)
        or "CrossAttention" in type(module).__name__
        or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True))
    )
    gates = build(crossing, **options).train(module.training)

    def attach() -> None:
        module.sparse_gates, module.config = gates, ConfigView(module.config)

    return attach


def _plan_override(layer: Any, options: dict[str, Any]) -> _Change:
    """Gates that `from_pretrained` restored keep every setting for which `convert` has its default."""
    given = {
        key: value
        for key, value in options.items()
        if isinstance(value, Tensor) or value != (convert.__kwdefaults__ or {})[key]
    }
    options = {**layer.settings._asdict(), "gate_bias": layer.gate_bias, "backend": layer.backend, **given}
    Gates(layer.gate_bias, layer.num_heads, None, **options)
    return partial(layer._configure, layer.gate_bias, **options)


def finish(model: nn.Module) -> None:
    """Turns off what would hand the converted layers input that is slow or that they cannot read."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    if any(type(vars(module).get("config")).__name__ == "ConfigView" for module in modules):
        from sparse_attn._hugging_face import IMPLEMENTATIONS

        supported = "sdpa" if all(getattr(module, "_supports_sdpa", True) for module in modules) else "eager"
        for config in [vars(module).get("config") for module in modules]:
            config = getattr(config, "stock", config)
            if getattr(config, "_attn_implementation", None) not in IMPLEMENTATIONS:
                config._attn_implementation_internal = supported
            if getattr(config, "output_attentions", False):  # Transformers saves this only beside "eager".
                config._attn_implementation_internal = "eager"


def _why_nothing(model: nn.Module, dense: list[str]) -> str:
    if any(isinstance(module, Gated) for module in model.modules()):
        return "its attention is sparse already. Use set_gate_bias to change the bias"
    if dense:
        return f"{dense[0]}. Let it call scaled_dot_product_attention instead"
    return "it holds no nn.MultiheadAttention, no Hugging Face attention and no call of SDPA"

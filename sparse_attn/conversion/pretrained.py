"""Carries the gates through `save_pretrained` and `from_pretrained`.

Transformers builds a model from its config alone, and has no hook that could add gates. So four of its
methods are wrapped, which change nothing for a model without gates.
"""

import functools
import importlib.abc
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from sparse_attn._gates import Gated
from sparse_attn.conversion.convert import finish, plan
from sparse_attn.conversion.report import kind_of

_NAME = "sparse_attn"  # Of the entry in config.json, and of the attention implementation.
_GATE_KEYS = r"(^|\.)(sparse_gates\..*|gate_bias|_extra_state)$"
_SETTINGS_KEYS = r"\.sparse_gates\.(\d+\.)?_extra_state$"


def install() -> None:
    """Wraps the methods now, or else when Transformers is imported, which takes seconds."""
    for name, wrap in (("configuration_utils", _wrap_config), ("modeling_utils", _wrap_model)):
        if module := sys.modules.get(f"transformers.{name}"):
            wrap(module)
        else:
            sys.meta_path.insert(0, _AfterImport(f"transformers.{name}", wrap))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action, self.asking = name, action, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self.name or self.asking:
            return None
        self.asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.asking = False
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # One loader may serve many modules.
                self.action(module)

        spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap_config(module: ModuleType) -> None:
    if base := getattr(module, "PreTrainedConfig", None):
        base.from_dict = classmethod(_reading(base.from_dict.__func__))


def _wrap_model(module: ModuleType) -> None:
    base: Any = getattr(module, "PreTrainedModel", None)
    if hasattr(base, "get_correct_attn_implementation"):  # Early releases cannot be converted anyway.
        base.save_pretrained = _saving(base.save_pretrained)
        base.from_pretrained = classmethod(_loading(base.from_pretrained.__func__))
        base.get_correct_attn_implementation = _choosing(base.get_correct_attn_implementation)


def _saving(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        layers = {name: module for name, module in self.named_modules() if isinstance(module, Gated)}
        entries = vars(self.config)
        entries.pop(_NAME, None)  # A dense model may have been built from the config of a sparse one.
        if not layers:
            return save(self, *args, **kwargs)
        call = inspect.signature(save).bind(self, *args, **kwargs)
        if any(isinstance(layer.gate_bias, nn.Parameter) for layer in layers.values()):
            # Layers may share a learnt bias, and safetensors refuses shared memory.
            state = call.arguments.get("state_dict")
            call.arguments["state_dict"] = {
                key: value.clone() if key.endswith("gate_bias") else value
                for key, value in (self.state_dict() if state is None else state).items()
            }
        # The name makes Transformers refuse the model where this package is not imported. Other models may
        # share the config, so the entries do not stay.
        entries.update({_NAME: _describe(self, layers), "attn_implementation": _NAME})
        try:
            return save(*call.args, **call.kwargs)
        finally:
            del entries[_NAME], entries["attn_implementation"]

    return save_pretrained


def _describe(model: Any, layers: dict[str, Gated]) -> dict[str, Any]:
    """The gates as JSON. A learnt bias is named after the first layer that has it."""
    described = {}
    first_with: dict[int, str] = {}
    for name, layer in layers.items():
        bias = layer.gate_bias
        learnt = first_with.setdefault(id(bias), name) if isinstance(bias, nn.Parameter) else None
        values = bias.full_tensor() if hasattr(bias, "full_tensor") else bias  # FSDP shards parameters.
        described[name] = {
            **layer.settings.checked()._asdict(),
            "gate_bias": values.tolist(),
            "learnt": learnt,
        }
    return {"base_model_prefix": model.base_model_prefix, "layers": described}


def _reading(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def from_dict(cls: type, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if _NAME in config_dict and config_dict.get("attn_implementation") == _NAME:
            config_dict = {key: value for key, value in config_dict.items() if key != "attn_implementation"}
        return read(cls, config_dict, **kwargs)

    return from_dict


def _choosing(choose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(choose)
    def get_correct_attn_implementation(
        self: Any, requested_attention: Any, *args: Any, **kwargs: Any
    ) -> Any:
        saved_sparse = _NAME in vars(self.config)
        if saved_sparse:
            ignored = self._keys_to_ignore_on_load_unexpected or ()
            self._keys_to_ignore_on_load_unexpected = {*ignored, _GATE_KEYS}
        if requested_attention == _NAME:
            if not saved_sparse and not any(isinstance(module, Gated) for module in self.modules()):
                raise ValueError(
                    f'attn_implementation="{_NAME}" needs a model that was saved with its gates. Leave it '
                    "out, and call sparse_attn.convert(model)"
                )
            # This reaches the configs of its parts.
            requested_attention = self.config._attn_implementation = None
        return choose(self, requested_attention, *args, **kwargs)

    return get_correct_attn_implementation


def _loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def from_pretrained(cls: type, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, info = load(cls, *args, output_loading_info=True, **kwargs)
        if saved := vars(model.config).pop(_NAME, None):
            _restore(model, saved)
        elif any(re.search(_SETTINGS_KEYS, key) for key in (info or {}).get("unexpected_keys", ())):
            raise ValueError(
                f"The weights are those of a sparse model, but the config of this {cls.__name__} lacks their "
                "gates. Load the whole model, with the config that was saved"
            )
        return (model, info) if output_loading_info else model

    return from_pretrained


def _restore(model: Any, saved: dict[str, Any]) -> None:
    """The model may have another head than the one that was saved, or only its encoder."""
    modules, found = dict(model.named_modules()), False
    learnt: dict[str, nn.Parameter] = {}
    for saved_name, entry in saved["layers"].items():
        owner, separator, site = saved_name.partition(".sparse_gates")
        bare = owner.removeprefix(saved["base_model_prefix"] + ".")
        name = next((n for n in (owner, bare, f"{model.base_model_prefix}.{bare}") if n in modules), None)
        if name is None:
            continue
        if (kind := kind_of(modules[name])) and kind.is_convertible:
            plan(model, name, kind, {"gate_scale": None, "gate_bias": 0.0})()
        layer = model.get_submodule(name + separator + site)
        settings, like = dict(entry), layer.gate_bias
        bias, first = like.new_tensor(settings.pop("gate_bias")), settings.pop("learnt")
        bias = bias if first is None else learnt.setdefault(first, nn.Parameter(bias))
        layer._configure(like, gate_bias=bias, backend=layer.backend, **settings)
        layer._was_loaded = found = True
    if not found:
        raise ValueError(f"{type(model).__name__} has none of the layers whose gates were saved")
    finish(model)

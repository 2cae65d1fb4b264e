"""Builds a tiny model of any architecture in Transformers, and guesses inputs that it takes."""

import copy
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

WIDTH, HEADS, VOCABULARY, TOKENS = 64, 4, 160, 9
_MOST_WEIGHTS = 3e7
_WIDTHS = r"hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|hidden_dim"
_LAYERS = r"(\w+_)?(n_layers?|num_layers|hidden_layers)|(num_)?(en|de)coder_layers|depth|layers|num_blocks"
_HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?)"
# Settings that cost time or memory, and seldom have to fit any other.
_AT_MOST = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim)\w*|d_ff|dff|n_inner|mlp_dim": 64,
    r"\w*lora_rank": 32,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?": 4,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
}

_IF_UNSET = {
    "head_dim": WIDTH // HEADS, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY, "n_routed_experts": 8,
    "num_experts_per_tok": 2, "attn_layer_indices": [1], "default_language": "en_XX", "pad_token_id": 0,
}  # fmt: skip
_ALWAYS = {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_chunk_size": 8}


def candidates(model_type: str) -> Iterator[nn.Module]:
    """Models with ever more of the default config, since the smallest does not always build or run."""
    default = transformers.AutoConfig.for_model(model_type)
    kind = getattr(transformers, class_names()[model_type])
    failure: Exception | None = None
    for narrowing in ("all", "heads", "none"):
        try:
            config = copy.deepcopy(default)
            _shrink(config, narrowing, set(_widths(default)))
            model = _filled(kind, config)
        except Exception as error:
            failure = failure or error
        else:
            yield model
    if failure:
        raise failure


@functools.cache
def class_names() -> dict[str, str]:
    """For each model type, the base model or else one with a head. Parts of models have only a config."""
    guessed = {key: name.replace("Config", "Model") for key, name in CONFIG_MAPPING_NAMES.items()}
    exported = set(dir(transformers))
    found: dict[str, Any] = {key: name for key, name in guessed.items() if name in exported}
    for name, table in vars(modeling_auto).items():
        if re.fullmatch("MODEL_.*_NAMES", name):
            found.update(table)
    found.update(modeling_auto.MODEL_MAPPING_NAMES)
    return {key: names if isinstance(names, str) else names[0] for key, names in sorted(found.items())}


def _filled(kind: Any, config: Any) -> nn.Module:
    """With weights so large that attention is far from uniform, and no branch starts at zero."""
    torch.manual_seed(0)
    with torch.device("meta"):
        if sum(weight.numel() for weight in kind(copy.deepcopy(config)).parameters()) > _MOST_WEIGHTS:
            raise MemoryError("the model stays large")
    model = kind(config).float().eval()
    for weight in model.parameters():
        if weight.is_floating_point():
            spread = 0.2 if weight.ndim < 2 else (weight.numel() / max(len(weight), 1) or 1) ** -0.5
            weight.detach().nan_to_num_(0, 0, 0).clamp_(-2, 2).add_(torch.randn_like(weight), alpha=spread)
    return model


def _parts(config: Any) -> list[Any]:
    return [part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig)]


def _widths(config: Any) -> Iterator[int]:
    yield from (v for key, v in vars(config).items() if re.fullmatch(_WIDTHS, key) and type(v) is int)
    for part in _parts(config):
        yield from _widths(part)


def _shrink(config: Any, narrowing: str, widths: set[int]) -> None:
    for part in _parts(config):
        _shrink(part, narrowing, widths)
    settings = vars(config)
    settings.update({key: value for key, value in _IF_UNSET.items() if settings.get(key, 0) is None})
    settings.update({key: value for key, value in _ALWAYS.items() if key in settings})
    numbers = {key: value for key, value in settings.items() if type(value) is int}
    _drop_layers(settings, numbers)
    width = next((value for key, value in numbers.items() if re.fullmatch(_WIDTHS, key)), 0)
    heads = next((value for key, value in numbers.items() if re.fullmatch(_HEADS, key)), 0)
    for key, value in numbers.items():
        if narrowing == "all" and value in widths and re.search("size|dim|width|d_model|embd|channels", key):
            settings[key] = WIDTH if not re.search("image|patch|window|vocab|chunk", key) else value
        if narrowing == "heads" and heads and value == width and re.search("size|dim|d_model|embd", key):
            settings[key] = HEADS * (width // heads)
        if (
            narrowing == "all"
            and key in ("head_dim", "d_kv", "rotary_dim")
            and "qk_rope_head_dim" not in numbers
        ):
            settings[key] = WIDTH // HEADS
        if narrowing != "none" and re.fullmatch(_HEADS, key):
            settings[key] = HEADS
        if narrowing != "none" and re.search("key_value_heads|kv_heads", key):
            settings[key] = HEADS if value == heads else 2
        if re.search("token_(id|index)$|_index$", key) and value >= VOCABULARY:
            settings[key] = VOCABULARY - 1 - value % 50
        for pattern, most in _AT_MOST.items():
            if re.fullmatch(pattern, key):
                settings[key] = min(value, most)
    if "lags_sequence" in settings:  # These models of time series have no usable defaults.
        settings.update(prediction_length=6, context_length=10, lags_sequence=[1], num_time_features=1)
        settings.update(feature_size=4, attention_type="full", distil=False)
    if isinstance(settings.get("depths"), list | tuple):
        settings["depths"] = [min(depth, 2) for depth in settings["depths"]]
    if type(patch := settings.get("patch_size")) is int and "image_size" in numbers and narrowing == "all":
        settings["image_size"] = 4 * patch if patch > 8 else settings["image_size"]


def _drop_layers(settings: dict[str, Any], numbers: dict[str, int]) -> None:
    """Keeps the first two layers, the last, and one of each type."""
    for key, count in numbers.items():
        if re.fullmatch(_LAYERS, key) and count > 2:
            lists = {k: v for k, v in settings.items() if isinstance(v, list | tuple) and len(v) == count}
            types = next(
                (v for k, v in lists.items() if re.search("layers?_(block_)?types?", k)), [0] * count
            )
            kept = sorted({0, 1, count - 1, *map(list(types).index, types)})
            settings[key] = len(kept)
            settings.update({k: [v[n] for n in kept] for k, v in lists.items()})


def guesses(model: Any) -> Iterator[dict[str, Tensor]]:
    """Inputs for the arguments that the model names, the fullest first."""
    torch.manual_seed(1)
    takes, config = inspect.signature(model.forward).parameters, model.config
    lengths = {"input_ids": TOKENS, "decoder_input_ids": TOKENS - 2}
    text = {name: torch.randint(5, 30, (2, length)) for name, length in lengths.items() if name in takes}
    if "bbox" in takes:
        text["bbox"] = torch.zeros(2, TOKENS, 4, dtype=torch.long)
    others = [other for other in _media(config) if other.keys() <= takes.keys()]
    yield from ({**text, **other} for other in others if "inputs_embeds" not in other)
    yield from [text] if text else (other for other in others if "inputs_embeds" in other)


def _setting(config: Any, names: str, default: int) -> int:
    for part in (config, *_parts(config)):
        for name in names.split():
            if value := vars(part).get(name):
                return value[0] if isinstance(value, list | tuple) else value
    return default


def _media(config: Any) -> Iterator[dict[str, Tensor]]:
    vision = getattr(config, "vision_config", None) or config
    side, colours = _setting(vision, "image_size", 64), _setting(vision, "num_channels in_channels", 3)
    if side <= 512:
        yield {"pixel_values": torch.randn(2, colours, side, side)}
    if side <= 128:
        video = torch.randn(1, min(_setting(vision, "num_frames", 2), 16), colours, side, side)
        yield from ({name: video} for name in ("pixel_values", "pixel_values_videos"))
    patch = colours * _setting(vision, "temporal_patch_size", 1) * _setting(vision, "patch_size", 14) ** 2
    for name in ("hidden_states", "pixel_values"):
        yield {name: torch.randn(16, patch), "grid_thw": torch.tensor([[1, 4, 4]])}
    bins = _setting(config, "num_mel_bins input_feat_per_channel feature_projection_input_dim input_dim", 80)
    frames = min(2 * _setting(config, "max_source_positions", 32), 3000)
    yield {"input_features": torch.randn(2, bins, frames)[:1]}
    yield {"input_features": torch.randn(2, 64, bins)}
    yield {"input_values": torch.randn(2, 4000)}
    yield {"input_values": torch.randn(2, 1, 8000)}
    yield {"input_values": torch.randn(1, _setting(config, "max_length", 64), bins)}
    past, future = torch.randn(2, 11), torch.randn(2, 6)
    times = {"past_time_features": past[..., None], "future_time_features": future[..., None]}
    yield {"past_values": past, "past_observed_mask": torch.ones(2, 11), "future_values": future, **times}
    length = _setting(config, "context_length", 32)
    yield {"past_values": torch.randn(2, length, _setting(config, "num_input_channels", 1))}
    yield {"inputs_embeds": torch.randn(2, TOKENS, _setting(config, "hidden_size d_model", WIDTH))}

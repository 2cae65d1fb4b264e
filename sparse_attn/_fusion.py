"""Decides whether a stack's blocks can run as one kernel, and hands them to it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from sparse_attn import _checks as checks
from sparse_attn._block import Block
from sparse_attn._call import Options
from sparse_attn._layer import SparseCausalAttention
from sparse_attn._masks import merge_masks
from sparse_attn.backends import ops, stack

_MOST_WEIGHTS = 2**16  # Of a block. Beyond it the matrix products are all that counts.
# The kernel fills up its vectors with spare problems. They may cost a block this many multiplications.
_LANES, _MOST_WASTED = 16, 2**22
_STOCK = (
    Block,
    nn.LayerNorm,
    SparseCausalAttention,
    nn.Sequential,
    nn.LayerNorm,
    nn.Linear,
    nn.GELU,
    nn.Linear,
)


def run_fused(
    blocks: nn.ModuleList,
    tokens: Tensor,
    context: Tensor | None,
    paths: Tensor,
    attn_mask: Tensor | None,
    key_padding: Tensor | None,
) -> stack.Results | None:
    """Returns None, having drawn nothing, if the blocks must be called one by one."""
    (batch, count, width), sources = tokens.shape, paths.shape[1]
    if not ops.can_fuse(tokens) or sources > stack.MOST_TOKENS or _has_global_hooks():
        return None
    parts = [_stock_parts(block) for block in blocks]
    if not parts or not all(parts):
        return None
    heads = parts[0][2].num_heads
    weights = [_weights(block, width, heads) for block in parts]
    inputs = [context, *(weight for block in weights for weight in block)]
    if not (all(weights) and ops.unobserved(attn_mask, key_padding, *inputs)):
        return None
    size = width * (4 * width + 2 * max(len(block[9]) for block in weights))
    if size > _MOST_WEIGHTS or (-batch % _LANES) * sources * size > _MOST_WASTED:
        return None
    if not all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in inputs):
        return None
    mask = None
    if attn_mask is not None or key_padding is not None:
        mask = merge_masks(attn_mask, key_padding, tokens[:, None].expand(-1, heads, -1, -1), sources)
        if mask is None or mask.requires_grad:
            return None
        mask = mask if mask.dtype == torch.bool else mask.float()

    settings, parameters = [], []
    for (_, first_norm, attention, _, second_norm, *_), block in zip(parts, weights, strict=True):
        options = attention._gated(
            Options(scale=(width // heads) ** -0.5, add_zero_attn=bool(attention.add_zero_attn))
        )
        seed = int(attention._draw_seed(tokens.device)) if options.gates == "sample" else 0
        settings.append(stack.Settings(options, seed, len(block[9]), first_norm.eps, second_norm.eps))
        # A copy, since the buffer may be annealed in place before backward runs.
        gate_bias = checks.check_gate_bias(attention.gate_bias, heads, tokens.device, tokens.dtype).clone()
        parameters += [*block, gate_bias]
    query_mask = None if key_padding is None else ~key_padding[:, :count]
    return stack.apply(stack.Plan(heads, settings, paths, mask, query_mask), tokens, context, parameters)


def _has_global_hooks() -> bool:
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def _stock_parts(block: nn.Module) -> list[Any]:
    """Empty if a part was replaced or has a hook, since the kernel does not call the parts."""
    parts: list[Any] = [block, *block._modules.values()]
    parts += parts[-1]._modules.values()
    if tuple(map(type, parts)) != _STOCK or parts[6].approximate != "none":
        return []
    parts.append(parts[2]._modules["out_proj"])
    if type(parts[-1]).forward is not nn.Linear.forward:
        return []
    for part in map(vars, parts):
        if "forward" in part or "attend" in part or "_recorder" in part or "_compiled_call_impl" in part:
            return []
        if (
            part["_forward_hooks"]
            or part["_forward_pre_hooks"]
            or part["_backward_hooks"]
            or part["_backward_pre_hooks"]
        ):
            return []
    return parts


def _weights(parts: list[Any], width: int, heads: int) -> list[Tensor]:
    """In the kernel's order. Empty if the block has a setting or a shape that the kernel does not serve."""
    block, first_norm, attention, _, second_norm, expand, _, reduce, merge = parts
    served = (
        attention.backend in ("auto", "cpu")
        and (attention.num_heads, attention.batch_first, attention.bias_k) == (heads, True, None)
        and not (attention.dropout and (block.training or attention.training))
        and attention.gates in (None, *checks.GATES)
        and attention.normalize in checks.NORMALIZATIONS
        and isinstance(attention.gate_scale, float)
        and math.isfinite(attention.gate_scale)
        and ops.unobserved(attention.gate_bias)
    )
    weights = [
        layer._parameters.get(prefix + name)
        for layer, prefix in zip(
            (first_norm, attention, merge, second_norm, expand, reduce),
            ("", "in_proj_", "", "", "", ""),
            strict=True,
        )
        for name in ("weight", "bias")
    ]
    e, h = width, expand.out_features
    shapes = [(e,), (e,), (3 * e, e), (3 * e,), (e, e), (e,), (e,), (e,), (h, e), (h,), (e, h), (e,)]
    return weights if served and h and [w if w is None else w.shape for w in weights] == shapes else []

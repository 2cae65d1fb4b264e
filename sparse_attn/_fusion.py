"""Decides whether a stack's blocks can run as one kernel, and hands them to it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_attn._block import Block
from sparse_attn._call import Operands, Options
from sparse_attn._layer import SparseCausalAttention, are_hooked
from sparse_attn.backends.masking import forbid_negligible
from sparse_attn.backends.modes import unobserved
from sparse_attn.ops import checks, stack, standins
from sparse_attn.ops.masks import merge_masks

_MOST_WEIGHTS = 2**16  # Of a block. Beyond it the matrix products are all that counts.
# The kernel fills up its vectors with spare problems. They may cost a block this many multiplications.
_LANES, _MOST_WASTED = 16, 2**22
_BLOCK = (Block, nn.LayerNorm, SparseCausalAttention, nn.Sequential)
_FEEDFORWARD = (nn.LayerNorm, nn.Linear, nn.GELU, nn.Linear)
_OVERRIDES = ("forward", "attend", "_recorder")


class _StockBlock(NamedTuple):
    attention: SparseCausalAttention
    weights: list[Tensor]  # In the kernel's order.
    hidden: int
    epsilons: tuple[float, float]


def run_fused(
    modules: nn.ModuleList,
    tokens: Tensor,
    context: Tensor | None,
    paths: Tensor,
    attn_mask: Tensor | None,
    key_padding: Tensor | None,
) -> stack.Results | None:
    """Returns None, having drawn nothing, if the blocks must be called one by one."""
    (batch, count, width), sources = tokens.shape, paths.shape[1]
    if not standins.can_fuse(tokens) or sources > stack.MOST_TOKENS:
        return None
    blocks = [block for module in modules if (block := _as_stock(module, width))]
    if len(blocks) < len(modules) or len({block.attention.num_heads for block in blocks}) != 1:
        return None
    size = width * (4 * width + 2 * max(block.hidden for block in blocks))
    if size > _MOST_WEIGHTS or (-batch % _LANES) * sources * size > _MOST_WASTED:
        return None
    if not (_are_plain(context) and unobserved(attn_mask, key_padding)):
        return None
    heads, mask = blocks[0].attention.num_heads, None
    if attn_mask is not None or key_padding is not None:
        q = tokens[:, None].expand(-1, heads, -1, -1)
        mask = merge_masks(attn_mask, key_padding, q, sources)
        if mask is None or mask.requires_grad:
            return None
        mask = mask if mask.dtype == torch.bool else mask.float()
        mask = forbid_negligible(Operands(q, q, q, None, 0.0, mask, None, None), Options()).attn_mask

    settings, parameters = [], []
    for attention, weights, hidden, epsilons in blocks:
        dense = Options(scale=attention.head_dim**-0.5, add_zero_attn=bool(attention.add_zero_attn))
        options = attention._gated(dense, attention.head_dim)
        seed = int(attention._draw_seed(tokens.device)) if options.gates == "sample" else 0
        settings.append(stack.Settings(options, seed, hidden, *epsilons))
        gate_bias = checks.check_gate_bias(attention.gate_bias, heads, tokens.device, tokens.dtype)
        # A copy, since the buffer may be annealed in place before backward runs.
        parameters += [*weights, torch.as_tensor(gate_bias).expand(heads).clone()]
    query_mask = None if key_padding is None else ~key_padding[:, :count]
    return stack.apply(stack.Plan(heads, settings, paths, mask, query_mask), tokens, context, parameters)


def _as_stock(block: nn.Module, width: int) -> _StockBlock | None:
    """None if a part was replaced or is watched, since the kernel does not call the parts."""
    parts: list[Any] = [block, *block._modules.values()]
    parts += parts[-1]._modules.values()
    if tuple(map(type, parts)) != _BLOCK + _FEEDFORWARD:
        return None
    _, first_norm, attention, _, second_norm, expand, activation, reduce = parts
    merge = attention.out_proj
    if type(merge).forward is not nn.Linear.forward or activation.approximate != "none":
        return None
    if _are_watched([*parts, merge]) or not _is_served(attention, block.training):
        return None

    weights = [first_norm.weight, first_norm.bias, attention.in_proj_weight, attention.in_proj_bias]
    weights += [
        m._parameters.get(n) for m in (merge, second_norm, expand, reduce) for n in ("weight", "bias")
    ]
    e, h = width, expand.out_features
    shapes = [(e,), (e,), (3 * e, e), (3 * e,), (e, e), (e,), (e,), (e,), (h, e), (h,), (e, h), (e,)]
    if not h or [w if w is None else w.shape for w in weights] != shapes or not _are_plain(*weights):
        return None
    return _StockBlock(attention, weights, h, (first_norm.eps, second_norm.eps))


def _are_watched(modules: list[nn.Module]) -> bool:
    return are_hooked(*modules) or any(any(map(vars(module).get, _OVERRIDES)) for module in modules)


def _is_served(attention: SparseCausalAttention, training: bool) -> bool:
    """Bad settings are left for the operator to refuse."""
    return (
        attention.backend in ("auto", "cpu")
        and attention.batch_first
        and attention.bias_k is None
        and attention.relative is False
        and not (attention.dropout and (training or attention.training))
        and attention.gates in (None, *checks.GATES)
        and attention.normalize in checks.NORMALIZATIONS
        and isinstance(attention.gate_scale, float)
        and math.isfinite(attention.gate_scale)
        and unobserved(attention.gate_bias)
    )


def _are_plain(*tensors: Tensor | None) -> bool:
    return unobserved(*tensors) and all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in tensors)

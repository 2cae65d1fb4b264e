"""The operator: checks a call and hands it to a back end."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends import BACKENDS
from sparse_attn.backends.masking import forbid_negligible
from sparse_attn.backends.modes import is_traced
from sparse_attn.ops import checks
from sparse_attn.ops.choice import attend
from sparse_attn.ops.seeds import draw_seed

_MOST_REMEMBERED = 1024
_checked: dict[tuple[Any, ...], Options] = {}


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    paths: Tensor | None = None,
    attn_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    is_causal: bool = False,
    query_offset: int = 0,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    scale: float | None = None,
    gate_scale: float = 1.0,
    gate_bias: float | Tensor = 0.0,
    gates: str = "sample",
    relative: bool = False,
    straight_through: bool = True,
    normalize: str = "kept",
    add_zero_attn: bool = False,
    seed: int | Tensor | None = None,
    penalty: bool = True,
    return_edges: bool = False,
    backend: str = "auto",
) -> AttentionResult:
    """Attention over a random graph whose edge probabilities are learnt.

    Query i reads key j with probability σ(gate_scale·q_i·k_j + gate_bias). docs/operator.md gives the exact
    definition and the gradients.

    Args:
        q: Queries [B, H, Nq, D], with any strides, in float32, bfloat16, float16 or float64.
        k: Keys [B, H, Nk, D].
        v: Values [B, H, Nk, Dv].
        paths: Path counts that reach each key, [B, Nk, R], in float32 (float64 with float64 inputs).
        attn_mask: Broadcasts to [B, H, Nq, Nk]. Either bool, where True allows a pair, or added to the
            scores. An added value forbids its pair if it is -9984 or less, or lies 72 or more below the
            largest that its query may read. An additive mask gets a gradient.
        query_mask: Bool [B, Nq]. False forbids a whole row.
        is_causal: Allows only keys j <= i + query_offset. Combines with the masks.
        query_offset: The position of the first query, for key-value caches. It also shifts the draws.
        window_size: (left, right) allows only -left <= j - (i + query_offset) <= right. -1 is no limit.
        enable_gqa: Lets k and v have fewer heads than q. Each then serves a group of neighbouring heads.
        softcap: If it is c > 0, the softmax's score s becomes c·tanh(s/c). The gate is not capped.
        dropout_p: The probability of dropping a weight. Dropout changes neither edges nor denominators.
        scale: Multiplies q·k in the softmax. The default is 1/√D.
        gate_scale: Multiplies q·k in the gate and the penalty.
        gate_bias: Added in the gate. A number, or a tensor [] or [H] that gets a gradient.
        gates: "sample" draws the edges, "threshold" keeps those more likely than not, "open" keeps all.
        relative: The gate and the penalty see q·k less the largest that the query may read. A positive bias
            is then the margin within which a key keeps its edge, whatever the offset of the row.
        straight_through: Gives the gates a surrogate gradient. False gives the true derivative.
        normalize: The softmax runs over the "kept" edges, or over "all" allowed pairs.
        add_zero_attn: Adds 1 to the softmax's denominator.
        seed: Fixes the draws, on every back end. None takes a seed from torch's generator.
        penalty: False skips the logit penalty.
        return_edges: Also returns the edges.
        backend: "auto", or one of `available_backends()`.

    Returns:
        The named tuple (out, paths, logit_penalty, edges).
    """
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    settings = (
        is_causal, query_offset, dropout_p, scale, gate_scale, gates, straight_through, normalize,
        add_zero_attn, penalty, return_edges, window_size, enable_gqa, softcap, relative,
    )  # fmt: skip
    options = _check_once((q, k, v, paths, attn_mask, query_mask), settings, backend)
    if attn_mask is not None and attn_mask.ndim < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    device = q.device
    gate_bias = checks.check_gate_bias(gate_bias, q.shape[1], device, accumulation_dtype(q.dtype))
    if seed is not None:
        seed = checks.check_seed(seed, device)
    elif gates == "sample" or options.dropout_p > 0:
        seed = draw_seed(device)
    x = Operands(q, k, v, paths, gate_bias, attn_mask, query_mask, seed)
    return attend(backend, x if attn_mask is None else forbid_negligible(x, options), options)


def _check_once(tensors: tuple[Any, ...], settings: tuple[Any, ...], backend: str) -> Options:
    """The checks would take longer than a small call, and depend on nothing but this key."""
    if is_traced():
        return _check(tensors, Options(*settings), backend)
    try:
        kinds = [x if x is None else (x.shape, x.dtype, x.device, x.layout) for x in tensors]
        key = (*kinds, *settings, *map(type, settings), backend)
        options = _checked.get(key)
    except (AttributeError, RuntimeError, TypeError):  # No dense tensor, or no hashable setting.
        return _check(tensors, Options(*settings), backend)
    if options is None:
        if len(_checked) >= _MOST_REMEMBERED:
            _checked.clear()
        options = _checked[key] = _check(tensors, Options(*settings), backend)
    return options


def _check(tensors: tuple[Any, ...], given: Options, backend: str) -> Options:
    q, k, v, paths, attn_mask, query_mask = tensors
    checks.check_flags(
        is_causal=given.is_causal,
        enable_gqa=given.enable_gqa,
        straight_through=given.straight_through,
        add_zero_attn=given.add_zero_attn,
        penalty=given.penalty,
        relative=given.relative,
        return_edges=given.return_edges,
    )
    checks.check_operands(q, k, v, paths, query_mask, given.enable_gqa)
    if attn_mask is not None:
        checks.check_attn_mask(attn_mask, q, k)
    checks.check_choice("backend", backend, BACKENDS)
    checks.check_choice("gates", given.gates, checks.GATES)
    checks.check_choice("normalize", given.normalize, checks.NORMALIZATIONS)
    return given._replace(
        query_offset=checks.check_integer("query_offset", given.query_offset, 0),
        window_size=checks.check_window(given.window_size),
        softcap=checks.check_softcap(given.softcap),
        dropout_p=checks.check_number("dropout_p", given.dropout_p, 0, 1),
        scale=max(q.shape[3], 1) ** -0.5
        if given.scale is None
        else checks.check_number("scale", given.scale),
        gate_scale=checks.check_number("gate_scale", given.gate_scale),
        straight_through=given.straight_through and given.gates != "open",
        relative=given.relative and (given.penalty or given.gates != "open"),
    )


def _autocast(x: Tensor) -> Tensor:
    """Follows scaled_dot_product_attention, whose inputs autocast lowers."""
    if isinstance(x, Tensor) and not x.is_meta and x.dtype in (torch.float32, torch.bfloat16, torch.float16):
        device = x.device.type
        return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    return x

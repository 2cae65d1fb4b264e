"""The operator: checks a call and hands it to a back end."""

import torch
from torch import Tensor

from sparse_attn import _checks as checks
from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends import BACKENDS, attend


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
    dropout_p: float = 0.0,
    scale: float | None = None,
    gate_scale: float = 1.0,
    gate_bias: float | Tensor = 0.0,
    gates: str = "sample",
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
            scores, where -9984 or less forbids it.
        query_mask: Bool [B, Nq]. False forbids a whole row.
        is_causal: Allows only keys j <= i + query_offset. Combines with the masks.
        query_offset: The position of the first query, for key-value caches. It also shifts the draws.
        dropout_p: The probability of dropping a weight. Dropout changes neither edges nor denominators.
        scale: Multiplies q·k in the softmax. The default is 1/√D.
        gate_scale: Multiplies q·k in the gate and the penalty.
        gate_bias: Added in the gate. A number, or a tensor [] or [H] that gets a gradient.
        gates: "sample" draws the edges, "threshold" keeps those more likely than not, "open" keeps all.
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
    checks.check_operands(q, k, v, paths, query_mask)
    checks.check_choice("backend", backend, BACKENDS)
    checks.check_choice("gates", gates, checks.GATES)
    checks.check_choice("normalize", normalize, checks.NORMALIZATIONS)
    checks.check_flags(
        is_causal=is_causal,
        straight_through=straight_through,
        add_zero_attn=add_zero_attn,
        penalty=penalty,
        return_edges=return_edges,
    )
    options = Options(
        is_causal=is_causal,
        query_offset=checks.check_integer("query_offset", query_offset, 0),
        dropout_p=checks.check_number("dropout_p", dropout_p, 0, 1),
        scale=max(q.shape[3], 1) ** -0.5 if scale is None else checks.check_number("scale", scale),
        gate_scale=checks.check_number("gate_scale", gate_scale),
        gates=gates,
        straight_through=straight_through and gates != "open",
        normalize=normalize,
        add_zero_attn=add_zero_attn,
        penalty=penalty,
        return_edges=return_edges,
    )
    attn_mask = checks.check_attn_mask(attn_mask, q, k)
    gate_bias = checks.check_gate_bias(gate_bias, q.shape[1], q.device, accumulation_dtype(q.dtype))
    seed = checks.check_seed(seed, q.device)
    if seed is None and (gates == "sample" or options.dropout_p > 0):
        seed = draw_seed(q.device)
    return attend(backend, Operands(q, k, v, paths, gate_bias, attn_mask, query_mask, seed), options)


def draw_seed(device: torch.device) -> Tensor:
    """Draws outside the kernel: torch.compile would merge identical calls of an op that draws."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device)


def _autocast(x: Tensor) -> Tensor:
    """Follows scaled_dot_product_attention, whose inputs autocast lowers."""
    if isinstance(x, Tensor) and not x.is_meta and x.dtype in (torch.float32, torch.bfloat16, torch.float16):
        device = x.device.type
        return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    return x

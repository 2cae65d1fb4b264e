"""The mathematics of a tile of pairs: draws, scores, masks and gradients.

Nothing is contracted but what says `fma`, so all passes get the same bits.
"""

import math

import triton
import triton.language as tl

from sparse_attn.backends import masking, philox, reference
from sparse_attn.backends.triton.tiles import INTERPRETED, address

ROUNDS = tl.constexpr(philox.ROUNDS)
GATE_STREAM, DROPOUT_STREAM = tl.constexpr(philox.GATE_STREAM), tl.constexpr(philox.DROPOUT_STREAM)
FORBIDDING_MASK = tl.constexpr(masking.FORBIDDING_MASK)
LOG2E = tl.constexpr(math.log2(math.e))
KNEE = tl.constexpr(reference.PENALTY_KNEE * math.log2(math.e))
KNEE_SLOPE = tl.constexpr(2 * math.sinh(reference.PENALTY_KNEE) * math.log(2))


@triton.jit
def reciprocal(x):
    if INTERPRETED:
        return 1.0 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def below(x, limit):
    """The minimum, which passes on a NaN."""
    return tl.minimum(x, limit, tl.PropagateNan.ALL)


@triton.jit
def uniforms(seed, STREAM: tl.constexpr, at, positions, first_key, KEYS: tl.constexpr, ORDERED: tl.constexpr):
    """The draws of csrc/philox.h, as [rows, keys]. If ORDERED, the keys are in `key_order`."""
    ROWS: tl.constexpr = positions.shape[0]
    n, zeros = tl.arange(0, KEYS // 4), tl.zeros((ROWS, KEYS // 4), tl.uint32)
    index = (first_key // 4 + ((n & 3) * (KEYS // 16) + (n >> 2) if ORDERED else n)).to(tl.uint32) | STREAM
    a, b, c, d = tl.philox(
        seed, zeros + index[None, :], zeros + positions[:, None],
        zeros + at[1].to(tl.uint32), zeros + at[0].to(tl.uint32), ROUNDS,
    )  # fmt: skip
    words = tl.join(tl.join(a, c), tl.join(b, d))
    if ORDERED:
        words = words.reshape(ROWS, KEYS // 16, 4, 2, 2).permute(0, 1, 3, 2, 4)
    # The top 23 bits become a mantissa, which is cheaper than a conversion.
    return (words.reshape(ROWS, KEYS) >> 9 | 0x3F800000).to(tl.float32, bitcast=True) - (1 - 2.0**-24)


@triton.jit
def tanh(x):
    """As csrc/cpu/exp.h has it. The GPU's own instruction is only good to 11 bits."""
    square = x * x
    series = tl.fma(tl.fma(square, -0.00571703905, 0.0206505818), square, -0.0537434964)
    series = tl.fma(tl.fma(series, square, 0.133314913), square, -0.333332839)
    far = tl.fma(reciprocal(tl.exp2(tl.abs(x) * (2 * LOG2E)) + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) <= 0.625, tl.fma(series * square, x, x), tl.where(x < 0, -far, far))


@triton.jit
def scores_of(products, scale, softcap):
    """The scores without a mask, and their derivatives by the products."""
    if softcap is None:
        return products * scale, scale
    else:
        capped = tanh(products * (scale / softcap))
        return capped * softcap, tl.fma(-capped, capped, 1.0) * scale


@triton.jit
def score_pairs(
    products, scale, softcap, masks, at, first_row, rows, first_key, keys, sizes, lag, CAUSAL: tl.constexpr
):
    """The scores and slopes of a tile at an edge, and which pairs are allowed.

    `rows` and `keys` broadcast to the tile. `sizes` is (queries, keys, reach). `masks` is (attn_mask,
    query_mask, whether the rows share attn_mask). The view of attn_mask has a fifth field, its key stride.
    """
    attn_mask, query_mask = masks[0], masks[1]
    live = first_row + rows < sizes[0]
    if query_mask is not None:
        live &= tl.load(address(query_mask, at, first_row, rows), live, 0) != 0
    allowed = live & (first_key + keys < sizes[1])
    if CAUSAL:
        allowed &= first_key - first_row - sizes[2] + keys <= rows
    if lag is not None:
        allowed &= first_key - first_row - lag + keys >= rows
    scores, slopes = scores_of(products, scale, softcap)
    if attn_mask is not None:
        offset = tl.cast(first_key, tl.int64) * attn_mask[4]
        if masks[2]:  # As a padding mask does. Each key's value is then loaded once.
            values = tl.load(
                address(attn_mask, at, 0, 0) + offset + keys * attn_mask[4], first_key + keys < sizes[1], 0
            )
        else:
            values = tl.load(
                address(attn_mask, at, first_row, rows) + offset + keys * attn_mask[4], allowed, 0
            )
        if values.dtype.is_floating():
            allowed &= ~(values.to(tl.float32) <= FORBIDDING_MASK)
            scores += tl.where(allowed, values.to(tl.float32), 0.0)
        else:
            allowed &= values != 0
    return scores, slopes, allowed


@triton.jit
def odds_against(products, gate_scale, bias):
    """1 + e^-g, which is 1 / σ(g)."""
    return 1.0 + tl.exp2(tl.fma(products, gate_scale, bias) * -LOG2E)


@triton.jit
def shares_of(scores, shift, inverse):
    """w / Z. A dropped key may score far above the shift. At 2^80, its share counts as 1 all the same."""
    return tl.exp2(below((scores - shift) * LOG2E, 80.0)) * inverse


@triton.jit
def pair_gradients(
    products, kept, shares, value_dots, out_dots, path_grads, c, penalty_weight,
    KEPT: tl.constexpr, STRAIGHT_THROUGH: tl.constexpr,
):  # fmt: skip
    """The gradients of q·k, of the gate and of the score. `value_dots` is dout·v, after dropout."""
    slopes, gate_scale, bias = c
    if KEPT:
        edge_grads = shares * (value_dots - out_dots)
        grads, score_grads = tl.where(kept, edge_grads * slopes, 0.0), tl.where(kept, edge_grads, 0.0)
        edge_grads = tl.where(kept, edge_grads, edge_grads * reciprocal(1.0 + shares))
    else:
        score_grads = shares * (tl.where(kept, value_dots, 0.0) - out_dots)
        grads, edge_grads = score_grads * slopes, shares * value_dots
    gate_grads = tl.zeros_like(grads)
    if STRAIGHT_THROUGH:  # σ' is even, so this exponential never overflows.
        small = tl.exp2(tl.abs(tl.fma(products, gate_scale, bias)) * -LOG2E)
        large = reciprocal(1.0 + small)
        gate_grads = (edge_grads + path_grads) * (small * large * large)
        grads = tl.fma(gate_grads, gate_scale, grads)
    if penalty_weight is not None:
        rising = tl.exp2(tl.clamp(products * (gate_scale * LOG2E), -KNEE, KNEE))
        grads = tl.fma(rising - reciprocal(rising), penalty_weight * gate_scale, grads)
    return grads, gate_grads, score_grads

"""What forward and backward share: a tile's addresses, masks and draws.

A view is the tuple (pointer, batch stride, head stride, token stride). Its columns are contiguous. Offsets
to a tile take 64 bits, and those within it 32. `at` is the tuple (batch, head), in 64 bits.
"""

import triton
import triton.language as tl

from sparse_attn.backends import philox, reference

ROUNDS = tl.constexpr(philox.ROUNDS)
GATE_STREAM, DROPOUT_STREAM = tl.constexpr(philox.GATE_STREAM), tl.constexpr(philox.DROPOUT_STREAM)
FORBIDDING_MASK, PENALTY_KNEE = tl.constexpr(reference.FORBIDDING_MASK), tl.constexpr(reference.PENALTY_KNEE)
KNEE_SLOPE = tl.constexpr(485165195.40979027)  # e^20 - e^-20


@triton.jit
def key_order(KEYS: tl.constexpr):
    """The key in each column of a tile.

    A tensor core leaves columns 2t, 2t + 1, 2t + 8 and 2t + 9 in one thread. In this order they are four
    neighbouring keys, whose draws come from one counter, so that no draw moves between threads.
    """
    column = tl.arange(0, KEYS)
    return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2


@triton.jit
def address(view, at, first, tokens):
    """Of the first column of the rows `first + tokens`."""
    return (
        view[0] + (at[0] * view[1] + at[1] * view[2] + tl.cast(first, tl.int64) * view[3]) + tokens * view[3]
    )


@triton.jit
def _tile(view, at, first, tokens, count, columns, width):
    """The addresses of a tile, and which of them exist."""
    inside = (first + tokens < count)[:, None] & (columns < width)[None, :]
    return address(view, at, first, tokens)[:, None] + columns[None, :], inside


@triton.jit
def load_tile(view, at, first, tokens, count, columns, width):
    pointers, inside = _tile(view, at, first, tokens, count, columns, width)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(view, at, first, tokens, count, columns, width, values):
    pointers, inside = _tile(view, at, first, tokens, count, columns, width)
    tl.store(pointers, values, inside)


@triton.jit
def multiply(a, b, total, PRECISION: tl.constexpr):
    """total + a @ b, with `a` rounded to the type of `b`."""
    if PRECISION == "interpreted":  # The interpreter multiplies bfloat16 wrongly.
        return tl.dot(a.to(b.dtype).to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)


@triton.jit
def live_rows(query_mask, at, first, rows, queries):
    live = first + rows < queries
    if query_mask is not None:
        live &= tl.load(address(query_mask, at, first, rows), live, 0) != 0
    return live


@triton.jit
def score_pairs(
    products, scale, mask, at, first_row, rows, live, first_key, order, keys, reach, CAUSAL: tl.constexpr
):
    """Returns the scores, and which pairs are allowed. The mask's view has a fifth field, its key stride."""
    allowed = live[:, None] & (first_key + order < keys)[None, :]
    if CAUSAL:
        allowed &= (first_key - first_row - reach + order)[None, :] <= rows[:, None]
    scores = products * scale
    if mask is not None:
        starts = address(mask, at, first_row, rows) + tl.cast(first_key, tl.int64) * mask[4]
        values = tl.load(starts[:, None] + (order * mask[4])[None, :], allowed, 0)
        if values.dtype.is_floating():
            allowed &= ~(values.to(tl.float32) <= FORBIDDING_MASK)
            scores += tl.where(allowed, values.to(tl.float32), 0.0)
        else:
            allowed &= values != 0
    return scores, allowed


@triton.jit
def uniforms(seed, STREAM: tl.constexpr, at, positions, first_key, KEYS: tl.constexpr):
    """The draws of csrc/philox.h, in `key_order`."""
    ROWS: tl.constexpr = positions.shape[0]
    zeros = tl.zeros((ROWS, KEYS // 4), tl.uint32)
    index = (first_key // 4 + tl.arange(0, KEYS // 4)).to(tl.uint32) | STREAM
    counter = zeros + index[None, :], zeros + positions[:, None]
    a, b, c, d = tl.philox(
        seed, counter[0], counter[1], zeros + at[1].to(tl.uint32), zeros + at[0].to(tl.uint32), ROUNDS
    )
    words = tl.join(tl.join(a, c), tl.join(b, d)).reshape(ROWS, KEYS // 16, 4, 2, 2)
    return (words.permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS) >> 8 | 1).to(tl.float32) * 2.0**-24


@triton.jit
def below(x, limit):
    """The minimum, which passes on a NaN."""
    return tl.where(x > limit, limit, x)


@triton.jit
def decide(products, gate_scale, bias, seed, at, positions, first_key, GATES: tl.constexpr):
    """Returns which gates are open, and e^-g. Explicit fused operations give both passes the same bits."""
    gate = tl.fma(products, gate_scale, bias)
    down = tl.exp(below(-gate, 60.0))
    if (
        GATES == "sample"
    ):  # u < σ(g) is u · (1 + e^-g) < 1. A NaN keeps its edge, so that it reaches the output.
        draws = uniforms(seed, GATE_STREAM, at, positions, first_key, products.shape[1])
        opened = ~(tl.fma(draws, down, draws) >= 1)
    elif GATES == "threshold":
        opened = ~(gate <= 0)
    else:
        opened = tl.full(products.shape, 1, tl.int1)
    return opened, down

"""Where a tile lies, how it is loaded and multiplied, and how it is spread over the threads.

A view is the tuple (pointer, batch stride, head stride, token stride). Its columns are contiguous. Offsets
to a tile take 64 bits, and those within it 32. `at` is the tuple (batch, head), in 64 bits.

Query i may read key j if j - i <= reach (where CAUSAL), and j - i >= lag (unless that is None). A tile is
inner if that holds for all of its pairs, and otherwise it is at an edge. Triton compiles None as a constant,
so an option that is absent costs nothing.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def address(view, at, first, tokens):
    """Of the first column of the rows `first + tokens`."""
    return (
        view[0] + (at[0] * view[1] + at[1] * view[2] + tl.cast(first, tl.int64) * view[3]) + tokens * view[3]
    )


@triton.jit
def load_tile(
    view, at, first, tokens, count, DEPTH: tl.constexpr, WIDTH: tl.constexpr, CHECKED: tl.constexpr
):
    columns = tl.arange(0, WIDTH)[None, :]
    pointers = address(view, at, first, tokens)[:, None] + columns
    if CHECKED:
        return tl.load(pointers, (first + tokens < count)[:, None] & (columns < DEPTH), 0.0)
    elif DEPTH < WIDTH:
        return tl.load(pointers, columns < DEPTH, 0.0)
    else:
        return tl.load(pointers)


@triton.jit
def store_tile(view, at, first, tokens, count, DEPTH: tl.constexpr, values):
    columns = tl.arange(0, values.shape[1])[None, :]
    inside = (first + tokens < count)[:, None] & (columns < DEPTH)
    tl.store(address(view, at, first, tokens)[:, None] + columns, values, inside)


@triton.jit
def load_each(view, at, first, tokens, count, column, CHECKED: tl.constexpr):
    pointers = address(view, at, first, tokens) + column
    return tl.load(pointers, first + tokens < count, 0) if CHECKED else tl.load(pointers)


@triton.jit
def multiply(a, b, total, PRECISION: tl.constexpr):
    """total + a @ b, with `a` rounded to the type of `b`."""
    if INTERPRETED:  # The interpreter multiplies bfloat16 wrongly.
        return tl.dot(a.to(b.dtype).to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)


@triton.jit
def _halves(x):
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    high = tl.where(x == x, high, x)  # Rounding would carry a NaN's bits over into zero.
    return high, x - high


@triton.jit
def products_of(own, others, KEYS_FIRST: tl.constexpr, PRECISION: tl.constexpr):
    """q·k, as [rows, keys] or its transpose. Float32 takes three TF32 products, in one order for both."""
    if PRECISION != "tf32x3":
        return (
            multiply(others, own.T, None, PRECISION)
            if KEYS_FIRST
            else multiply(own, others.T, None, PRECISION)
        )
    else:
        q_high, q_low = _halves(own)
        k_high, k_low = _halves(others)
        if KEYS_FIRST:
            small = multiply(k_low, q_high.T, multiply(k_high, q_low.T, None, "tf32"), "tf32")
            return multiply(k_high, q_high.T, small, "tf32")
        else:
            small = multiply(q_high, k_low.T, multiply(q_low, k_high.T, None, "tf32"), "tf32")
            return multiply(q_high, k_high.T, small, "tf32")


@triton.jit
def laid_out(x, like):
    """x, at no cost, in the layout of `like`. Otherwise a sum that no product feeds needs shuffles."""
    if INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x, like], x.dtype, True, 1)


@triton.jit
def key_order(KEYS: tl.constexpr):
    """The key in each column of a tile.

    A tensor core leaves columns 8j + 2t and 8j + 2t + 1 in thread t. In this order they are KEYS / 4
    neighbouring keys, so that neither a draw nor a bit of the edges moves between threads.
    """
    column = tl.arange(0, KEYS)
    return (column >> 1 & 3) * (KEYS // 4) + (column >> 3) * 2 + (column & 1)


@triton.jit
def by_thread(x):
    """Sums [m, n] to [m, 4] without leaving a thread. The four are added once, after the loop."""
    return tl.sum(tl.sum(x.reshape(x.shape[0], x.shape[1] // 8, 4, 2), 3), 1)


@triton.jit
def only_read(values, allowed):
    """Zeroes the keys that no row may read. Padding may hold anything, and 0 times NaN is NaN.

    It masks the bits, since Triton 3.9 fails to compile a `where` here for Ampere.
    """
    BITS: tl.constexpr = tl.int32 if values.dtype == tl.float32 else tl.int16
    read = -tl.max(allowed.to(tl.int32), 0)
    return (values.to(BITS, bitcast=True) & read.to(BITS)[:, None]).to(values.dtype, bitcast=True)


@triton.jit
def finite(x):
    """Zeroes what a hidden token may hold. In a token that is read, it has made the products NaN already."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0).to(x.dtype)


@triton.jit
def key_tiles(
    first_row, keys, reach, lag,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr, ALL_EDGES: tl.constexpr,
):  # fmt: skip
    """For a tile of rows: where the keys that it sees start and end, and where its inner tiles do."""
    end = tl.minimum(first_row + ROWS + reach, keys) if CAUSAL else keys
    inner_end = (
        0 if ALL_EDGES else (tl.minimum(first_row + 1 + reach, keys) if CAUSAL else keys) // KEYS * KEYS
    )
    if lag is None:
        return 0, end, 0, inner_end
    else:
        start = tl.maximum(first_row + lag, 0) // KEYS * KEYS
        inner_end = tl.maximum(inner_end, start)
        inner_start = tl.cdiv(tl.maximum(first_row + ROWS - 1 + lag, 0), KEYS) * KEYS
        return start, end, tl.minimum(inner_start, inner_end), inner_end


@triton.jit
def past(place, inner_start, inner_end):
    """Lets one loop visit the tiles on both sides of the inner ones, by counting without those."""
    return tl.where(place < inner_start, place, place + (inner_end - inner_start))


@triton.jit
def key_head(at, GROUP: tl.constexpr):
    return at if GROUP == 1 else (at[0], (at[1].to(tl.int32) // GROUP).to(tl.int64))

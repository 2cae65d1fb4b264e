"""The small kernels before and after the main ones. Each does in one launch what would take torch several."""

import triton
import triton.language as tl

from sparse_attn.backends.triton.tiles import address, load_tile, store_tile

ROWS, ENTRIES, VALUES = tl.constexpr(32), tl.constexpr(32), tl.constexpr(1024)  # Of one program.


@triton.jit(do_not_specialize=["heads", "queries"])
def prepare(
    out, out_grad, out_dot, q_sums, heads, queries,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Finds each row's dout·out, and clears the sums to which backward adds."""
    tiles, rows = tl.cdiv(queries, ROWS), tl.arange(0, ROWS)
    problem, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    at = (problem // heads).to(tl.int64), (problem % heads).to(tl.int64)
    terms = load_tile(out, at, first, rows, queries, VALUE_DEPTH, WIDTH, True).to(tl.float32)
    terms *= load_tile(out_grad, at, first, rows, queries, VALUE_DEPTH, WIDTH, True)
    tl.store(address(out_dot, at, first, rows), tl.sum(terms, 1), first + rows < queries)
    if q_sums is not None:
        store_tile(q_sums, at, first, rows, queries, DEPTH, tl.zeros((ROWS, WIDTH), tl.float32))


@triton.jit(do_not_specialize=["batch", "heads", "paths_each", "penalties_each"])
def finish(
    paths_shares, paths, penalty_shares, penalty, pair_count, q_sums, q_grad,
    batch, heads, paths_each, penalties_each, q_size,
):  # fmt: skip
    """Adds up the heads' paths, takes the penalty's mean, and rounds q's gradient, each if it is given.

    These are plain pointers to dense memory. "Each" counts what one batch entry has.
    """
    program = tl.program_id(0).to(tl.int64)
    places = program * VALUES + tl.arange(0, VALUES)
    if paths_shares is not None:  # noqa: SIM102  (The first test is made by the compiler.)
        if program * VALUES < batch.to(tl.int64) * paths_each:
            entries, total = places // paths_each, tl.zeros((VALUES,), tl.float32)
            shares = paths_shares + places + entries * (heads - 1) * paths_each
            for _ in range(heads):
                total += tl.load(shares, entries < batch, 0.0)
                shares += paths_each
            tl.store(paths + places, total, entries < batch)
    if penalty_shares is not None:  # noqa: SIM102
        if program * ENTRIES < batch:
            _take_means(penalty_shares, penalty, pair_count, program * ENTRIES, batch, penalties_each)
    if q_sums is not None:
        tl.store(q_grad + places, tl.load(q_sums + places, places < q_size), places < q_size)


@triton.jit
def _take_means(shares, penalty, pair_count, first_entry, batch, each):
    """A share is a sum and its number of pairs."""
    entries, places = first_entry + tl.arange(0, ENTRIES), tl.arange(0, VALUES // ENTRIES)[None, :]
    sums = tl.zeros((ENTRIES, VALUES // ENTRIES), tl.float32)
    counts = sums
    for first in range(0, each, VALUES // ENTRIES):
        inside = (entries < batch)[:, None] & (first + places < each)
        pointers = shares + 2 * (entries[:, None] * each + first + places)
        sums += tl.load(pointers, inside, 0.0)
        counts += tl.load(pointers + 1, inside, 0.0)
    count = tl.maximum(tl.sum(counts, 1), 1.0)
    tl.store(pair_count + entries, count, entries < batch)
    tl.store(penalty + entries, tl.div_rn(tl.sum(sums, 1), count), entries < batch)

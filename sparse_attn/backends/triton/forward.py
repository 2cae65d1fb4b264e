"""A program takes a tile of queries through all keys, with an online softmax."""

import triton
import triton.language as tl

from sparse_attn.backends.triton.pairs import (
    DROPOUT_STREAM,
    GATE_STREAM,
    KNEE,
    KNEE_SLOPE,
    LOG2E,
    below,
    odds_against,
    reciprocal,
    score_pairs,
    scores_of,
    uniforms,
)
from sparse_attn.backends.triton.tiles import (
    address,
    by_thread,
    key_head,
    key_order,
    key_tiles,
    laid_out,
    load_each,
    load_tile,
    multiply,
    only_read,
    past,
    products_of,
    store_tile,
)

SIZES = ["heads", "queries", "keys", "path_columns", "reach", "lag", "query_offset", "key_offset"]


@triton.jit(do_not_specialize=SIZES)
def forward(
    q, k, v, paths, gate_bias, attn_mask, query_mask, seed,
    out, softmax, edges, paths_shares, penalty_shares,
    heads, queries, keys, path_columns, reach, lag, query_offset, key_offset,
    scale, gate_scale, fixed_bias, softcap, dropout_threshold, dropout_factor,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr, GATES: tl.constexpr,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, KEPT: tl.constexpr, ONE_PATH: tl.constexpr,
    EVEN: tl.constexpr, ALONE: tl.constexpr, HIDES: tl.constexpr, ZERO_KEY: tl.constexpr,
    ROWS_SHARE_MASK: tl.constexpr,
):  # fmt: skip
    """Without `out`, it finds the edges and nothing else.

    EVEN: no tile passes the end. ALONE: the keys are one tile. HIDES: a token may be in no allowed pair.
    `key_offset` is the position of the first key, where the keys are a slab of a longer call.
    """
    MASKED: tl.constexpr = attn_mask is not None or query_mask is not None
    tiles = tl.cdiv(queries, ROWS)
    problem = tl.program_id(0) // tiles
    at = (problem // heads).to(tl.int64), (problem % heads).to(tl.int64)
    key_at = key_head(at, GROUP)
    first_row = (tiles - 1 - tl.program_id(0) % tiles) * ROWS  # Under a causal mask, the longest go first.
    rows, order = tl.arange(0, ROWS), key_order(KEYS)
    inside = first_row + rows < queries
    positions = (first_row + rows).to(tl.uint32) + query_offset.to(tl.uint32)
    bias = fixed_bias if gate_bias is None else tl.load(address(gate_bias, at, 0, 0))
    if seed is not None:
        seed = tl.load(seed[0])
    own = load_tile(q, at, first_row, rows, queries, DEPTH, WIDTH, not EVEN)

    top = tl.full((ROWS,), 0.0 if ZERO_KEY else float("-inf"), tl.float32)
    total, reached = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, 4), tl.float32)
    denominator = reached + (0.25 if ZERO_KEY else 0.0)
    penalty, count = reached, reached
    start, end, inner_start, inner_end = key_tiles(
        first_row, keys, reach, lag, ROWS, KEYS, CAUSAL, MASKED or ALONE
    )
    SPLIT: tl.constexpr = lag is not None and not ALONE  # Whether edges lie on both sides.
    edge_start, edge_end = (start, end - (inner_end - inner_start)) if SPLIT else (inner_end, end)
    # First the inner tiles, which need no mask, and then those at the edge.
    for EDGE in tl.static_range(MASKED or ALONE, 1 + (MASKED or ALONE or CAUSAL or SPLIT or not EVEN)):
        for place in range(
            0 if ALONE else edge_start if EDGE else inner_start,
            KEYS if ALONE else edge_end if EDGE else inner_end,
            KEYS,
        ):
            first_key = past(place, inner_start, inner_end) if EDGE and SPLIT else place
            position = first_key if key_offset is None else first_key + key_offset
            others = load_tile(k, key_at, first_key, order, keys, DEPTH, WIDTH, EDGE and not EVEN)
            products = products_of(own, others, False, PRECISION)
            if EDGE:
                scores, _, allowed = score_pairs(
                    products, scale, softcap, (attn_mask, query_mask, ROWS_SHARE_MASK), at,
                    first_row, rows[:, None], first_key, order[None, :], (queries, keys, reach), lag, CAUSAL,
                )  # fmt: skip
            else:
                scores, _ = scores_of(products, scale, softcap)
                allowed = tl.full((ROWS, KEYS), 1, tl.int1)
            kept = allowed  # The negated comparisons keep the edge of a NaN, so that it reaches the output.
            if GATES == "sample":
                draws = uniforms(seed, GATE_STREAM, at, positions, position, KEYS, True)
                kept &= ~(draws * odds_against(products, gate_scale, bias) >= 1)
            elif GATES == "threshold":
                kept &= ~(tl.fma(products, gate_scale, bias) <= 0)
            if penalty_shares is not None:
                penalty += by_thread(tl.where(allowed, _penalty_terms(products * (gate_scale * LOG2E)), 0.0))
                if EDGE:
                    count += by_thread(laid_out(allowed.to(tl.float32), products))
            if edges is not None:
                _store_edges(edges, at, first_row, rows, inside, first_key, order, keys, kept)
            if ONE_PATH:  # Not on the tensor cores, which would round the counts.
                reaching = load_each(paths, at, first_key, order, keys, 0, EDGE and not EVEN)
                reached += by_thread(tl.where(kept, reaching[None, :], 0.0))
            elif paths is not None:
                for column in tl.range(0, path_columns, num_stages=1):
                    # No other program adds to these rows, so the order is fixed.
                    part = tl.where(
                        kept, load_each(paths, at, first_key, order, keys, column, True)[None, :], 0.0
                    )
                    targets = address(paths_shares, at, first_row, rows) + column
                    tl.atomic_add(targets, tl.sum(part, 1), inside, sem="relaxed")

            if out is not None:
                scores = tl.where(kept if KEPT else allowed, scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                shift = tl.where(new_top == float("-inf"), 0.0, new_top)
                weights = tl.exp2((scores - shift[:, None]) * LOG2E)
                shrink = tl.exp2((top - shift) * LOG2E)[:, None]
                top, denominator = new_top, denominator * shrink + by_thread(weights)
                if DROPOUT:
                    draws = uniforms(seed, DROPOUT_STREAM, at, positions, position, KEYS, True)
                    kept &= draws >= dropout_threshold
                if DROPOUT or not KEPT:
                    weights = tl.where(kept, weights, 0.0)
                values = load_tile(v, key_at, first_key, order, keys, VALUE_DEPTH, WIDTH, EDGE and not EVEN)
                if EDGE and HIDES:
                    values = only_read(values, allowed)
                total = multiply(weights, values, total * shrink, PRECISION)

    if out is not None:
        # An empty row has shift -infinity and inverse 1, which gives its dropped edges a share of 1.
        sums = tl.sum(denominator, 1)
        inverse = tl.div_rn(1.0, tl.where(sums == 0, 1.0, sums))
        store_tile(
            out, at, first_row, rows, queries, VALUE_DEPTH, total * (inverse * dropout_factor)[:, None]
        )
        tl.store(address(softmax, at, first_row, rows), top, inside)
        tl.store(address(softmax, at, first_row, rows) + 1, inverse, inside)
    if ONE_PATH:
        tl.store(address(paths_shares, at, first_row, rows), tl.sum(reached, 1), inside)
    if penalty_shares is not None:
        share = address(penalty_shares, at, first_row // ROWS, 0)
        pairs = tl.sum(count, 1) + (inner_end - inner_start)
        tl.store(share, tl.sum(tl.where(inside, tl.sum(penalty, 1), 0.0), 0))
        tl.store(share + 1, tl.sum(tl.where(inside, pairs, 0.0), 0))


@triton.jit
def _penalty_terms(logits):
    near = below(tl.abs(logits), KNEE)
    rising = tl.exp2(near)
    return tl.fma(tl.abs(logits) - near, KNEE_SLOPE, rising + reciprocal(rising))


@triton.jit
def _store_edges(edges, at, first_row, rows, inside, first_key, order, keys, kept):
    """`edges` views the packed words as pieces of KEYS / 4 bits, one for each thread, or as halves."""
    PIECE: tl.constexpr = kept.shape[1] // 4
    if PIECE >= 8:
        pieces = first_key // PIECE + tl.arange(0, 4)[None, :]
        bits = by_thread(tl.where(kept, (1 << order % PIECE)[None, :], 0)).to(edges[0].dtype.element_ty)
        tl.store(
            address(edges, at, first_row, rows)[:, None] + pieces,
            bits,
            inside[:, None] & (pieces * PIECE < keys),
        )
    else:
        bits = tl.sum(tl.where(kept, (1 << order)[None, :], 0), 1)
        tl.store(address(edges, at, first_row, rows) + first_key // 16, bits.to(tl.int16), inside)

"""A program takes a tile of queries through all keys, with an online softmax."""

import triton
import triton.language as tl

from sparse_attn.backends.triton.pairs import (
    DROPOUT_STREAM,
    KNEE_SLOPE,
    PENALTY_KNEE,
    address,
    below,
    decide,
    key_order,
    live_rows,
    load_tile,
    multiply,
    score_pairs,
    store_tile,
    uniforms,
)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "path_columns", "reach", "query_offset"])
def forward(
    q, k, v, paths, gate_bias, attn_mask, query_mask, seed,
    out, softmax, edges, paths_shares, penalty_shares,
    heads, queries, keys, path_columns, reach, query_offset,
    scale, gate_scale, dropout_threshold, dropout_factor,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr, GATES: tl.constexpr,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, KEPT: tl.constexpr, ONE_PATH: tl.constexpr,
    ZERO_KEY: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, ROWS)
    problem = (tl.program_id(0) // tiles).to(tl.int64)
    at = problem // heads, problem % heads
    first_row = (tiles - 1 - tl.program_id(0) % tiles) * ROWS  # Under a causal mask, the longest go first.
    rows, order, columns = tl.arange(0, ROWS), key_order(KEYS), tl.arange(0, WIDTH)
    inside, live = first_row + rows < queries, live_rows(query_mask, at, first_row, rows, queries)
    positions = (first_row + rows).to(tl.uint32) + query_offset.to(tl.uint32)
    bias = tl.load(address(gate_bias, at, 0, 0))
    if seed is not None:
        seed = tl.load(seed[0])
    own = load_tile(q, at, first_row, rows, queries, columns, DEPTH)

    top = tl.full((ROWS,), 0.0 if ZERO_KEY else float("-inf"), tl.float32)
    denominator = tl.full((ROWS,), 1.0 if ZERO_KEY else 0.0, tl.float32)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    path_total, penalty, count = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    limit = tl.minimum(first_row + ROWS + reach, keys) if CAUSAL else keys
    for first_key in range(0, limit, KEYS):
        others = load_tile(k, at, first_key, order, keys, columns, DEPTH)
        products = multiply(own, others.T, None, PRECISION)
        scores, allowed = score_pairs(
            products, scale, attn_mask, at, first_row, rows, live, first_key, order, keys, reach, CAUSAL
        )
        kept = allowed & decide(products, gate_scale, bias, seed, at, positions, first_key, GATES)[0]
        if penalty_shares is not None:
            penalty += tl.sum(tl.where(allowed, _penalty_terms(products * gate_scale), 0.0), 1)
            count += tl.sum(allowed.to(tl.float32), 1)
        if edges is not None:
            _store_edges(edges, at, first_row, rows, queries, first_key, order, keys, kept)
        if ONE_PATH:
            path_total += _reached(paths, 0, at, first_key, order, keys, kept)
        elif paths is not None:
            for column in tl.range(0, path_columns, num_stages=1):
                # No other program adds to these rows, so the order is fixed.
                part = _reached(paths, column, at, first_key, order, keys, kept)
                tl.atomic_add(
                    address(paths_shares, at, first_row, rows) + column, part, inside, sem="relaxed"
                )

        scores = tl.where(kept if KEPT else allowed, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        top, denominator = new_top, denominator * shrink + tl.sum(weights, 1)
        if DROPOUT:
            kept &= uniforms(seed, DROPOUT_STREAM, at, positions, first_key, KEYS) >= dropout_threshold
        if DROPOUT or not KEPT:
            weights = tl.where(kept, weights, 0.0)
        values = load_tile(v, at, first_key, order, keys, columns, VALUE_DEPTH)
        total = multiply(weights, values, total * shrink[:, None], PRECISION)

    # An empty row has shift -infinity and reciprocal 1, which gives its dropped edges r = 1.
    reciprocal = tl.div_rn(1.0, tl.where(denominator == 0, 1.0, denominator))
    store_tile(
        out,
        at,
        first_row,
        rows,
        queries,
        columns,
        VALUE_DEPTH,
        total * (reciprocal * dropout_factor)[:, None],
    )
    tl.store(address(softmax, at, first_row, rows), top, inside)
    tl.store(address(softmax, at, first_row, rows) + 1, reciprocal, inside)
    if ONE_PATH:
        tl.store(address(paths_shares, at, first_row, rows), path_total, inside)
    if penalty_shares is not None:
        tl.store(address(penalty_shares, at, first_row, rows), penalty, inside)
        tl.store(address(penalty_shares, at, first_row, rows) + 1, count, inside)


@triton.jit
def _reached(paths, column, at, first_key, order, keys, kept):
    """Not on the tensor cores, which would round the counts."""
    reaching = tl.load(address(paths, at, first_key, order) + column, first_key + order < keys, 0.0)
    return tl.sum(tl.where(kept, reaching[None, :], 0.0), 1)


@triton.jit
def _penalty_terms(logits):
    near = below(tl.abs(logits), PENALTY_KNEE)
    return tl.exp(near) + tl.exp(-near) + KNEE_SLOPE * (tl.abs(logits) - near)


@triton.jit
def _store_edges(edges, at, first_row, rows, queries, first_key, order, keys, kept):
    """`edges` views the packed words as halves of 16 bits."""
    bits = tl.where(kept, (1 << (order & 15))[None, :], 0).reshape(kept.shape[0], kept.shape[1] // 16, 16)
    halves = first_key // 16 + tl.arange(0, kept.shape[1] // 16)
    store_tile(edges, at, first_row, rows, queries, halves, tl.cdiv(keys, 16), tl.sum(bits, 2).to(tl.int16))

"""The gradients, from the edges that forward packed.

`by_keys` takes a tile of keys through all queries, and gives the gradients of k, v, paths and the bias. Where
the keys are one tile, it gives that of q too. Otherwise `by_queries` does, so that no two programs add to one
gradient and the results are repeatable, or `by_keys` adds to it atomically, which is faster.
"""

import triton
import triton.language as tl

from sparse_attn.backends.triton.forward import SIZES
from sparse_attn.backends.triton.pairs import (
    DROPOUT_STREAM,
    pair_gradients,
    score_pairs,
    scores_of,
    shares_of,
    uniforms,
)
from sparse_attn.backends.triton.tiles import (
    address,
    by_thread,
    finite,
    key_head,
    key_order,
    key_tiles,
    laid_out,
    load_each,
    load_tile,
    multiply,
    past,
    products_of,
    store_tile,
)


@triton.jit(do_not_specialize=SIZES)
def by_keys(
    q, k, v, paths, gate_bias, attn_mask, query_mask, seed,
    edges, softmax, out_dot, out_grad, paths_out_grad, penalty_grad, pair_count,
    q_grad, k_grad, v_grad, paths_grad_shares, gate_bias_shares, mask_grad,
    heads, queries, keys, path_columns, reach, lag, query_offset, key_offset,
    scale, gate_scale, fixed_bias, softcap, dropout_threshold, dropout_factor,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, KEPT: tl.constexpr, ONE_PATH: tl.constexpr,
    EVEN: tl.constexpr, ALONE: tl.constexpr, HIDES: tl.constexpr, STRAIGHT_THROUGH: tl.constexpr,
    ONE_ROW_TILE: tl.constexpr, ROWS_SHARE_MASK: tl.constexpr,
):  # fmt: skip
    """Tiles are [keys, queries], so that the products for k and v take them straight from the registers."""
    # Inner tiles need no mask even past the end: there q, k, v and every upstream gradient are loaded as 0.
    MASKED: tl.constexpr = attn_mask is not None or query_mask is not None or ALONE
    tiles = 1 if ALONE else tl.cdiv(keys, KEYS)
    problem, first_key = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    at = (problem // heads).to(tl.int64), (problem % heads).to(tl.int64)
    rows, order = tl.arange(0, ROWS), tl.arange(0, KEYS)
    present = first_key + order < keys
    position = first_key if key_offset is None else first_key + key_offset
    if DROPOUT:
        seed = tl.load(seed[0])
    penalty_weight = None
    if penalty_grad is not None:
        penalty_weight = tl.load(address(penalty_grad, at, 0, 0)) / tl.load(address(pair_count, at, 0, 0))
    bias = fixed_bias if gate_bias is None else tl.load(address(gate_bias, at, 0, 0))
    others = load_tile(k, key_head(at, GROUP), first_key, order, keys, DEPTH, WIDTH, not EVEN)
    values = load_tile(v, key_head(at, GROUP), first_key, order, keys, VALUE_DEPTH, WIDTH, not EVEN)
    finite_others = finite(others) if HIDES else others
    if ONE_PATH:
        reaching = load_each(paths, at, first_key, order, keys, 0, not EVEN)[:, None]
    k_total, v_total = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    path_total, bias_total = tl.zeros((KEYS, 4), tl.float32), tl.zeros((KEYS, 4), tl.float32)

    start = tl.maximum(first_key - reach, 0) // ROWS * ROWS if CAUSAL and not ALONE else 0
    inner = start if CAUSAL == 0 else tl.cdiv(tl.maximum(first_key + KEYS - 1 - reach, 0), ROWS) * ROWS
    if not EVEN:  # The last tile of keys is at the edge throughout.
        inner = tl.where(first_key + KEYS > keys, queries, inner)
    inner = ROWS if ONE_ROW_TILE else queries if MASKED else tl.minimum(inner, queries)
    SPLIT: tl.constexpr = lag is not None and not ALONE  # Whether edges lie on both sides.
    edge_end, inner_end = inner, queries
    if SPLIT:
        end = tl.maximum(tl.minimum(first_key + KEYS - lag, queries), 0)
        inner = tl.minimum(inner, end)
        inner_end = tl.maximum(tl.minimum(tl.maximum(first_key + 1 - lag, 0), end) // ROWS * ROWS, inner)
        edge_end = end - (inner_end - inner)
    for INNER in tl.static_range(EVEN and not (MASKED or CAUSAL or SPLIT), 2 - MASKED):
        for place in range(inner if INNER else start, inner_end if INNER else edge_end, ROWS):
            first_row = past(place, inner, inner_end) if SPLIT and not INNER else place
            own = load_tile(q, at, first_row, rows, queries, DEPTH, WIDTH, not EVEN)
            upstream = load_tile(out_grad, at, first_row, rows, queries, VALUE_DEPTH, WIDTH, not EVEN)
            products = products_of(own, others, True, PRECISION)
            if not INNER:
                scores, slopes, allowed = score_pairs(
                    products, scale, softcap, (attn_mask, query_mask, ROWS_SHARE_MASK), at,
                    first_row, rows[None, :], first_key, order[:, None], (queries, keys, reach), lag, CAUSAL,
                )  # fmt: skip
            else:
                scores, slopes = scores_of(products, scale, softcap)
                allowed = tl.full((KEYS, ROWS), 1, tl.int1)
            kept = allowed
            if edges is not None:
                kept = _edges_by_keys(edges, at, first_row, rows, queries, first_key, keys, KEYS, EVEN)
            shift = load_each(softmax, at, first_row, rows, queries, 0, not EVEN)[None, :]
            shares = shares_of(
                scores, shift, load_each(softmax, at, first_row, rows, queries, 1, not EVEN)[None, :]
            )
            weights = tl.where(kept, shares, 0.0)
            if DROPOUT:
                positions = (first_row + rows).to(tl.uint32) + query_offset.to(tl.uint32)
                alive = (
                    dropout_threshold
                    <= uniforms(seed, DROPOUT_STREAM, at, positions, position, KEYS, False).T
                )
                weights = tl.where(alive, weights * dropout_factor, 0.0)
            v_total = multiply(weights, upstream, v_total, PRECISION)
            value_dots = multiply(values, upstream.T, None, PRECISION)
            if ALONE:
                if HIDES:
                    value_dots = tl.where(allowed, value_dots, 0.0)
                out_dots = tl.sum(weights * value_dots, 0)[None, :]
            else:
                out_dots = load_each(out_dot, at, first_row, rows, queries, 0, not EVEN)[None, :]
            if DROPOUT:
                value_dots = tl.where(alive, value_dots * dropout_factor, 0.0)

            path_grads = tl.full((KEYS, ROWS), -0.0, tl.float32)
            if ONE_PATH:
                wanted = load_each(paths_out_grad, at, first_row, rows, queries, 0, not EVEN)[None, :]
                path_grads = wanted * reaching
                path_total += by_thread(laid_out(tl.where(kept, wanted, 0.0), products))
            elif paths_out_grad is not None:
                for column in tl.range(0, path_columns, num_stages=1):
                    asked = load_each(paths_out_grad, at, first_row, rows, queries, column, True)[None, :]
                    path_grads += asked * load_each(paths, at, first_key, order, keys, column, True)[:, None]
                    targets = address(paths_grad_shares, at, first_key, order) + column
                    tl.atomic_add(targets, tl.sum(tl.where(kept, asked, 0.0), 1), present, sem="relaxed")
            c = slopes, gate_scale, bias
            grads, gate_grads, score_grads = pair_gradients(
                products, kept, shares, value_dots, out_dots, path_grads,
                c, penalty_weight, KEPT, STRAIGHT_THROUGH,
            )  # fmt: skip
            if STRAIGHT_THROUGH and gate_bias_shares is not None:
                bias_total += by_thread(tl.where(allowed, gate_grads, 0.0))
            if mask_grad is not None:
                pairs = first_row, rows, first_key, order, present
                _add_to_mask(mask_grad, at, pairs, allowed, score_grads, ROWS_SHARE_MASK)
            grads = tl.where(allowed, grads, 0.0).to(own.dtype)
            k_total = multiply(grads, finite(own) if HIDES else own, k_total, PRECISION)
            if ALONE:
                q_total = multiply(grads.T, finite_others, None, PRECISION)
                store_tile(q_grad, at, first_row, rows, queries, DEPTH, q_total)
            elif q_grad is not None:
                columns = tl.arange(0, WIDTH)[None, :]
                sums = address(q_grad, at, first_row, rows)[:, None] + columns
                inside = (
                    None
                    if EVEN and DEPTH == WIDTH
                    else (first_row + rows < queries)[:, None] & (columns < DEPTH)
                )
                tl.atomic_add(sums, multiply(grads.T, finite_others, None, PRECISION), inside, sem="relaxed")

    store_tile(k_grad, at, first_key, order, keys, DEPTH, k_total)
    store_tile(v_grad, at, first_key, order, keys, VALUE_DEPTH, v_total)
    if gate_bias_shares is not None:
        tl.store(address(gate_bias_shares, at, first_key, order), tl.sum(bias_total, 1), present)
    if ONE_PATH:
        tl.store(address(paths_grad_shares, at, first_key, order), tl.sum(path_total, 1), present)


@triton.jit
def _add_to_mask(mask_grad, at, pairs, allowed, score_grads, ROWS_SHARE_MASK: tl.constexpr):
    """Along an axis over which the mask broadcasts, the view has stride 0, and the additions sum."""
    first_row, rows, first_key, order, present = pairs
    if ROWS_SHARE_MASK:
        sums = tl.sum(tl.where(allowed, score_grads, 0.0), 1)
        tl.atomic_add(address(mask_grad, at, 0, 0) + first_key + order, sums, present, sem="relaxed")
    else:
        targets = address(mask_grad, at, first_row, rows)[None, :] + (first_key + order)[:, None]
        tl.atomic_add(targets, score_grads, allowed, sem="relaxed")


@triton.jit
def _edges_by_keys(
    edges, at, first_row, rows, queries, first_key, keys, KEYS: tl.constexpr, EVEN: tl.constexpr
):
    """Each word is loaded once, and then spread over its keys."""
    BITS: tl.constexpr = min(KEYS, 32)
    places = first_key // 32 + tl.arange(0, KEYS // BITS)[:, None]
    pointers = address(edges, at, first_row, rows)[None, :] + places
    words = (
        tl.load(pointers)
        if EVEN
        else tl.load(pointers, (first_row + rows < queries)[None, :] & (places * 32 < keys), 0)
    )
    words = words[:, None, :].broadcast_to(KEYS // BITS, BITS, rows.shape[0]).reshape(KEYS, rows.shape[0])
    return words & (1 << (first_key + tl.arange(0, KEYS) & 31))[:, None] != 0


@triton.jit(do_not_specialize=SIZES)
def by_queries(
    q, k, v, paths, gate_bias, attn_mask, query_mask, seed,
    edges, softmax, out_dot, out_grad, paths_out_grad, penalty_grad, pair_count, q_grad,
    heads, queries, keys, path_columns, reach, lag, query_offset, key_offset,
    scale, gate_scale, fixed_bias, softcap, dropout_threshold, dropout_factor,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, KEPT: tl.constexpr, ONE_PATH: tl.constexpr,
    EVEN: tl.constexpr, HIDES: tl.constexpr, STRAIGHT_THROUGH: tl.constexpr, ADDS: tl.constexpr,
    ROWS_SHARE_MASK: tl.constexpr,
):  # fmt: skip
    """KEYS is at most 32, so that a row's edges lie in one word. ADDS: other slabs add to `q_grad` too."""
    MASKED: tl.constexpr = attn_mask is not None or query_mask is not None
    tiles = tl.cdiv(queries, ROWS)
    problem, first_row = tl.program_id(0) // tiles, (tiles - 1 - tl.program_id(0) % tiles) * ROWS
    at = (problem // heads).to(tl.int64), (problem % heads).to(tl.int64)
    rows, order = tl.arange(0, ROWS), key_order(KEYS)
    if DROPOUT:
        seed, positions = tl.load(seed[0]), (first_row + rows).to(tl.uint32) + query_offset.to(tl.uint32)
    penalty_weight = None
    if penalty_grad is not None:
        penalty_weight = tl.load(address(penalty_grad, at, 0, 0)) / tl.load(address(pair_count, at, 0, 0))
    bias = fixed_bias if gate_bias is None else tl.load(address(gate_bias, at, 0, 0))
    own = load_tile(q, at, first_row, rows, queries, DEPTH, WIDTH, not EVEN)
    upstream = load_tile(out_grad, at, first_row, rows, queries, VALUE_DEPTH, WIDTH, not EVEN)
    shift = load_each(softmax, at, first_row, rows, queries, 0, not EVEN)[:, None]
    inverse = load_each(softmax, at, first_row, rows, queries, 1, not EVEN)[:, None]
    out_dots = load_each(out_dot, at, first_row, rows, queries, 0, not EVEN)[:, None]
    if ONE_PATH:
        wanted = load_each(paths_out_grad, at, first_row, rows, queries, 0, not EVEN)[:, None]
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    start, end, inner_start, inner_end = key_tiles(first_row, keys, reach, lag, ROWS, KEYS, CAUSAL, MASKED)
    SPLIT: tl.constexpr = lag is not None  # Whether edges lie on both sides.
    edge_start, edge_end = (start, end - (inner_end - inner_start)) if SPLIT else (inner_end, end)
    for EDGE in tl.static_range(MASKED, 1 + (MASKED or CAUSAL or SPLIT or not EVEN)):
        for place in range(edge_start if EDGE else inner_start, edge_end if EDGE else inner_end, KEYS):
            first_key = past(place, inner_start, inner_end) if EDGE and SPLIT else place
            position = first_key if key_offset is None else first_key + key_offset
            others = load_tile(
                k, key_head(at, GROUP), first_key, order, keys, DEPTH, WIDTH, EDGE and not EVEN
            )
            values = load_tile(
                v, key_head(at, GROUP), first_key, order, keys, VALUE_DEPTH, WIDTH, EDGE and not EVEN
            )
            products = products_of(own, others, False, PRECISION)
            if EDGE:
                scores, slopes, allowed = score_pairs(
                    products, scale, softcap, (attn_mask, query_mask, ROWS_SHARE_MASK), at,
                    first_row, rows[:, None], first_key, order[None, :], (queries, keys, reach), lag, CAUSAL,
                )  # fmt: skip
            else:
                scores, slopes = scores_of(products, scale, softcap)
                allowed = tl.full((ROWS, KEYS), 1, tl.int1)
            kept = allowed
            if edges is not None:
                words = (
                    load_each(edges, at, first_row, rows, queries, first_key // 32, not EVEN)
                    >> first_key % 32
                )
                kept = words[:, None] & (1 << order)[None, :] != 0
            value_dots = multiply(upstream, values.T, None, PRECISION)
            if DROPOUT:
                alive = (
                    uniforms(seed, DROPOUT_STREAM, at, positions, position, KEYS, True) >= dropout_threshold
                )
                value_dots = tl.where(alive, value_dots * dropout_factor, 0.0)
            path_grads = tl.full((ROWS, KEYS), -0.0, tl.float32)
            if ONE_PATH:
                path_grads = (
                    wanted * load_each(paths, at, first_key, order, keys, 0, EDGE and not EVEN)[None, :]
                )
            elif paths_out_grad is not None:
                for column in tl.range(0, path_columns, num_stages=1):
                    asked = load_each(paths_out_grad, at, first_row, rows, queries, column, True)[:, None]
                    path_grads += asked * load_each(paths, at, first_key, order, keys, column, True)[None, :]
            c, shares = (slopes, gate_scale, bias), shares_of(scores, shift, inverse)
            grads = pair_gradients(
                products, kept, shares, value_dots, out_dots, path_grads,
                c, penalty_weight, KEPT, STRAIGHT_THROUGH,
            )[0]  # fmt: skip
            total = multiply(
                tl.where(allowed, grads, 0.0), finite(others) if HIDES else others, total, PRECISION
            )
    if ADDS:
        total += load_tile(q_grad, at, first_row, rows, queries, DEPTH, WIDTH, True)
    store_tile(q_grad, at, first_row, rows, queries, DEPTH, total)

"""Runs twice, and recomputes forward's edges each time.

With FOR_KEYS, a program takes a tile of keys through all queries, and gives the gradients of k, v and paths.
Without, it takes a tile of queries through all keys, and gives those of q and the bias. So no two programs
add to one gradient, and the results are repeatable.
"""

import triton
import triton.language as tl

from sparse_attn.backends.triton.pairs import (
    DROPOUT_STREAM,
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
def backward(
    q, k, v, paths, gate_bias, attn_mask, query_mask, seed,
    softmax, out_dot, out_grad, paths_out_grad, penalty_weight,
    q_grad, k_grad, v_grad, paths_grad_shares, gate_bias_shares,
    heads, queries, keys, path_columns, reach, query_offset,
    scale, gate_scale, dropout_threshold, dropout_factor,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr, GATES: tl.constexpr,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, KEPT: tl.constexpr, ONE_PATH: tl.constexpr,
    STRAIGHT_THROUGH: tl.constexpr, FOR_KEYS: tl.constexpr,
):  # fmt: skip
    DEEP: tl.constexpr = WIDTH * q[0].dtype.element_ty.primitive_bitwidth >= 4096
    tiles = tl.cdiv(keys, KEYS) if FOR_KEYS else tl.cdiv(queries, ROWS)
    problem, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    at = problem // heads, problem % heads
    rows, order, columns = tl.arange(0, ROWS), key_order(KEYS), tl.arange(0, WIDTH)
    bias = tl.load(address(gate_bias, at, 0, 0))
    if seed is not None:
        seed = tl.load(seed[0])
    if penalty_weight is not None:
        penalty_weight = tl.load(address(penalty_weight, at, 0, 0))
    if FOR_KEYS:
        first_key = tile * KEYS
        start, stop = tl.maximum(first_key - reach, 0) // ROWS * ROWS if CAUSAL else 0, queries
        others = load_tile(k, at, first_key, order, keys, columns, DEPTH)
        values = load_tile(v, at, first_key, order, keys, columns, VALUE_DEPTH)
        # Transposed, so that the depth fills the long side of a tensor core's product.
        k_total, v_total = tl.zeros((WIDTH, KEYS), tl.float32), tl.zeros((WIDTH, KEYS), tl.float32)
        path_total = tl.zeros((KEYS,), tl.float32)
    else:
        first_row = (tiles - 1 - tile) * ROWS
        start, stop = 0, tl.minimum(first_row + ROWS + reach, keys) if CAUSAL else keys
        own = load_tile(q, at, first_row, rows, queries, columns, DEPTH)
        upstream = load_tile(out_grad, at, first_row, rows, queries, columns, VALUE_DEPTH)
        q_total, bias_total = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)

    # Addresses that are hoisted out of the loop cost more registers than there are.
    for first in tl.range(start, stop, ROWS if FOR_KEYS else KEYS, disable_licm=True):
        if FOR_KEYS:
            first_row = first
            own = load_tile(q, at, first_row, rows, queries, columns, DEPTH)
            upstream = load_tile(out_grad, at, first_row, rows, queries, columns, VALUE_DEPTH)
        else:
            first_key = first
            others = load_tile(k, at, first_key, order, keys, columns, DEPTH)
            values = load_tile(v, at, first_key, order, keys, columns, VALUE_DEPTH)
        inside, present = first_row + rows < queries, first_key + order < keys
        live = live_rows(query_mask, at, first_row, rows, queries)
        positions = (first_row + rows).to(tl.uint32) + query_offset.to(tl.uint32)
        pairs = at, first_row, rows, queries, first_key, order, keys
        if DEEP:
            products = _in_slices(q, k, pairs, DEPTH, PRECISION)
        else:
            products = multiply(own, others.T, None, PRECISION)
        scores, allowed = score_pairs(
            products, scale, attn_mask, at, first_row, rows, live, first_key, order, keys, reach, CAUSAL
        )
        opened, down = decide(products, gate_scale, bias, seed, at, positions, first_key, GATES)
        kept = allowed & opened

        shift = tl.load(address(softmax, at, first_row, rows), inside, 0.0)
        reciprocal = tl.load(address(softmax, at, first_row, rows) + 1, inside, 0.0)
        # A dropped key may score far above the shift. At e^60, its r is 1 all the same.
        shares = tl.exp(below(scores - shift[:, None], 60.0)) * reciprocal[:, None]
        weights = tl.where(kept, shares, 0.0)
        if DEEP:
            value_dots = _in_slices(out_grad, v, pairs, VALUE_DEPTH, PRECISION)
        else:
            value_dots = multiply(upstream, values.T, None, PRECISION)
        if DROPOUT:
            alive = uniforms(seed, DROPOUT_STREAM, at, positions, first_key, KEYS) >= dropout_threshold
            weights = tl.where(alive, weights * dropout_factor, 0.0)
            value_dots = tl.where(alive, value_dots * dropout_factor, 0.0)
        if FOR_KEYS:
            v_total = multiply(upstream.T, weights.to(own.dtype), v_total, PRECISION)

        out_dots = tl.load(address(out_dot, at, first_row, rows), inside, 0.0)[:, None]
        if KEPT:
            grads = tl.where(kept, shares, 0.0) * (value_dots - out_dots) * scale
            edge_grads = shares / tl.where(kept, 1.0, 1.0 + shares) * (value_dots - out_dots)
        else:
            grads = shares * (tl.where(kept, value_dots, 0.0) - out_dots) * scale
            edge_grads = shares * value_dots

        if paths_out_grad is not None:
            for column in tl.range(0, 1 if ONE_PATH else path_columns, num_stages=1, disable_licm=True):
                wanted = tl.load(address(paths_out_grad, at, first_row, rows) + column, inside, 0.0)[:, None]
                reaching = tl.load(address(paths, at, first_key, order) + column, present, 0.0)
                edge_grads += wanted * reaching[None, :]
                if FOR_KEYS and ONE_PATH:
                    path_total += tl.sum(tl.where(kept, wanted, 0.0), 0)
                elif FOR_KEYS:
                    targets = address(paths_grad_shares, at, first_key, order) + column
                    tl.atomic_add(targets, tl.sum(tl.where(kept, wanted, 0.0), 0), present, sem="relaxed")

        if STRAIGHT_THROUGH:
            probability = 1.0 / (1.0 + down)
            gate_grads = tl.where(allowed, edge_grads * (down * probability * probability), 0.0)
            grads += gate_grads * gate_scale
            if not FOR_KEYS:
                bias_total += tl.sum(gate_grads, 1)
        if penalty_weight is not None:
            near = tl.clamp(products * gate_scale, -PENALTY_KNEE, PENALTY_KNEE)
            grads += penalty_weight * gate_scale * (tl.exp(near) - tl.exp(-near))
        rounded = tl.where(allowed, grads, 0.0).to(own.dtype)
        if FOR_KEYS:
            k_total = multiply(own.T, rounded, k_total, PRECISION)
        else:
            q_total = multiply(rounded, others, q_total, PRECISION)

    if FOR_KEYS:
        store_tile(k_grad, at, first_key, order, keys, columns, DEPTH, k_total.T)
        store_tile(v_grad, at, first_key, order, keys, columns, VALUE_DEPTH, v_total.T)
        if ONE_PATH:
            tl.store(address(paths_grad_shares, at, first_key, order), path_total, first_key + order < keys)
    else:
        store_tile(q_grad, at, first_row, rows, queries, columns, DEPTH, q_total)
        tl.store(address(gate_bias_shares, at, first_row, rows), bias_total, first_row + rows < queries)


@triton.jit
def _in_slices(by_row, by_key, pairs, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """The products of deep rows, which would not fit the registers whole. The sums keep their order."""
    at, first_row, rows, queries, first_key, order, keys = pairs
    total = tl.zeros((rows.shape[0], order.shape[0]), tl.float32)
    for first in tl.range(0, DEPTH, 32, num_stages=1, disable_licm=True):
        columns = first + tl.arange(0, 32)
        left = load_tile(by_row, at, first_row, rows, queries, columns, DEPTH)
        right = load_tile(by_key, at, first_key, order, keys, columns, DEPTH)
        total = multiply(left, right.T, total, PRECISION)
    return total

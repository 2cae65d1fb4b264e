"""Turns a call into launches of the Triton kernels."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sparse_attn._call import Options
from sparse_attn.backends import gpu
from sparse_attn.backends.gpu import Call, Sizes, Tensors
from sparse_attn.backends.results import KEYS_PER_WORD
from sparse_attn.backends.triton import backward as backward_kernels
from sparse_attn.backends.triton import forward as forward_kernel
from sparse_attn.backends.triton import sums, tuning
from sparse_attn.backends.triton.tuning import Tiles, Tiling

Arguments = dict[str, Any]

_PIECES = {
    32: torch.int8,
    128: torch.int32,
}  # By a tile's keys: the part of a row's edges that a thread holds.
_MOST_STRIDE = 2**22  # Keeps the offsets within a tile in 32 bits.
_INPUTS = ("q", "k", "v", "paths", "gate_bias", "attn_mask", "query_mask", "seed")
_FORWARD = (*_INPUTS, "out", "softmax", "edges", "paths_shares", "penalty_shares")
_BACKWARD = (
    *_INPUTS,
    "edges",
    "softmax",
    "out_dot",
    "out_grad",
    "paths_out_grad",
    "penalty_grad",
    "pair_count",
)
_BY_KEYS = ("k_grad", "v_grad", "paths_grad_shares", "gate_bias_shares", "mask_grad")
_NOTHING_TO_FINISH = dict.fromkeys(
    ["paths_shares", "paths", "penalty_shares", "penalty", "pair_count", "q_sums", "q_grad"]
)


class _Part(NamedTuple):
    """A call, or a slab of its keys with the queries that see them."""

    tensors: Tensors
    arguments: Arguments  # Those that all main kernels take, besides tensors.


def forward(call: Call) -> None:
    tiling, (tensors, arguments) = _prepare(call, "paths_out")
    (batch, heads, _, queries, keys, *_), tiles = call.sizes, tiling.forward
    if "paths_out" in tensors:
        tensors["paths_shares"] = _shares(tensors["paths_out"], heads)
    if "penalty" in tensors:
        tensors["penalty_shares"] = tensors["penalty"].new_empty(batch, heads, _count(queries, tiles.ROWS), 2)
    _run_forward(_Part(tensors, arguments), call.options, tiles, keys <= tiles.KEYS)
    last = _paths_to_add(tensors.get("paths_shares"), tensors.get("paths_out"))
    if "penalty" in tensors:
        last |= {name: tensors[name] for name in ("penalty_shares", "penalty", "pair_count")}
    _finish(last, batch, heads)


def _run_forward(part: _Part, options: Options, tiles: Tiles, alone: bool) -> None:
    tensors, arguments = part
    views = _views(tensors, _FORWARD)
    if "edges" in tensors:
        if not alone and (arguments["CAUSAL"] or arguments["lag"] is not None):
            tensors["edges"].zero_()  # The kernel skips the tiles outside the band.
        views["edges"] = _view("edges", tensors["edges"].view(_PIECES.get(tiles.KEYS, torch.int16)))
    constants = {"GATES": options.gates, "ZERO_KEY": options.add_zero_attn, "ALONE": alone}
    grid = _grid(tensors["q"], arguments["queries"], tiles.ROWS)
    forward_kernel.forward[grid](**views, **arguments, **_fitted(tiles, arguments), **constants)


def backward(call: Call) -> None:
    tiling, (tensors, arguments) = _prepare(call, "paths_grad")
    (batch, heads, _, queries, keys, *_), options = call.sizes, call.options
    slabs = "edges" not in tensors and options.gates != "open"
    alone, repeatable = (
        keys <= tiling.by_keys.KEYS and not slabs,
        torch.are_deterministic_algorithms_enabled(),
    )
    _provide_shares(tensors, call.sizes, repeatable)
    q_grad, adds = tensors["q_grad"], not alone and (slabs or not repeatable)
    if adds and q_grad.dtype != torch.float32:
        tensors["q_grad"] = torch.empty_like(q_grad, dtype=torch.float32)
    if not alone:
        tensors["out_dot"] = tensors["softmax"].new_empty(batch, heads, queries, 1)
        sums.prepare[_grid(q_grad, queries, sums.ROWS.value)](
            **_views(tensors, ("out", "out_grad", "out_dot")),
            q_sums=_view("q_grad", tensors["q_grad"]) if adds else None,
            **{name: arguments[name] for name in ("heads", "queries", "DEPTH", "VALUE_DEPTH", "WIDTH")},
            enable_fp_fusion=False,
        )
    whole = _Part(tensors, arguments)
    for part in _slabs(whole, options, tiling.forward) if slabs else [whole]:
        _run_backward(part, options, tiling, alone, repeatable and not alone, adds)
    _add_up_shares(tensors, call.tensors)
    last = _paths_to_add(tensors.get("paths_grad_shares"), tensors.get("paths_grad"))
    if tensors["q_grad"] is not q_grad:
        last |= {"q_sums": tensors["q_grad"], "q_grad": q_grad}
    _finish(last, batch, heads)


def _run_backward(
    part: _Part, options: Options, tiling: Tiling, alone: bool, apart: bool, adds: bool
) -> None:
    """`apart` gives the gradient of q a kernel of its own."""
    (tensors, arguments), (_, by_keys, by_queries) = part, tiling
    q, queries, q_grad = tensors["q"], arguments["queries"], _view("q_grad", tensors["q_grad"])
    common = arguments | _views(tensors, _BACKWARD) | {"STRAIGHT_THROUGH": options.straight_through}
    if apart:
        launch = backward_kernels.by_queries[_grid(q, queries, by_queries.ROWS)]
        launch(**common, **_fitted(by_queries, arguments), q_grad=q_grad, ADDS=adds)
    backward_kernels.by_keys[_grid(q, arguments["keys"], by_keys.KEYS)](
        **common,
        **_views(tensors, _BY_KEYS),
        **_fitted(by_keys, arguments),
        q_grad=None if apart else q_grad,
        ALONE=alone,
        ONE_ROW_TILE=alone and queries <= by_keys.ROWS,
    )


def _slabs(whole: _Part, options: Options, tiles: Tiles) -> Iterator[_Part]:
    """Forward's own code gives forward's own edges, a slab of keys at a time, so that memory stays linear."""
    queries, keys, reach, lag = (whole.arguments[name] for name in ("queries", "keys", "reach", "lag"))
    for first_key in range(0, keys, gpu.KEYS_PER_SLAB):
        count = min(gpu.KEYS_PER_SLAB, keys - first_key)
        first_row = max(first_key - reach, 0)
        end = queries if lag is None else min(max(first_key + count - lag, 0), queries)
        spans = {"Q": slice(first_row, end), "K": slice(first_key, first_key + count)}
        tensors = {name: _cut(name, tensor, spans) for name, tensor in whole.tensors.items()}
        if first_row >= end:  # No query sees these keys.
            for name in tensors.keys() & _BY_KEYS:
                tensors[name].zero_()
            continue
        arguments = whole.arguments | {
            "queries": end - first_row,
            "keys": count,
            "reach": reach + first_row - first_key,
            "lag": None if lag is None else lag + first_row - first_key,
            "query_offset": options.query_offset + first_row,
            "key_offset": first_key,
        }
        shape = *tensors["q"].shape[:3], _count(count, KEYS_PER_WORD)
        tensors["edges"] = tensors["q"].new_empty(shape, dtype=torch.int32)
        read = {name: tensors[name] for name in (*_INPUTS, "edges") if name in tensors and name != "paths"}
        _run_forward(_Part(read, arguments | {"ONE_PATH": False}), options, tiles, alone=False)
        yield _Part(tensors, arguments)


def _cut(name: str, tensor: Tensor, spans: dict[str, slice]) -> Tensor:
    axes = zip(gpu.AXES[name].replace(".", ""), tensor.shape, strict=False)
    return tensor[tuple(spans.get(axis, slice(None)) if size > 1 else slice(None) for axis, size in axes)]


def _provide_shares(tensors: Tensors, sizes: Sizes, repeatable: bool) -> None:
    """Where several programs add to one gradient, each writes a share of its own."""
    new = tensors["softmax"].new_empty
    if "paths_grad" in tensors:
        tensors["paths_grad_shares"] = _shares(tensors["paths_grad"], sizes.heads)
    if "gate_bias_grad" in tensors:
        tensors["gate_bias_shares"] = new(sizes.batch, sizes.heads, sizes.keys, 1)
    if sizes.key_heads < sizes.heads:
        for name in ("k_grad", "v_grad"):
            tensors[name] = new(sizes.batch, sizes.heads, *tensors[name].shape[2:])
    if "mask_grad" in tensors:
        if tensors["mask_grad"].shape[3] != sizes.keys:
            raise ValueError("the gradient of attn_mask needs a column for each key")
        if repeatable and tensors["mask_grad"].shape[:2] != sizes[:2]:
            tensors["mask_grad"] = new(*sizes[:2], *tensors["mask_grad"].shape[2:])
        tensors["mask_grad"].zero_()


def _add_up_shares(shares: Tensors, totals: Tensors) -> None:
    if "gate_bias_grad" in totals:
        torch.sum(shares["gate_bias_shares"], (0, 2, 3), out=totals["gate_bias_grad"])
    for name in ("k_grad", "v_grad"):
        if shares[name] is not totals[name]:
            totals[name].copy_(shares[name].unflatten(1, (totals[name].shape[1], -1)).sum(2))
    if shares.get("mask_grad") is not totals.get("mask_grad"):
        totals["mask_grad"].copy_(shares["mask_grad"].sum_to_size(totals["mask_grad"].shape))


def _shares(total: Tensor, heads: int) -> Tensor:
    """From [B, N, R] to [B, H, N, R]. A single head writes the total itself."""
    batch, tokens, columns = total.shape
    shares = total.unsqueeze(1) if heads == 1 else total.new_empty(batch, heads, tokens, columns)
    return shares.zero_() if columns > 1 else shares  # Then the kernel adds to them.


def _paths_to_add(shares: Tensor | None, total: Tensor | None) -> Arguments:
    return {} if shares is None or shares.shape[1] == 1 else {"paths_shares": shares, "paths": total}


def _finish(given: Arguments, batch: int, heads: int) -> None:
    if not given:
        return
    paths, penalties, q_size = (
        given[name].numel() if name in given else 0 for name in ("paths", "penalty_shares", "q_grad")
    )
    programs = max(_count(max(paths, q_size), sums.VALUES.value), _count(batch, sums.ENTRIES.value))
    sizes = {"paths_each": paths // batch, "penalties_each": penalties // (2 * batch), "q_size": q_size}
    sums.finish[(programs,)](
        **_NOTHING_TO_FINISH | given, batch=batch, heads=heads, **sizes, enable_fp_fusion=False
    )


def _count(items: int, each: int) -> int:
    return -(-items // each)


def _grid(q: Tensor, tokens: int, tile: int) -> tuple[int]:
    """One axis, since the others end at 65,535."""
    return (q.shape[0] * q.shape[1] * _count(tokens, tile),)


def _fitted(tiles: Tiles, arguments: Arguments) -> Arguments:
    even = arguments["queries"] % tiles.ROWS == 0 and arguments["keys"] % tiles.KEYS == 0
    return tiles._asdict() | {"EVEN": even}


def _prepare(call: Call, paths: str) -> tuple[Tiling, _Part]:
    """`paths` names this pass's result for the paths. An input is copied if its layout does not suit."""
    tensors, q = dict(call.tensors), call.tensors["q"]
    for name, (*_, token_stride, column_stride) in call.strides.items():
        scattered = column_stride != 1 and name != "attn_mask" and gpu.AXES[name][3] != "."
        if (scattered and tensors[name].shape[-1] > 1) or max(token_stride, column_stride) > _MOST_STRIDE:
            tensors[name] = tensors[name].contiguous()
    sizes = call.sizes if paths in tensors else call.sizes._replace(columns=0)
    masked, capability = "attn_mask" in tensors or "query_mask" in tensors, gpu.capability(q.device.index)
    tiling, arguments = _plan(call.kernel, capability, q.dtype, sizes, call.options, masked)
    shared = "attn_mask" in tensors and tensors["attn_mask"].shape[2] == 1
    return tiling, _Part(tensors, arguments | {"fixed_bias": call.fixed_bias, "ROWS_SHARE_MASK": shared})


@functools.lru_cache(1024)
def _plan(
    kernel: str, capability: tuple[int, int], dtype: torch.dtype, sizes: Sizes, options: Options, masked: bool
) -> tuple[Tiling, Arguments]:
    _, heads, key_heads, queries, keys, depth, value_depth, columns = sizes
    widest = max(heads * max(depth, value_depth), columns, keys if masked else 0)
    if max(queries, keys) > 2**29 or widest > _MOST_STRIDE:
        raise ValueError(
            'backend="triton" takes at most 2^29 tokens, 2^22 masked keys, and 2^22 columns over all heads'
        )
    width, half = max(16, triton.next_power_of_2(max(depth, value_depth))), dtype != torch.float32
    least, most = options.band()
    reach = keys if most is None else min(most, keys)
    lag = None if least is None else min(max(least, -queries), keys)
    threshold, factor = gpu.dropout_constants(options)
    return tuning.choose(capability, half, width, keys), {
        "heads": heads,
        "queries": queries,
        "keys": keys,
        "path_columns": columns,
        "reach": reach,
        "lag": lag,
        "query_offset": options.query_offset,
        "key_offset": None,
        "scale": options.scale,
        "gate_scale": options.gate_scale,
        "softcap": options.softcap or None,
        "dropout_threshold": threshold,
        "dropout_factor": factor,
        "DEPTH": depth,
        "VALUE_DEPTH": value_depth,
        "WIDTH": width,
        "GROUP": heads // key_heads,
        "PRECISION": "ieee" if half or width > 128 else "tf32" if kernel == "triton-tf32" else "tf32x3",
        "CAUSAL": most is not None,
        "DROPOUT": threshold > 0,
        "KEPT": options.normalize == "kept",
        "ONE_PATH": columns == 1,
        "HIDES": masked or queries + reach < keys or (lag is not None and lag > min(keys - queries, 0)),
        "enable_fp_fusion": False,
    }


def _views(tensors: Tensors, names: Iterable[str]) -> Arguments:
    return {name: _view(name, tensors[name]) if name in tensors else None for name in names}


def _view(name: str, tensor: Tensor) -> tuple[Any, ...]:
    strides = gpu.four_strides(name, tensor.shape, tensor.stride())
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    return (tensor, *strides) if name == "attn_mask" else (tensor, *strides[:3])

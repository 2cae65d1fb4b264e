"""Packs a call as csrc/cuda/call.h defines it, and launches it on the current stream."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from sparse_attn._call import Options
from sparse_attn.backends import gpu
from sparse_attn.backends.cuda import library
from sparse_attn.backends.gpu import Call, Layout, Sizes

_TENSORS = (
    *("q", "k", "v", "paths", "gate_bias", "attn_mask", "query_mask", "seed"),
    *("out", "softmax", "edges", "paths_out", "penalty", "pair_count"),
    *("out_grad", "paths_out_grad", "penalty_grad", "q_grad", "k_grad", "v_grad", "paths_grad"),
    *("paths_shares", "row_shares"),
)
_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64)
_GATES = ("sample", "threshold", "open")
_CALL = struct.Struct("14q5d" + "Q5q" * len(_TENSORS))
_BIAS = 18  # The place of the last number. The tensors follow, with six fields each.
_PLACES = {name: _BIAS + 1 + 6 * n for n, name in enumerate(_TENSORS)}


def forward(call: Call) -> None:
    _launch(call, call.tensors.get("paths_out"), "penalty" in call.tensors, is_backward=False)


def backward(call: Call) -> None:
    if call.options.gates != "open" and "edges" not in call.tensors:
        raise ValueError("the CUDA kernel's backward needs the edges that forward kept")
    bias_grad = call.tensors.get("gate_bias_grad")
    shares = _launch(call, call.tensors.get("paths_grad"), bias_grad is not None, is_backward=True)
    if shares is not None:
        torch.sum(shares[..., 0], (0, 2), out=bias_grad)


def _launch(call: Call, paths: Tensor | None, sums_rows: bool, is_backward: bool) -> Tensor | None:
    """Returns the rows' shares, if it `sums_rows`."""
    if library.entry is None and (problem := library.problem()):
        raise RuntimeError(f'backend="cuda" is unavailable: {problem}')
    tensors, (batch, heads, _, queries, *_) = call.tensors, call.sizes
    fields = list(_template(call.layout, call.sizes, call.options))
    fields[_BIAS] = call.fixed_bias
    for name, tensor in tensors.items():
        if name in _PLACES:
            fields[_PLACES[name]] = tensor.data_ptr()
    new, row_shares = tensors["softmax"].new_empty, None
    if paths is not None and heads > 1:
        paths_shares = new((batch, heads, *paths.shape[1:]))
        _put(fields, "paths_shares", paths_shares)
    if sums_rows:
        _put(fields, "row_shares", row_shares := new((batch, heads, queries, 2)))
    device = call.layout[0][4].index
    stream = 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
    if error := library.entry(_CALL.pack(*fields), _CALL.size, is_backward, device or 0, stream):
        raise RuntimeError(f"The CUDA kernel of sparse_attn failed: {error.decode()}")
    return row_shares


def _put(fields: list[Any], name: str, shares: Tensor) -> None:
    fields[_PLACES[name] : _PLACES[name] + 5] = shares.data_ptr(), *shares.stride()


@functools.lru_cache(1024)
def _template(layout: Layout, sizes: Sizes, o: Options) -> tuple[float, ...]:
    """The fields of a call, but for its addresses, its shares and its bias."""
    described = {
        name: (0, *gpu.four_strides(name, shape, strides), _TYPES.index(dtype))
        for name, shape, strides, dtype, _ in layout
    }
    if sizes.key_heads != sizes.heads or o.softcap or o.window_size != (-1, -1) or "mask_grad" in described:
        raise ValueError("the CUDA kernel has no grouped queries, window, soft cap or gradient for a mask")
    return (
        *(
            sizes.batch,
            sizes.heads,
            sizes.queries,
            sizes.keys,
            sizes.depth,
            sizes.value_depth,
            sizes.columns,
            1,
        ),
        *(o.is_causal, o.query_offset, _GATES.index(o.gates), o.straight_through, o.normalize == "kept"),
        *(o.add_zero_attn, o.scale, o.gate_scale, *gpu.dropout_constants(o), 0.0),
        *(field for name in _TENSORS for field in described.get(name, (0,) * 6)),
    )

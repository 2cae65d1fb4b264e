"""Packs a call as csrc/cuda/call.h defines it, and launches it on the current stream."""

import struct

import torch
from torch import Tensor

from sparse_attn._call import Options
from sparse_attn.backends.cuda import library
from sparse_attn.backends.gpu import Tensors, dropout_constants

_TENSORS = (
    *("q", "k", "v", "paths", "gate_bias", "attn_mask", "query_mask", "seed"),
    *("out", "softmax", "edges", "paths_shares", "penalty_shares"),
    *("out_grad", "paths_out_grad", "penalty_weight"),
    *("q_grad", "k_grad", "v_grad", "paths_grad_shares", "gate_bias_shares"),
)
_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64)
_GATES = ("sample", "threshold", "open")
_CALL = struct.Struct("13q4d" + "Q5q" * len(_TENSORS))


def forward(_: str, tensors: Tensors, options: Options) -> None:
    _launch(tensors, options, is_backward=False)


def backward(_: str, tensors: Tensors, options: Options) -> Tensor:
    """Returns the shares of the bias's gradient."""
    if options.gates != "open" and "edges" not in tensors:
        raise ValueError("the CUDA kernel's backward needs the edges that forward kept")
    shares = tensors["softmax"].new_empty(*tensors["q"].shape[:3], 1)
    _launch(tensors | {"gate_bias_shares": shares}, options, is_backward=True)
    return shares


def _launch(tensors: Tensors, options: Options, is_backward: bool) -> None:
    if problem := library.problem():
        raise RuntimeError(f'backend="cuda" is unavailable: {problem}')
    q, v, o = tensors["q"], tensors["v"], options
    fields = [
        *q.shape[:3],
        v.shape[2],
        q.shape[3],
        v.shape[3],
        tensors["paths"].shape[3] if "paths" in tensors else 0,
    ]
    fields += o.is_causal, o.query_offset, _GATES.index(o.gates), o.straight_through
    fields += o.normalize == "kept", o.add_zero_attn, o.scale, o.gate_scale, *dropout_constants(o)
    for tensor in map(tensors.get, _TENSORS):
        if tensor is None:
            fields += (0,) * 6
        else:
            strides = (
                0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            fields += tensor.data_ptr(), *strides, _TYPES.index(tensor.dtype)
    stream = torch.cuda.current_stream(q.device).cuda_stream if q.is_cuda else 0
    if error := library.entry(_CALL.pack(*fields), _CALL.size, is_backward, q.device.index or 0, stream):
        raise RuntimeError(f"The CUDA kernel of sparse_attn failed: {error.decode()}")

"""Chooses the tiles, and launches the Triton kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sparse_attn._call import Options
from sparse_attn.backends.gpu import Tensors, dropout_constants
from sparse_attn.backends.triton import backward as backward_kernel
from sparse_attn.backends.triton import forward as forward_kernel


class Tiles(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int


# By precision and padded depth: forward, backward for the queries, and backward for the keys. They are the
# largest that spill no register with every option on. The three have 64 rows together or none has, so that
# they compute the products with the same instruction.
TILES = {
    ("half", 64): ((64, 32, 8, 2), (64, 32, 4, 2), (64, 16, 4, 2)),
    ("half", 128): ((64, 16, 8, 2), (64, 16, 8, 2), (64, 16, 8, 2)),
    ("half", 256): ((32, 16, 4, 1), (16, 32, 4, 1), (32, 16, 8, 1)),
    ("tf32", 64): ((32, 32, 4, 2), (32, 32, 4, 2), (32, 16, 4, 1)),
    ("tf32", 128): ((32, 16, 4, 1), (16, 32, 4, 1), (32, 16, 8, 1)),
    ("ieee", 32): ((32, 32, 4, 1), (32, 32, 4, 1), (32, 16, 4, 1)),
    ("ieee", 64): ((16, 32, 8, 1), (32, 16, 4, 1), (16, 32, 8, 1)),
    ("ieee", 128): ((16, 32, 8, 1), (32, 16, 8, 1), (16, 32, 8, 1)),
    ("ieee", 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
_MOST_STRIDE = 2**22  # Keeps the offsets within a tile in 32 bits.
_INPUTS = ("q", "k", "v", "paths", "gate_bias", "attn_mask", "query_mask", "seed")
_READ = (*_INPUTS, "out_grad", "paths_out_grad")


def forward(kernel: str, tensors: Tensors, options: Options) -> None:
    (tiles, _, _), arguments = _prepare(kernel, tensors, options, "paths_shares")
    if "edges" in tensors:
        tensors = tensors | {"edges": tensors["edges"].view(torch.int16)}
    names = (*_INPUTS, "out", "softmax", "edges", "paths_shares", "penalty_shares")
    arguments |= {name: _view(name, tensors.get(name)) for name in names}
    launch = forward_kernel.forward[_grid(tensors["q"], tiles.ROWS)]
    launch(**arguments, **tiles._asdict(), ZERO_KEY=options.add_zero_attn)


def backward(kernel: str, tensors: Tensors, options: Options) -> Tensor:
    """Returns the shares of the bias's gradient."""
    (_, by_queries, by_keys), arguments = _prepare(kernel, tensors, options, "paths_grad_shares")
    out_dot = (tensors["out"].float() * tensors["out_grad"]).sum(-1, keepdim=True)
    tensors = tensors | {"out_dot": out_dot, "gate_bias_shares": torch.empty_like(out_dot)}
    names = (*_READ, "softmax", "out_dot", "penalty_weight", "paths_grad_shares", "gate_bias_shares")
    arguments |= {name: _view(name, tensors.get(name)) for name in (*names, "q_grad", "k_grad", "v_grad")}
    arguments["STRAIGHT_THROUGH"] = options.straight_through and options.gates != "open"
    launches = backward_kernel.backward
    launches[_grid(tensors["q"], by_queries.ROWS)](**arguments, **by_queries._asdict(), FOR_KEYS=False)
    launches[_grid(tensors["k"], by_keys.KEYS)](**arguments, **by_keys._asdict(), FOR_KEYS=True)
    return tensors["gate_bias_shares"]


def _grid(tokens: Tensor, tile: int) -> tuple[int]:
    """One axis, since the others end at 65,535."""
    return (tokens.shape[0] * tokens.shape[1] * triton.cdiv(tokens.shape[2], tile),)


def _prepare(
    kernel: str, tensors: Tensors, options: Options, shares: str
) -> tuple[list[Tiles], dict[str, Any]]:
    """The tiles of the three launches, and the arguments that all take. `shares` names the sum over paths."""
    q, (_, heads, keys, value_depth) = tensors["q"], tensors["v"].shape
    if max(q.shape[2], keys) > 2**29 or heads * max(q.shape[3], value_depth) > _MOST_STRIDE:
        raise ValueError('backend="triton" takes at most 2^29 tokens, and 2^22 columns over all heads')
    depth = max(q.shape[3], value_depth)
    precision = "tf32" if kernel == "triton-tf32" and depth <= 128 else "ieee"
    kind = precision if q.dtype == torch.float32 else "half"
    width = min(width for other, width in TILES if other == kind and width >= depth)
    tiles = list(map(Tiles._make, TILES[kind, width]))
    columns = tensors[shares].shape[3] if shares in tensors else 0
    if columns > 1:
        tensors[shares].zero_()  # The kernel adds to them.
    threshold, factor = dropout_constants(options)
    return tiles, {
        "heads": heads,
        "queries": q.shape[2],
        "keys": keys,
        "path_columns": columns,
        "reach": min(options.query_offset, keys),
        "query_offset": options.query_offset,
        "scale": options.scale,
        "gate_scale": options.gate_scale,
        "dropout_threshold": threshold,
        "dropout_factor": factor,
        "DEPTH": q.shape[3],
        "VALUE_DEPTH": value_depth,
        "WIDTH": width,
        "PRECISION": "interpreted" if triton.knobs.runtime.interpret else precision,
        "GATES": options.gates,
        "CAUSAL": options.is_causal,
        "DROPOUT": threshold > 0,
        "KEPT": options.normalize == "kept",
        "ONE_PATH": columns == 1,
        "maxnreg": 255,  # Otherwise the assembler spills, to fit more programs.
        "enable_fp_fusion": True,  # Its default differs between releases.
    }


def _view(name: str, tensor: Tensor | None) -> tuple | None:
    """An input is copied if its layout does not suit. The results' layouts always do."""
    if tensor is None:
        return None
    strided = name == "attn_mask"
    scattered = tensor.shape[3] > 1 and tensor.stride(3) != 1 and not strided
    if name in _READ and (scattered or max(tensor.stride()[2:]) > _MOST_STRIDE):
        tensor = tensor.contiguous()
    strides = [0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, *strides[: 3 + strided])

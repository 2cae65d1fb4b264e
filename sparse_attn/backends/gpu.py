"""What the two GPU kernels share: their passes, and the check of every tensor that they touch."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends import results
from sparse_attn.backends.modes import constant_when_compiled
from sparse_attn.backends.results import ForwardResult, Gradients, Saved, Upstream

# Triton uses wide loads only for rows whose length is a multiple of 16. Without them it spills registers.
DEPTH_MULTIPLE, MOST_DEPTH = 16, 256
# A row's packed edges take at most 1 KiB. With more keys, Triton's backward finds them again, slab by slab.
KEYS_PER_SLAB = 8192

# A kernel sees each tensor as [batch, head, token, column]. A dot is an axis that the tensor lacks. G counts
# the keys' heads, V the values' columns, R the paths' and W the words of edges. The rest is the kernels' own.
AXES = {
    **dict.fromkeys(["q", "q_grad"], "BHQD"),
    **dict.fromkeys(["k", "k_grad"], "BGKD"),
    **dict.fromkeys(["v", "v_grad"], "BGKV"),
    **dict.fromkeys(["out", "out_grad"], "BHQV"),
    **dict.fromkeys(["paths", "paths_grad"], "B.KR"),
    **dict.fromkeys(["paths_out", "paths_out_grad"], "B.QR"),
    **dict.fromkeys(["gate_bias", "gate_bias_grad"], ".H.."),
    **dict.fromkeys(["attn_mask", "mask_grad"], "BHQK"),
    **dict.fromkeys(["penalty", "pair_count", "penalty_grad"], "B..."),
    **{"query_mask": "B.Q.", "seed": "....", "softmax": "BHQ2", "edges": "BHQW", "out_dot": "BHQ1"},
    **{
        "paths_shares": "BHQR",
        "paths_grad_shares": "BHKR",
        "penalty_shares": "BH*2",
        "gate_bias_shares": "BHK1",
    },
}
_BROADCAST = ("gate_bias", "attn_mask", "mask_grad")
_LIKE_Q = ("q", "k", "v", "out", "out_grad", "q_grad", "k_grad", "v_grad")
_DTYPES = {"query_mask": torch.bool, "seed": torch.int64, "edges": torch.int32}
_FORWARD = (*Operands._fields, *ForwardResult._fields[:-1])
_BACKWARD = (*Operands._fields, *Saved._fields[:-1], *Upstream._fields[:3], *Gradients._fields)
_LARGEST = torch.finfo(torch.float32).max

Tensors = dict[str, Tensor]  # By their names in AXES.
Strides = tuple[int, ...]
Layout = tuple[tuple[str, torch.Size, Strides, torch.dtype, torch.device], ...]


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    columns: int


class Call(NamedTuple):
    """One pass, with its inputs checked and its results allocated."""

    kernel: str
    tensors: Tensors
    options: Options
    fixed_bias: float  # It counts where there is no tensor "gate_bias".
    layout: Layout  # All of the tensors but their addresses, as a key for caches.
    sizes: Sizes
    strides: dict[str, Strides]


class Passes:
    def __init__(self, kernel: str) -> None:
        self._kernel = kernel

    @functools.cached_property
    def _launch(self) -> Any:
        return importlib.import_module(f"sparse_attn.backends.{self._kernel.partition('-')[0]}.launch")

    def forward(self, x: Operands, options: Options) -> ForwardResult:
        result = results.allocate_forward(x, options)
        if not results.has_pairs(x):
            return results.zeroed(result)
        self._run(self._launch.forward, _FORWARD, (*x, *result[:-1]), x, options)
        return result

    def backward(self, x: Operands, options: Options, saved: Saved, upstream: Upstream) -> Gradients:
        gradients = results.allocate_backward(x, saved, upstream)
        if not results.has_pairs(x):
            return results.zeroed(gradients)
        self._run(self._launch.backward, _BACKWARD, (*x, *saved[:-1], *upstream[:3], *gradients), x, options)
        return gradients

    def _run(self, launch: Any, names: tuple[str, ...], values: Any, x: Operands, options: Options) -> None:
        tensors = {name: value for name, value in zip(names, values, strict=True) if value is not None}
        bias = 0.0
        if not isinstance(x.gate_bias, Tensor):
            del tensors["gate_bias"]
            bias = x.gate_bias if abs(x.gate_bias) <= _LARGEST else math.inf * x.gate_bias
        if x.paths is not None and not x.paths.shape[2]:
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("paths")}
        if x.attn_mask is not None and x.attn_mask.dtype not in (torch.bool, x.q.dtype):
            tensors["attn_mask"] = x.attn_mask.float()
        layout = tuple([(name, t.shape, t.stride(), t.dtype, t.device) for name, t in tensors.items()])
        call = Call(self._kernel, tensors, options, bias, layout, *_check(layout))
        if (index := layout[0][4].index) is None or index == torch.cuda.current_device():
            launch(call)
        else:
            with torch.cuda.device(index):
                launch(call)


@functools.lru_cache(1024)
def _check(layout: Layout) -> tuple[Sizes, dict[str, Strides]]:
    """The registered operator can be called with anything, and no pointer may go unchecked."""
    shapes, (*_, dtype, device) = {name: shape for name, shape, *_ in layout}, layout[0]
    (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = shapes["q"], shapes["v"]
    sizes = Sizes(batch, heads, key_heads, queries, keys, depth, value_depth, shapes.get("paths", [0])[-1])
    if dtype not in (torch.float32, torch.float16, torch.bfloat16) or not key_heads or heads % key_heads:
        raise ValueError("the GPU kernels take q in float32, float16 or bfloat16, and whole groups of heads")
    full = dict(zip("BHGQKDVR2W", (*sizes, 2, -(-keys // results.KEYS_PER_WORD)), strict=True))
    for name, shape, _, own_dtype, own_device in layout:
        wanted = [full[axis] for axis in AXES[name] if axis != "."]
        if name in _BROADCAST:
            wanted = [1 if size == 1 else n for size, n in zip(shape, wanted, strict=False)]
        dtypes = [dtype if name in _LIKE_Q else _DTYPES.get(name, torch.float32)]
        if list(shape) != wanted or (name == "attn_mask" and len(shape) != 4):
            raise ValueError(f"{name} has the wrong shape")
        if own_device != device or own_dtype not in dtypes + [torch.bool, dtype] * (name == "attn_mask"):
            raise ValueError(f"{name} has the wrong dtype or device")
    return sizes, {name: four_strides(name, shape, strides) for name, shape, strides, *_ in layout}


@functools.lru_cache(4096)
def four_strides(name: str, shape: torch.Size, strides: Strides) -> Strides:
    """An axis that is absent, or of size 1, gets 0."""
    steps = (0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
    return tuple(0 if axis == "." else next(steps, 0) for axis in AXES[name])


def refusal(x: Operands, emulated: bool, least: tuple[int, int]) -> str | None:
    q = x.q
    if not (q.is_cuda or (emulated and q.is_cpu)):
        return f"q is on {q.device}"
    if q.dtype == torch.float64:
        return "q is float64"
    if q.is_cuda and _is_older(q.device.index, *least):
        return f"it needs an NVIDIA GPU of compute capability {least[0]}.{least[1]} or more"
    return None


@constant_when_compiled
def _is_older(device: int, major: int, minor: int) -> bool:
    return capability(device) < (major, minor)


@functools.cache
def capability(device: int | None) -> tuple[int, int]:
    """Of an NVIDIA GPU. An emulated one has no index, and passes for a Hopper."""
    if device is None:
        return 9, 0
    return torch.cuda.get_device_capability(device) if torch.version.hip is None else (0, 0)


def dropout_constants(options: Options) -> tuple[float, float]:
    """The least draw that survives, rounded up to the grid of the draws, and the survivors' factor."""
    p = options.dropout_p
    return math.ceil(p * 2**24) / 2**24, 1 / (1 - p) if p < 1 else 0.0

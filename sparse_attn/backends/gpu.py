"""The passes of the two GPU kernels. A kernel writes shares of the sums over heads and rows, added up here.

That needs no atomic operation between problems, so the sums are repeatable.
"""

import contextlib
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends import results
from sparse_attn.backends.results import ForwardResult, Gradients, Saved, Upstream

Tensors = dict[str, Any]  # By their names in csrc/cuda/call.h. Each has four axes, or is None.


def dropout_constants(options: Options) -> tuple[float, float]:
    """The least draw that survives, rounded up to the grid of the draws, and the survivors' factor."""
    p = options.dropout_p
    return math.ceil(p * 2**24) / 2**24, 1 / (1 - p) if p < 1 else 0.0


class Passes:
    """`kernel` is "cuda", "triton" or "triton-tf32"."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._launch = importlib.import_module(f"sparse_attn.backends.{kernel.partition('-')[0]}.launch")

    def forward(self, x: Operands, options: Options) -> ForwardResult:
        result = results.allocate_forward(x, options)
        if not results.has_pairs(x):
            return ForwardResult._make(part.zero_() for part in result)
        batch, heads, queries, _ = x.q.shape
        tensors = _operands(x) | {"out": result.out, "softmax": result.softmax}
        if options.return_edges:
            tensors["edges"] = result.edges
        if result.paths_out.numel():
            tensors["paths_shares"] = _shares(result.paths_out, heads)
        if options.penalty:
            tensors["penalty_shares"] = result.softmax.new_empty(batch, heads, queries, 2)  # Sum and count.
        with _on(x.q.device):
            self._launch.forward(self._kernel, tensors, options)
        _add_up(tensors.get("paths_shares"), result.paths_out)
        if options.penalty:
            total, count = tensors["penalty_shares"].sum((1, 2)).unbind(1)
            torch.div(total, torch.clamp(count, min=1, out=result.pair_count), out=result.penalty)
        return result

    def backward(self, x: Operands, options: Options, saved: Saved, upstream: Upstream) -> Gradients:
        gradients = results.allocate_backward(x, upstream)
        if not results.has_pairs(x):
            return Gradients._make(part.zero_() for part in gradients)
        tensors = _operands(x) | {name: getattr(gradients, name) for name in ("q_grad", "k_grad", "v_grad")}
        tensors |= {"out": saved.out, "softmax": saved.softmax}
        tensors["out_grad"] = _fit(upstream.out_grad, saved.out.shape, x.q.dtype, x.q.device)
        if options.return_edges:
            tensors["edges"] = saved.edges
        if upstream.paths_out_grad is not None and gradients.paths_grad.numel():
            shape = (*x.q.shape[:3], gradients.paths_grad.shape[2])
            tensors["paths_out_grad"] = _fit(
                upstream.paths_out_grad[:, None], shape, torch.float32, x.q.device
            )
            tensors["paths_grad_shares"] = _shares(gradients.paths_grad, x.q.shape[1])
        if upstream.penalty_grad is not None:
            tensors["penalty_weight"] = (upstream.penalty_grad / saved.pair_count).view(-1, 1, 1, 1)
        with _on(x.q.device):
            bias_shares = self._launch.backward(self._kernel, tensors, options)
        _add_up(tensors.get("paths_grad_shares"), gradients.paths_grad)
        torch.sum(bias_shares, (0, 2, 3), out=gradients.gate_bias_grad)
        return gradients


def _operands(x: Operands) -> Tensors:
    """Every tensor gets the shape and type that the kernel assumes, or raises. No pointer goes unchecked."""
    (batch, heads, queries, depth), keys, device = x.q.shape, x.k.shape[2], x.q.device
    if x.q.dtype not in (torch.float32, torch.float16, torch.bfloat16) or x.gate_bias.dtype != torch.float32:
        raise ValueError("the GPU kernels take q in float32, float16 or bfloat16, and gate_bias in float32")
    tensors = {
        "q": x.q,
        "k": _fit(x.k, (batch, heads, keys, depth), x.q.dtype, device),
        "v": _fit(x.v, (batch, heads, keys, x.v.shape[3]), x.q.dtype, device),
        "gate_bias": _fit(x.gate_bias[:, None, None], (1, heads, 1, 1), torch.float32, device),
    }
    if x.paths is not None and x.paths.numel():
        tensors["paths"] = _fit(
            x.paths[:, None], (batch, heads, keys, x.paths.shape[2]), torch.float32, device
        )
    if x.attn_mask is not None:
        dtype = x.attn_mask.dtype if x.attn_mask.dtype in (torch.bool, x.q.dtype) else torch.float32
        tensors["attn_mask"] = _fit(x.attn_mask, (batch, heads, queries, keys), dtype, device)
    if x.query_mask is not None:
        tensors["query_mask"] = _fit(
            x.query_mask[:, None, :, None], (batch, heads, queries, 1), torch.bool, device
        )
    if x.seed is not None:
        tensors["seed"] = _fit(x.seed, (1, 1, 1, 1), torch.int64, device)
    return tensors


def _fit(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.dtype != dtype or tensor.device != device:
        tensor = tensor.to(device, dtype)
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _shares(total: Tensor, heads: int) -> Tensor:
    """From [B, N, R] to [B, H, N, R]. A single head writes the total itself."""
    return total[:, None] if heads == 1 else total.new_empty(len(total), heads, *total.shape[1:])


def _add_up(shares: Tensor | None, total: Tensor) -> None:
    if shares is not None and shares.shape[1] > 1:
        torch.sum(shares, 1, out=total)


def _on(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

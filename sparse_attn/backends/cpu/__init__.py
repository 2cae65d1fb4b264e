"""The fused C++ back end."""

import torch
from torch.autograd import forward_ad

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends.cpu import extension, ops, passes

__all__ = ["attend", "extension", "refusal"]

# Up to this many keys, a row's packed edges are no larger than 64 floats, and backward reads them.
# With more it draws them again, which keeps memory linear in the length.
MOST_KEYS_TO_KEEP_EDGES = 2048


def refusal(x: Operands) -> str | None:
    """Why the kernel cannot serve a call, if it cannot."""
    if not x.q.is_cpu:
        return f"q is on {x.q.device}"
    if x.attn_mask is not None and x.attn_mask.requires_grad and torch.is_grad_enabled():
        return "attn_mask needs a gradient"
    if torch._C._are_functorch_transforms_active():
        return "it runs under torch.func"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    return None


def attend(operands: Operands, options: Options) -> AttentionResult:
    dtype, keys = operands.q.dtype, operands.k.shape[2]
    if dtype != accumulation_dtype(dtype) or operands.attn_mask is not None:
        operands = operands.to(accumulation_dtype(dtype))
    keep_edges = options.return_edges or (
        torch.is_grad_enabled() and options.gates != "open" and keys <= MOST_KEYS_TO_KEEP_EDGES
    )
    result = ops.run(operands, options._replace(return_edges=keep_edges))
    return AttentionResult(
        result.out.to(dtype),
        None if operands.paths is None else result.paths_out,
        result.penalty if options.penalty else None,
        passes.unpack_edges(result.edges, keys) if options.return_edges else None,
    )

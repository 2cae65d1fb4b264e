"""The fused C++ back end."""

import torch

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends.cpu import extension, passes
from sparse_attn.backends.record import Backend, Run

# Up to this many keys, a row's packed edges are no larger than 64 floats, and backward reads them.
# With more it draws them again, which keeps memory linear in the length.
MOST_KEYS_TO_KEEP_EDGES = 2048


def _refusal(x: Operands, _: Options) -> str | None:
    return None if x.q.is_cpu else f"q is on {x.q.device}"


def _attend(x: Operands, options: Options, run: Run) -> AttentionResult:
    dtype, mask = x.q.dtype, x.attn_mask
    sums = accumulation_dtype(dtype)
    if dtype != sums or (mask is not None and mask.dtype not in (sums, torch.bool)):
        x = x.to(sums)
    result = run("cpu", x, options, x.k.shape[2] <= MOST_KEYS_TO_KEEP_EDGES)
    return result if dtype == sums else result._replace(out=result.out.to(dtype))


BACKEND = Backend("cpu", "cpu", {"cpu": passes}, lambda: extension.PROBLEM, _refusal, _attend)

"""The fused C++ back end."""

import torch

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends.cpu import extension, inference, passes
from sparse_attn.backends.record import Backend, Run

# Up to this many keys, a row's packed edges are no larger than 64 floats, and backward reads them.
# With more it draws them again, which keeps memory linear in the length.
MOST_KEYS_TO_KEEP_EDGES = 2048
LEAST_KEYS_FOR_INFERENCE = 256  # With fewer, that kernel gains too little.


def _refusal(x: Operands, _: Options) -> str | None:
    return None if x.q.is_cpu else f"q is on {x.q.device}"


def _attend(x: Operands, options: Options, run: Run) -> AttentionResult:
    dtype, mask = x.q.dtype, x.attn_mask
    sums = accumulation_dtype(dtype)
    if dtype != sums or (mask is not None and mask.dtype not in (sums, torch.bool)):
        x = x.to(sums)
    if (options.relative or x.k.shape[2] >= LEAST_KEYS_FOR_INFERENCE) and inference.serves(x, options):
        result = run("cpu-inference", x, options, False)
    else:
        result = run("cpu", x, options, x.k.shape[2] <= MOST_KEYS_TO_KEEP_EDGES)
    return result if dtype == sums else result._replace(out=result.out.to(dtype))


BACKEND = Backend(
    "cpu",
    "cpu",
    {"cpu": passes, "cpu-inference": inference},
    lambda: extension.PROBLEM,
    _refusal,
    _attend,
    takes_relative=inference.serves,
)

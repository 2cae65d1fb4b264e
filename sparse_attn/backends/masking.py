"""Which pairs a call allows, and the tokens that this hides altogether."""

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options

FORBIDDING_MASK = -9984.0  # -1e4, rounded to bfloat16
_ROWS_AT_ONCE = 64


def allowed_pairs(x: Operands, options: Options, rows: slice = slice(None)) -> Tensor:
    """Bool, and broadcasts to [B, H, rows, Nk]."""
    queries, keys = (torch.arange(tensor.shape[2], device=tensor.device) for tensor in (x.q, x.k))
    queries, (least, most) = queries[rows, None], options.band()
    allowed = torch.ones(1, 1, queries.shape[0], keys.shape[0], dtype=torch.bool, device=x.q.device)
    if least is not None:
        allowed = allowed & (keys >= queries + least)
    if most is not None:
        allowed = allowed & (keys <= queries + most)
    if x.attn_mask is not None:
        mask = x.attn_mask.expand(-1, -1, x.q.shape[2], -1)[:, :, rows]
        allowed = allowed & (mask if mask.dtype == torch.bool else ~(mask <= FORBIDDING_MASK))
    if x.query_mask is not None:
        allowed = allowed & x.query_mask[:, None, rows, None]
    return allowed


def may_hide_tokens(x: Operands, options: Options) -> bool:
    return x.attn_mask is not None or x.query_mask is not None or options.band() != (None, None)


def clear_hidden(x: Operands, reading: Tensor, read: Tensor) -> Operands:
    """Zeroes the queries that may read no key, and the keys that no query may read.

    Padding may hold anything, and a weight of zero would not stop a NaN. `reading` broadcasts to
    [B, H, Nq], and `read` to [B, H, Nk].
    """
    paths = None if x.paths is None else torch.where(read.any(1)[..., None], x.paths, 0)
    if read.shape[1] > max(x.k.shape[1], 1):
        read = read.unflatten(1, (x.k.shape[1], -1)).any(2)
    k, v = (torch.where(read[..., None], tensor, 0) for tensor in (x.k, x.v))
    return x._replace(q=torch.where(reading[..., None], x.q, 0), k=k, v=v, paths=paths)


def without_hidden(x: Operands, options: Options) -> Operands:
    """`clear_hidden`, in memory that is linear in the length."""
    reading, read = [], torch.zeros((), dtype=torch.bool, device=x.q.device)
    for first in range(0, x.q.shape[2], _ROWS_AT_ONCE):
        allowed = allowed_pairs(x, options, slice(first, first + _ROWS_AT_ONCE))
        reading.append(allowed.any(3))
        read = read | allowed.any(2)
    return clear_hidden(x, torch.cat(reading, 2), read)

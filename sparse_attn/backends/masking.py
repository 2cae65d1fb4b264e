"""Which pairs a call allows, and the tokens that this hides altogether."""

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends.modes import can_look_at

FORBIDDING_MASK = -9984.0  # -1e4, rounded to bfloat16
# A pair this far below the best of its row has a dense weight of e^-72 or so. Swin's mask lies at least 83
# below, once its position bias is added, and the position biases of T5-small span 54.
NEGLIGIBLE_GAP = 72.0
_MOST_SPELT_OUT = 2**24  # Entries, of a mask that came with one row for all queries.
_ROWS_AT_ONCE = 64


def allowed_by(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else ~(mask <= FORBIDDING_MASK)


def negligible(values: Tensor) -> Tensor:
    return values.amax(-1, keepdim=True) - values >= NEGLIGIBLE_GAP


def forbid_negligible(x: Operands, options: Options) -> Operands:
    """Forbids the pairs that an additive mask hides from dense attention, as one of -100 does.

    A row that lost its other edges would attend to them. A softmax ignores a row's offset, so what counts is
    the distance from the largest value among the keys that the row may read. Kernels know only the threshold.
    """
    mask = x.attn_mask
    if mask is None or mask.dtype == torch.bool or mask.numel() == 0 or x.k.shape[2] == 0:
        return x
    if not mask.requires_grad:  # An expanded mask must not be written out.
        mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    values = mask.detach()
    hidden = negligible(values)
    if can_look_at(mask) and not (hidden & (values > FORBIDDING_MASK)).any():
        return x
    if options.band() != (None, None):
        if values.shape[2] == 1 and values.numel() * x.q.shape[2] > _MOST_SPELT_OUT:
            hidden = _below_a_step(values)
        else:
            band = allowed_pairs(x._replace(attn_mask=None, query_mask=None), options)
            hidden = negligible(torch.where(band, values, -torch.inf))
    # A sum saves nothing for backward, so a checkpoint need not repeat it as often as forward did it.
    return x._replace(attn_mask=mask + torch.where(hidden, -torch.inf, values.new_zeros(())))


def _below_a_step(values: Tensor) -> Tensor:
    """One answer for all rows, which keeps memory linear. A slope, such as ALiBi's, has no step."""
    ordered = values.sort(3).values
    above = torch.cat([ordered[..., 1:], ordered[..., -1:]], 3)
    return values <= torch.where(above - ordered >= NEGLIGIBLE_GAP, ordered, -torch.inf).amax(3, keepdim=True)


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
        allowed = allowed & allowed_by(x.attn_mask.expand(-1, -1, x.q.shape[2], -1)[:, :, rows])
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

"""Turns a call with relative gates into a plain one, for the kernels that know only those.

A softmax ignores a row's offset. So one more column of q and k can subtract each row's best product.
"""

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options, accumulation_dtype
from sparse_attn.backends import masking
from sparse_attn.backends.modes import is_traced
from sparse_attn.backends.reference import without_autocast

_MOST_PAIRS = 2**24  # At a time, which keeps memory linear in the length.
_UNIT = 64.0  # The keys' new columns. It keeps the queries' within the range of float16.


def can_fold(options: Options) -> bool:
    """A cap, and the 1 in the denominator, do see a row's offset."""
    return not (options.softcap or options.add_zero_attn)


def fold(x: Operands, options: Options) -> tuple[Operands, Options]:
    plain = options._replace(relative=False)
    if 0 in (*x.q.shape, x.k.shape[2]):
        return x, plain
    with without_autocast(x.q):
        rest, terms = -_best_products(x, options) / _UNIT, []
        for _ in range(1 if x.q.dtype == rest.dtype else 2):  # Half precision takes a second term.
            terms.append(rest.to(x.q.dtype))
            rest = rest - terms[-1]
        q = torch.cat([x.q, *terms], 3)
        k = torch.cat([x.k, x.k.new_full((*x.k.shape[:3], len(terms)), _UNIT)], 3)
    return x._replace(q=q, k=k), plain


def _best_products(x: Operands, options: Options) -> Tensor:
    """[B, H, Nq, 1], and 0 in a row that may read no key."""
    (batch, heads, queries, depth), (_, key_heads, keys, _) = x.q.shape, x.k.shape
    q, k = (tensor.to(accumulation_dtype(tensor.dtype)) for tensor in (x.q, x.k))

    def search(rows: slice) -> tuple[Tensor, Tensor]:
        products = q.detach()[:, :, rows].reshape(batch, key_heads, -1, depth) @ k.detach().mT
        allowed = masking.allowed_pairs(x, options, rows)
        best = torch.where(allowed, products.view(batch, heads, -1, keys), -torch.inf).argmax(3, keepdim=True)
        return best, allowed.any(3, keepdim=True)

    if is_traced():  # A loop would fix the length.
        best, reading = search(slice(None))
    else:
        step = max(1, _MOST_PAIRS // (batch * heads * keys))
        found = [search(slice(first, first + step)) for first in range(0, queries, step)]
        best, reading = (torch.cat(parts, 2) for parts in zip(*found, strict=True))
    chosen = k.gather(2, best.reshape(batch, key_heads, -1, 1).expand(-1, -1, -1, depth)).view(q.shape)
    # Padding may hold NaN, which a gradient of zero would not stop.
    return (torch.where(reading, q, 0) * torch.where(reading, chosen, 0)).sum(3, keepdim=True)

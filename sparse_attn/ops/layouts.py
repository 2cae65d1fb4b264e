"""Brings the shapes that scaled_dot_product_attention takes into the operator's [B, H, N, D]."""

import torch
from torch import Tensor


def with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Also returns the output's axes before the last two. Keys may keep fewer heads than the queries.

    Of three axes the first is the batch, with one head, unless `enable_gqa` says that it holds the heads.
    """
    axes = max(q.ndim, k.ndim, v.ndim)
    if q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:2]:  # noqa: SIM102
        if enable_gqa or q.shape[1] == k.shape[1]:
            return q, k, v, None if mask is None else mask[(None,) * (4 - mask.ndim)], q.shape[:2]

    def padded(x: Tensor) -> Tensor:
        x = x[(None,) * (axes - x.ndim)]
        return x[:, None] if axes == 3 and not enable_gqa else x[(None,) * (4 - axes)]

    q, k, v = padded(q), padded(k), padded(v)
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    key_heads = max(k.shape[-3], v.shape[-3])
    heads = max(q.shape[-3], key_heads)
    if not enable_gqa and key_heads > 1:
        key_heads = heads  # So that heads which do not broadcast are refused.

    def merged(x: Tensor, heads: int) -> Tensor:
        return x.expand(*batch, heads, -1, -1).flatten(0, -4)

    if mask is not None:
        mask = padded(mask)
        mask = mask.flatten(0, -4) if all(size == 1 for size in mask.shape[:-3]) else merged(mask, -1)
    leading = () if axes == 2 else (*batch, heads) if axes > 3 else (heads,) if enable_gqa else tuple(batch)
    return merged(q, heads), merged(k, key_heads), merged(v, key_heads), mask, leading

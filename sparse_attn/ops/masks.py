"""Translates the masks of PyTorch's modules, where True forbids, into the operator's, where True allows."""

import torch
from torch import Tensor

from sparse_attn.ops import checks


def merge_masks(
    attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor, keys: int
) -> Tensor | None:
    """Returns one mask that broadcasts to [B, H, Nq, keys], for q [B, H, Nq, D]."""
    batch, heads, queries, _ = q.shape
    masks = []
    if attn_mask is not None:
        checks.check_tensor("attn_mask", attn_mask, [torch.bool, *checks.FLOATS], q.device)
        if attn_mask.ndim == 3:
            checks.check_shape("attn_mask", attn_mask, **{"B*H": batch * heads}, Nq=queries, Nk=keys)
            masks.append(attn_mask.unflatten(0, (batch, heads)))
        else:
            checks.check_shape("attn_mask", attn_mask, Nq=queries, Nk=keys)
            masks.append(attn_mask[None, None])
    if key_padding_mask is not None:
        checks.check_tensor("key_padding_mask", key_padding_mask, [torch.bool, *checks.FLOATS], q.device)
        checks.check_shape("key_padding_mask", key_padding_mask, B=batch, Nk=keys)
        masks.append(key_padding_mask[:, None, None])
    if len(masks) < 2:
        return None if not masks else ~masks[0] if masks[0].dtype == torch.bool else masks[0]
    first, second = sorted(masks, key=lambda mask: mask.dtype != torch.bool)
    if second.dtype == torch.bool:
        return ~(first | second)
    return torch.where(first, -torch.inf, second) if first.dtype == torch.bool else first + second


def allow_one_more_key(mask: Tensor) -> Tensor:
    return torch.nn.functional.pad(mask, (0, 1), value=mask.dtype == torch.bool)

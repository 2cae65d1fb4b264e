"""Philox4x32-7 in tensor operations. csrc/philox.h is the same function, and defines the counter."""

import torch
from torch import Tensor

ROUNDS = 7
GATE_STREAM = 0
DROPOUT_STREAM = 2**31
_LOW = 2**32 - 1


def scramble(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Maps four 32-bit words, held in int64, to four random ones."""
    key0, key1 = seed & _LOW, (seed >> 32) & _LOW
    for _ in range(ROUNDS):
        # They wrap, keeping all 64 bits.
        product0, product2 = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [
            ((product2 >> 32) ^ counter[1] ^ key0) & _LOW,
            product2 & _LOW,
            ((product0 >> 32) ^ counter[3] ^ key1) & _LOW,
            product0 & _LOW,
        ]
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return counter


def uniforms(seed: Tensor, stream: int, shape: torch.Size, query_offset: int) -> Tensor:
    """Float32 of `shape` [B, H, Nq, Nk]: odd multiples of 2^-24, so never 0 or 1."""
    batch, heads, queries, keys = shape
    b, h, i, j = (torch.arange(n, device=seed.device) for n in (batch, heads, queries, (keys + 3) // 4))
    counter = [j + stream, i[:, None] + query_offset, h[:, None, None], b[:, None, None, None]]
    words = torch.stack(scramble(counter, seed), dim=-1).flatten(-2)[..., :keys]
    return ((words >> 8) | 1).float() * 2.0**-24

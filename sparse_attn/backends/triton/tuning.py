"""The tiles of each kernel, by GPU, precision and depth.

`python -m bench.machine_code` shows what a row takes in registers and shared memory, and
`python -m bench.gpu_attention --tiles` times one.
"""

from typing import NamedTuple


class Tiles(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    forward: Tiles
    by_keys: Tiles
    by_queries: Tiles


def _tiling(*rows: tuple[int, int, int, int]) -> Tiling:
    return Tiling._make(map(Tiles._make, rows))


# By precision and the largest depth. Compute capability 9.0 has 227 KB of shared memory.
HOPPER = {
    ("half", 64): _tiling((64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3)),
    ("half", 128): _tiling((128, 64, 8, 3), (32, 128, 8, 3), (64, 32, 4, 3)),
    ("half", 256): _tiling((32, 32, 4, 1), (32, 32, 8, 1), (32, 32, 4, 1)),
    ("full", 64): _tiling((64, 64, 4, 2), (32, 64, 4, 1), (64, 32, 4, 1)),
    ("full", 128): _tiling((32, 32, 4, 1), (16, 32, 4, 1), (32, 16, 4, 1)),
    ("full", 256): _tiling((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}
# For every other GPU. These fit 99 KB, the least of any since Ampere, and spare the registers that its
# tensor cores need for their operands.
COMPACT = HOPPER | {
    ("half", 64): _tiling((64, 64, 4, 2), (32, 64, 4, 2), (64, 32, 4, 2)),
    ("half", 128): _tiling((128, 32, 8, 2), (32, 64, 8, 2), (64, 16, 4, 2)),
    ("full", 64): _tiling((64, 16, 4, 2), (32, 32, 4, 1), (64, 16, 4, 1)),
    ("full", 128): _tiling((16, 32, 4, 1), (16, 16, 4, 1), (16, 32, 4, 1)),
}
# By the most keys, where they are one tile and the depth is at most 64.
LONE = {size: _tiling(*[(size, size, size // 16, 1)] * 3) for size in (16, 32, 64)}


def choose(capability: tuple[int, int], half: bool, width: int, keys: int) -> Tiling:
    """`width` is the depth, as a power of two."""
    if width <= 64 and keys <= (64 if half else 32):
        return next(tiling for size, tiling in LONE.items() if keys <= size)
    return (HOPPER if capability == (9, 0) else COMPACT)["half" if half else "full", max(width, 64)]

"""Holds some of the user's batches out, and repeats the others."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from sparse_attn.sparsifying.divergence import Batch

MOST_HELD_OUT = 32
_ONE_IN = 5
_MOST_BYTES = 2**30


class Batches:
    """The first pass is remembered, so a generator can be repeated, and shuffling leaks nothing held out."""

    def __init__(self, source: Iterable[Batch], name: str = "batches") -> None:
        if isinstance(source, Mapping | Tensor | str) or not hasattr(source, "__iter__"):
            raise TypeError(f"{name} must be an iterable of dicts, but is a {type(source).__name__}")
        self.source, self.name, self.rest = source, name, iter(source)
        self.first: list[Batch] = []
        self.size = 0
        for batch in itertools.islice(self.rest, _ONE_IN * MOST_HELD_OUT):
            self.first.append(self._checked(batch))
            self.size += size_of(dict(batch))
            if self.size > _MOST_BYTES and len(self.first) > 1:
                break
        if not self.first:
            raise ValueError(f"{name} is empty")

    def candidates(self) -> list[Batch]:
        """Those that may be held out, in an order in which the first few are spread widely."""
        spaced = self.first[::_ONE_IN]
        return [spaced[n] for n in sorted(range(len(spaced)), key=lambda n: f"{n:08b}"[::-1])]

    def training(self, held_out: list[Batch]) -> Iterator[Batch]:
        """It ends only with a generator that was too large to remember."""
        held = set(map(digest, held_out))
        seen = [batch for batch in self.first if digest(batch) not in held] or list(self.first)
        yield from seen
        for batch in self.rest:
            self.size += size_of(dict(self._checked(batch)))
            if self.size <= _MOST_BYTES:
                seen.append(batch)
            yield batch
        if self.size <= _MOST_BYTES:
            yield from itertools.cycle(seen)
        repeats = True
        while repeats:
            repeats = False
            for batch in map(self._checked, self.source):
                if digest(batch) not in held:
                    repeats = True
                    yield batch

    def _checked(self, batch: Any) -> Batch:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"{self.name} holds a {type(batch).__name__}, but each must be a dict of the model's "
                'arguments, such as {"input_ids": ids}'
            )
        return batch


def size_of(tree: Any) -> int:
    """In bytes."""
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def digest(tree: Mapping[str, Any]) -> str:
    """Of the shapes, and a sample of the values."""
    found = hashlib.sha256()
    for leaf in tree_leaves(dict(tree)):
        if isinstance(leaf, Tensor):
            sample = leaf.detach().flatten()[:: leaf.numel() // 1024 + 1]
            found.update(repr((tuple(leaf.shape), sample.tolist())).encode())
    return found.hexdigest()

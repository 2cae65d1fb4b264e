"""Finds out which tokens each attention call reads and updates, and holds the paths that reach them.

The tokens that layers update in turn are a stream. A stack has one. An encoder-decoder has two: the current
one reads the source, which no longer changes. The context of a SparseTransformer is a source too.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn._call import Operands, accumulation_dtype
from sparse_attn._gates import Site
from sparse_attn.graphs.lineage import Lineage, Mark, descends_in_graph
from sparse_attn.ops.counts import Counts


class WiringError(RuntimeError):
    """The paths cannot be counted. Each layer's edges can still be recorded."""


def _not_a_stack(cause: str) -> WiringError:
    return WiringError(
        f"record_paths counts the paths through one stack of layers, or one encoder and its decoder, but "
        f"{cause}. Record each stack in a block of its own"
    )


class Stream(NamedTuple):
    counts: Counts
    padding: Tensor | None = None
    mark: Mark = None  # What a tensor must descend from to hold these tokens.

    def holding(self, counts: Counts) -> "Stream":
        return Stream(counts, self.padding, self.mark)

    def size(self) -> int:
        return self.counts.values.shape[1]


class Route(NamedTuple):
    own: Stream
    keys: Counts
    crossing: bool


# Counts the last call again, for the given tokens, and returns the paths after it.
Recount = Callable[[Counts], Counts]


class Wiring:
    def __init__(self, matrix: bool, lineage: Lineage | None, numbers_tokens: bool) -> None:
        self.matrix, self.lineage = matrix, lineage
        self.current: Stream | None = None
        self.before: Stream | None = None  # The current stream, as the last call found it.
        self.source: Stream | None = None
        self.source_was_read = self.source_is_context = False
        # Only on request: code that is compiled layer by layer would be compiled anew for each length.
        self.crossings: list[bool] | None = [] if numbers_tokens else None
        self.source_calls = 0

    def route(self, x: Operands, site: Site, takes_context: bool, recount: Recount) -> Route:
        queries, keys = x.q.shape[2], x.k.shape[2] - site.learnt_keys
        context = keys - queries if takes_context else 0
        crossing = not takes_context and (self._crosses(x) if site.crossing is None else site.crossing)
        if not crossing and queries != keys - context:
            raise WiringError(
                "record_paths cannot count paths through a key-value cache, or through keys that join the "
                "queries with other tokens. Pass the whole sequence, with use_cache=False"
            )
        if self.current is None:
            if crossing and queries == keys and torch.compiler.is_compiling():
                raise WiringError(
                    "Under torch.compile, record_paths knows self-attention by its query and key being one "
                    "tensor. Pass the same tensor for both"
                )
            self.current = Stream(self._start(x, queries))
            if crossing:
                self._add_source(x, keys)
        elif x.q.shape[0] != self.current.counts.values.shape[0]:
            raise _not_a_stack("its layers see batches of different sizes")
        elif crossing:
            self._route_crossing(self.current, x, keys, recount)
        elif not self._follows(x.q, queries, self.current):
            if context and (context != self.current.size() or self._descends(x.k, self.current) is False):
                raise _not_a_stack("a layer does not follow the one before it")
            self._add_target(self.current, x, is_context=context > 0)
        if context and self.source is None:
            self._add_source(x, context, is_context=True)

        read = self.current.counts
        if crossing or context:
            assert self.source is not None
            if self.source_is_context == crossing or (context and context != self.source.size()):
                raise _not_a_stack("a layer reads a third sequence")
            self.source_was_read = True
            read = self.source.counts if crossing else read.followed_by(self.source.counts)
        if self.crossings is not None:
            self.crossings.append(crossing)
        return Route(self.current, read, crossing)

    def advance(self, counts: Counts, padding: Tensor | None, x: Operands, out: Tensor) -> None:
        """Takes the paths after the call that was routed last."""
        compiling = torch.compiler.is_compiling()
        mark = out if compiling else None if self.lineage is None else self.lineage.mark(out, x)
        self.before, self.current = self.current, Stream(counts, padding, mark)

    def finish(self) -> Stream:
        if self.current is None:
            raise RuntimeError("record_paths saw no sparse attention run in this call of the model")
        if self.source is not None and not self.source_was_read:
            raise _not_a_stack("a layer does not follow the one before it")
        return self.current

    def columns(self) -> list[tuple[int, int]]:
        """For each call, the columns of the path matrix at which its queries and its keys begin."""
        assert self.crossings is not None
        own, source = 0, 0 if self.source is None else self.source.size()
        own, source = (0, self.finish().size()) if self.source_is_context else (source, 0)
        return [
            (source, source) if index < self.source_calls else (own, source if crossing else own)
            for index, crossing in enumerate(self.crossings)
        ]

    def _crosses(self, x: Operands) -> bool:
        """For a layer that sees only q, k and v."""
        if self.current is not None:
            queries, keys = self._descends(x.q, self.current), self._descends(x.k, self.current)
            if queries or keys:
                return queries != keys
        if self.lineage is None or torch.compiler.is_compiling():
            return self.source is not None and x.q.shape[2] != x.k.shape[2]
        first, second = self.lineage.inputs_of(x.q), self.lineage.inputs_of(x.k)
        # One side may take a further input, such as a cache or a condition.
        return first != second and not (first and second and (first & second) in (first, second))

    def _route_crossing(self, current: Stream, x: Operands, keys: int, recount: Recount) -> None:
        queries_descend, keys_descend = self._descends(x.q, current), self._descends(x.k, current)
        if queries_descend and keys_descend:
            raise _not_a_stack("a layer's queries and keys differ, yet share a stack")
        queries_follow = self._follows(x.q, x.q.shape[2], current) and not keys_descend
        if self.source is not None:
            if not (queries_follow and self._follows(x.k, keys, self.source)):
                raise _not_a_stack("a layer reads a third sequence")
        elif not queries_follow:
            if not self._follows(x.k, keys, current):
                raise _not_a_stack("a layer does not follow the one before it")
            self._add_target(current, x)
        elif self._began_a_decoder(current, x, keys):
            assert self.before is not None
            target = self._add_target(self.before, x)
            self.current, self.source_calls = current.holding(recount(target)), self.source_calls - 1
        else:
            self._add_source(x, keys)

    def _began_a_decoder(self, current: Stream, x: Operands, keys: int) -> bool:
        """Whether the last call was counted with the encoder only because its origin was unknown."""
        if self.before is None or keys != current.size():
            return False
        if self._descends(x.k, current) is None:
            return not self._descends(x.q, self.before)
        return bool(self._descends(x.k, self.before)) and self._descends(x.q, self.before) is False

    def _add_source(self, x: Operands, count: int, is_context: bool = False) -> None:
        assert self.current is not None
        mark = None
        if self.lineage is not None and not is_context and not torch.compiler.is_compiling():
            mark = self.lineage.inputs_of(x.k)
            if mark is None:
                raise _not_a_stack("a layer reads an earlier state of its own stack")
        self._pair(Stream(self._start(x, count), None, mark), self.current, is_context)

    def _add_target(self, source: Stream, x: Operands, is_context: bool = False) -> Counts:
        if self.source is not None:
            raise _not_a_stack("a layer starts a third sequence")
        if self.crossings is not None:
            self.source_calls = len(self.crossings)
        return self._pair(source, Stream(self._start(x, x.q.shape[2])), is_context)

    def _pair(self, source: Stream, target: Stream, is_context: bool) -> Counts:
        """An encoder's columns come first, and those of a context last."""
        of_source, of_target = (0, target.size()), (source.size(), 0)
        if is_context:
            of_source, of_target = (target.size(), 0), (0, source.size())
        self.source, self.source_is_context = source.holding(source.counts.widened(*of_source)), is_context
        self.current = target.holding(target.counts.widened(*of_target))
        return self.current.counts

    def _start(self, x: Operands, count: int) -> Counts:
        like = x.q.new_zeros(0, dtype=accumulation_dtype(x.q.dtype))
        return Counts.start(like, x.q.shape[0], count, self.matrix)

    def _follows(self, tensor: Tensor, count: int, stream: Stream) -> bool:
        """Whether `count` tokens are the stream's. If their origin is unknown, their number decides."""
        descends = self._descends(tensor, stream)
        if descends and count != stream.size() and stream is self.current:
            raise _not_a_stack("the number of tokens changes between two layers")
        return count == stream.size() and descends is not False

    def _descends(self, tensor: Tensor, stream: Stream) -> bool | None:
        if torch.compiler.is_compiling():
            return descends_in_graph(tensor, stream.mark) if isinstance(stream.mark, Tensor) else None
        if self.lineage is None or not isinstance(stream.mark, int):
            return None
        return self.lineage.descends(tensor, stream.mark)

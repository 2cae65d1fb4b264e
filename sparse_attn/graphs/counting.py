"""Counts the paths through one call of a model, layer by layer.

The tokens that layers update in turn are a stream. A stack has one. An encoder-decoder has two: the current
one reads the source, which no longer changes.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn._gates import Site, run

_MOST_BITS = 60  # Counts are kept below 2^60, which leaves float32 room for another layer and for the sum.
_NOT_A_STACK = (
    "record_paths counts the paths through one stack of layers, or one encoder and its decoder, but {}. "
    "Record each stack in a block of its own"
)


class Stream(NamedTuple):
    paths: Tensor  # [B, N, R], in units of 2^exponent.
    padding: Tensor | None = None
    node: Any = None  # The autograd node of the last layer's output, if there is one.

    def holding(self, paths: Tensor) -> "Stream":
        """Not `_replace`, whose result torch 2.11 cannot hand out of compiled code."""
        return Stream(paths, self.padding, self.node)


class Totals(NamedTuple):
    """Means over the batch, in float64 where the device has it."""

    paths: Tensor
    log_paths: Tensor
    penalty: Tensor
    matrix: Tensor | None


class PathCount:
    exponent: Tensor  # [B, 1, 1]
    penalties: Tensor  # Their sum over the layers, and the number of layers.

    def __init__(self, matrix: bool) -> None:
        self.matrix = matrix
        self.current: Stream | None = None
        self.source: Stream | None = None
        self.source_was_read = False
        self.last: tuple[Stream, Operands, Options, str] | None = None

    def attend(self, x: Operands, options: Options, backend: str, site: Site) -> AttentionResult:
        """Returns what `run` would. Recording changes neither a layer's output nor the generator."""
        # Checkpointing repeats a layer after the block has ended, and must find the same saved tensors. So
        # there the paths get a pass of their own, as they do where the caller counts paths itself.
        alone = run(x, options, backend) if _saved_tensors_are_hooked() or x.paths is not None else None
        with unhooked():
            own, keys = self._route(x, site)
            padding = own.padding if site.crossing else site.key_padding
            if padding is not None and _is_cheap_to_read(padding) and not padding.any():
                padding = None
            counting = x._replace(paths=F.pad(keys.paths, (0, 0, 0, site.learnt_keys)))
            counted = run(
                counting if alone is None else _without_values(counting),
                options._replace(penalty=options.penalty or padding is None),
                backend,
            )
            penalty = counted.logit_penalty if padding is None else _penalty(x, options, backend, padding)
            assert counted.paths is not None
            assert penalty is not None
            self.penalties = self.penalties + torch.stack([_mean(penalty), penalty.new_ones(())])
            result = counted if alone is None else alone
            node = None if torch.compiler.is_compiling() else result.out.grad_fn
            self.current = Stream(own.paths + counted.paths, padding, node)
            self.last = None if self.source is not None else (own, Operands(*x), Options(*options), backend)
        return result if alone is not None else result._replace(paths=None)

    def finish(self) -> Totals:
        if self.current is None:
            raise RuntimeError("record_paths saw no sparse attention run in this call of the model")
        if self.source is not None and not self.source_was_read:
            raise RuntimeError(_NOT_A_STACK.format("a layer does not follow the one before it"))
        paths, padding, _ = self.current
        paths = paths if padding is None else paths.masked_fill(padding[..., None], 0)
        wide = torch.float32 if paths.is_mps else torch.float64  # Apple's GPUs have no float64.
        exponent, counts = self.exponent.to(wide), paths.sum((1, 2), keepdim=True).to(wide)
        unit = exponent.exp2().clamp(max=torch.finfo(wide).max)  # Infinity would turn zeros into NaN.
        matrix = (paths * unit).to(paths.dtype) if self.matrix else None
        # Only a sequence of nothing but padding has no path.
        logarithms = counts.clamp(min=1).log() + math.log(2) * exponent
        penalty = (self.penalties[0] / self.penalties[1]).to(wide)
        return Totals(_mean(counts * unit), _mean(logarithms), penalty, matrix)

    def _route(self, x: Operands, site: Site) -> tuple[Stream, Stream]:
        """Finds the streams of a call's queries and keys."""
        batch, queries, keys = x.q.shape[0], x.q.shape[2], x.k.shape[2] - site.learnt_keys
        if not site.crossing and queries != keys:
            raise RuntimeError(
                "record_paths cannot count paths through a key-value cache, or through keys that join the "
                "queries with other tokens. Pass the whole sequence, with use_cache=False"
            )
        if self.current is None:
            self.exponent = x.q.new_zeros(batch, 1, 1, dtype=accumulation_dtype(x.q.dtype))
            self.penalties = self.exponent.new_zeros(2)
            self.current = self._start(queries, 0, 0)
            if site.crossing and queries == keys and torch.compiler.is_compiling():
                raise RuntimeError(
                    "Under torch.compile, record_paths knows self-attention by its query and key being one "
                    "tensor. Pass the same tensor for both"
                )
            if site.crossing:
                self._add_source(self.current, keys)
        elif batch != len(self.exponent):
            raise RuntimeError(_NOT_A_STACK.format("its layers see batches of different sizes"))
        elif site.crossing:
            self._route_crossing(self.current, x, queries, keys)
        elif not _follows(x.q, queries, self.current):
            self._add_target(self.current, queries)
        self.source_was_read = self.source_was_read or site.crossing
        return self._rescale(site.crossing)

    def _route_crossing(self, current: Stream, x: Operands, queries: int, keys: int) -> None:
        queries_follow, keys_follow = _follows(x.q, queries, current), _follows(x.k, keys, current)
        if _descends(x.q, current) and _descends(x.k, current):
            raise RuntimeError(_NOT_A_STACK.format("a layer's queries and keys differ, yet share a stack"))
        if self.source is not None:
            if not (queries_follow and _follows(x.k, keys, self.source)):
                raise RuntimeError(_NOT_A_STACK.format("a layer reads a third sequence"))
        elif queries_follow and keys_follow:
            # Equal lengths and no autograd graph: the self-attention just counted was the decoder's first.
            assert self.last is not None
            before, last, options, backend = self.last
            target = self._add_target(before, queries)
            last = last._replace(paths=F.pad(target.paths, (0, 0, 0, last.k.shape[2] - queries)))
            arriving = run(_without_values(last), options._replace(penalty=False), backend).paths
            assert arriving is not None
            self.current = current.holding(target.paths + arriving)
        elif queries_follow:
            self._add_source(current, keys)
        elif keys_follow:
            self._add_target(current, queries)
        else:
            raise RuntimeError(_NOT_A_STACK.format("a layer does not follow the one before it"))

    def _add_source(self, target: Stream, count: int) -> None:
        self.source = self._start(count, 0, target.paths.shape[2])
        self.current = self._widen(target, count, 0)

    def _add_target(self, source: Stream, count: int) -> Stream:
        if self.source is not None:
            raise RuntimeError(_NOT_A_STACK.format("a layer starts a third sequence"))
        self.source, self.current = (
            self._widen(source, 0, count),
            self._start(count, source.paths.shape[2], 0),
        )
        return self.current

    def _start(self, count: int, left: int, right: int) -> Stream:
        ones = self.exponent.new_ones(count)
        paths = (ones.diag() if self.matrix else ones[:, None]) * (-self.exponent).exp2()
        return self._widen(Stream(paths), left, right)

    def _widen(self, stream: Stream, left: int, right: int) -> Stream:
        return stream.holding(F.pad(stream.paths, (left, right))) if self.matrix else stream

    def _rescale(self, crossing: bool) -> tuple[Stream, Stream]:
        """Divides by a power of two, which is exact, where the counts grow large."""
        assert self.current is not None
        total = self.current.paths.detach().sum((1, 2), keepdim=True)
        bits = (total.log2().ceil() - _MOST_BITS).clamp(min=0)
        self.exponent, factor = self.exponent + bits, (-bits).exp2()
        own = self.current.holding(self.current.paths * factor)
        if self.source is None:
            return own, own
        self.source = self.source.holding(self.source.paths * factor)
        return own, self.source if crossing else own


def unhooked() -> AbstractContextManager:
    """Hides from checkpointing the tensors that autograd saves within it."""
    if not _saved_tensors_are_hooked():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _saved_tensors_are_hooked() -> bool:
    if torch.compiler.is_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _follows(tensor: Tensor, count: int, stream: Stream) -> bool:
    """Whether `count` tokens are those of `stream`. Without an autograd graph, their number decides."""
    descends, same_count = _descends(tensor, stream), count == stream.paths.shape[1]
    if descends and not same_count:
        raise RuntimeError(_NOT_A_STACK.format("the number of tokens changes between two layers"))
    return same_count and descends is not False


def _descends(tensor: Tensor, stream: Stream) -> bool | None:
    """Whether `tensor` was computed from the stream's last layer. None if autograd does not know."""
    # After a graph break, the compiler may take up this function on its own.
    if torch.compiler.is_compiling() or stream.node is None or tensor.grad_fn is None:
        return None
    oldest, seen = stream.node._sequence_nr(), set()
    nodes: list[Any] = [tensor.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is stream.node:
            return True
        if node is not None and node not in seen and node._sequence_nr() > oldest:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False


def _penalty(x: Operands, options: Options, backend: str, padding: Tensor) -> Tensor | None:
    """Of the real queries. The layer's own pass cannot leave the others out: it must give their rows."""
    real = ~padding if x.query_mask is None else ~padding & x.query_mask
    options = options._replace(gates="open", dropout_p=0.0, penalty=True, return_edges=False)
    return run(_without_values(x)._replace(paths=None, query_mask=real), options, backend).logit_penalty


def _without_values(x: Operands) -> Operands:
    return x._replace(v=x.v.new_empty(*x.v.shape[:3], 0))


def _is_cheap_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _mean(values: Tensor) -> Tensor:
    return (values / max(len(values), 1)).sum()

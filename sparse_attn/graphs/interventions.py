"""Ablates chosen edges, or patches them with what they carried in another run."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._gates import Site
from sparse_attn.backends import reference
from sparse_attn.graphs.edges import Choice, Edges, chosen, fits, region
from sparse_attn.graphs.watching import (
    Place,
    Run,
    Watcher,
    is_in_a_function,
    is_watched,
    saved_tensors_are_hooked,
    watch,
)
from sparse_attn.ops import checks

Chosen = Edges | Iterable[tuple[Choice, ...]]


class Call(NamedTuple):
    """One call of a layer, and what came of it."""

    x: Operands
    options: Options
    result: AttentionResult

    def weights(self) -> Tensor:
        """[B, H, Nq, Nk]"""
        assert self.result.edges is not None
        return reference.weights(self.x, self.options, self.result.edges)[..., : self.x.k.shape[2]]

    def values(self) -> Tensor:
        """[B, H, Nk, Dv]. Padding may hold NaN, which a weight of zero would not stop."""
        assert self.result.edges is not None
        values = self.x.v.repeat_interleave(self.x.q.shape[1] // self.x.v.shape[1], 1)
        return torch.where(self.result.edges.any(2)[..., None], values, 0)


class Selection:
    """Gives the mask of the chosen edges for each call of a layer."""

    def __init__(self, edges: Chosen, complement: bool) -> None:
        checks.check_flags(complement=complement)
        self.complement = complement
        self.edges = edges if isinstance(edges, Edges) else None
        self.places = [] if isinstance(edges, Edges) else list(map(_check_place, edges))

    def mask(self, index: int, x: Operands, place: Place, site: Site) -> Tensor:
        shape = [*x.q.shape[:3], x.k.shape[2]]
        if self.edges is None:
            mask = torch.zeros(shape[1:], dtype=torch.bool, device="cpu")
            cached = not (site.crossing or place.takes_context) and shape[2] != shape[3] - site.learnt_keys
            for layer, head, query, key in self.places:
                if layer is None or layer == index:
                    if cached and query is not None and site.crossing is not None:
                        raise ValueError(
                            "With a key-value cache, no query can be chosen. Pass use_cache=False"
                        )
                    mask |= region(shape, head, query, key)
        elif index >= len(self.edges):
            raise ValueError(f"The edges have {len(self.edges)} layers, but the model calls more")
        elif not fits((mask := self.edges[index]).shape, shape):
            raise ValueError(
                f"The edges of layer {index} are {list(mask.shape)}, but in this call they are "
                f"{shape}. Pass as many tokens as were recorded"
            )
        return (mask ^ self.complement).to(x.q.device)

    def check_length(self, layers: int) -> None:
        if self.edges is not None and layers != len(self.edges):
            raise ValueError(f"The edges have {len(self.edges)} layers, but the model called {layers}")
        for layer, *_ in self.places:
            chosen("layer", layer, layers)


def _check_place(place: Any) -> tuple[Choice, ...]:
    if not isinstance(place, Sequence) or not 1 <= len(place) <= 4:
        raise TypeError(f"edges must be Edges, or a list of (layer, head, query, key), but holds {place!r}")
    layer = None if place[0] is None else checks.check_integer("layer", place[0], 0)
    return layer, *place[1:], *[None] * (4 - len(place))


class Numbering(Watcher):
    """Numbers the layers' calls within each call of the model."""

    def __init__(self, what: str, selection: Selection | None = None) -> None:
        self.what, self.selection, self.index = what, selection, 0

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        self.index = 0
        output = forward(*args, **kwargs)
        if self.selection is not None:
            self.selection.check_length(self.index)
        return output

    def number(self) -> int:
        if is_in_a_function() or (saved_tensors_are_hooked() and torch.is_grad_enabled()):
            raise RuntimeError(
                f"{self.what} cannot work under gradient checkpointing, which would repeat the layer without "
                "it. Turn that off"
            )
        self.index += 1
        return self.index - 1


class Closing(Numbering):
    """The chosen edges' gates stay closed."""

    depth = 0
    selection: Selection

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        return functools.partial(self._attend, inner, self.number(), place, site)

    def _attend(
        self, run: Run, index: int, place: Place, site: Site, x: Operands, options: Options, backend: str
    ) -> AttentionResult:
        mask = self.selection.mask(index, x, place, site)
        if not mask.any():
            return run(x, options, backend)
        intact = run(x, options._replace(return_edges=True), backend)
        assert intact.edges is not None
        # The gates decide as before. A mask in the call would also change the penalty and "all" denominators.
        ablated = reference.attend(x, options._replace(penalty=False), intact.edges & ~mask)
        out = torch.where((intact.edges & mask).any(3, keepdim=True), ablated.out, intact.out)
        return ablated._replace(out=out, logit_penalty=intact.logit_penalty)


class Capture(Numbering):
    """Keeps the layers' calls within a single call of the model."""

    depth = 3

    def __init__(self, what: str, function: str, differentiable: bool = False) -> None:
        super().__init__(what)
        self.function, self.differentiable = function, differentiable
        self.calls: list[Call] = []
        self.outputs: list[Tensor] = []

    def run(self, model: nn.Module, function: Callable[[], Any]) -> Any:
        if isinstance(function, nn.Module) or not callable(function):
            raise TypeError(
                f"{self.function} must be a function that calls the model, such as lambda: model(x)"
            )
        with watch(model, self):
            value = function()
        if not self.calls:
            raise ValueError(f"{self.function} must call the model")
        return value

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.calls:
            raise ValueError(f"{self.function} must call the model only once. Put all inputs in one batch")
        return super().call(forward, args, kwargs)

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        self.number()
        return functools.partial(self._attend, inner)

    def _attend(self, run: Run, x: Operands, options: Options, backend: str) -> AttentionResult:
        result = run(x, options._replace(return_edges=True), backend)
        self.calls.append(Call(x, options, result))
        out = result.out
        if self.differentiable:  # Also where the weights are frozen.
            out = out if out.requires_grad else out.detach().requires_grad_()
            self.outputs.append(out)
        return result._replace(out=out, edges=result.edges if options.return_edges else None)


class Replacement(Numbering):
    """The chosen edges deliver nothing, or what they did in the source's run."""

    depth = 2
    selection: Selection

    def __init__(self, what: str, selection: Selection, source: list[Call] | None = None) -> None:
        super().__init__(what, selection)
        self.source = source

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        """Nested blocks share one step, in which the innermost decides first."""
        index = self.number()

        def choose(x: Operands) -> tuple[Tensor, Call | None]:
            other = None if self.source is None else counterpart(self.source, index, x)
            return self.selection.mask(index, x, place, site), other

        step = inner if isinstance(inner, _Replacing) else _Replacing(inner, [])
        return _Replacing(step.run, [choose, *step.choices])


@dataclass
class _Replacing:
    run: Run
    choices: list[Callable[[Operands], tuple[Tensor, Call | None]]]

    def __call__(self, x: Operands, options: Options, backend: str) -> AttentionResult:
        replaced, delivered = x.q.new_zeros((), dtype=torch.bool), x.q.new_zeros(())
        for mask, other in (choose(x) for choose in self.choices):
            if other is not None and mask.any():
                delivered = delivered + (other.weights() * (mask & ~replaced)) @ other.values()
            replaced = replaced | mask
        if not replaced.any():
            return self.run(x, options, backend)
        own = Call(x, options, self.run(x, options._replace(return_edges=True), backend))
        mixed = (own.weights() * ~replaced) @ own.values() + delivered
        out = torch.where(replaced.any(-1, keepdim=True), mixed.to(own.result.out.dtype), own.result.out)
        return own.result._replace(out=out, edges=own.result.edges if options.return_edges else None)


def counterpart(source: list[Call], index: int, x: Operands) -> Call:
    """The same call of a layer, in the source's run."""
    shapes = [[*y.q.shape[:3], y.k.shape[2]] for y in (x, *(call.x for call in source[index : index + 1]))]
    if len(shapes) < 2 or not fits(shapes[1], shapes[0]):
        found = shapes[1] if len(shapes) == 2 else "missing"
        raise ValueError(
            f"Layer {index} has the pairs {shapes[0]}, but in the source's run they are {found}. Both runs "
            "need the same numbers of tokens"
        )
    return source[index]


def check_unreplaced(what: str, model: nn.Module) -> None:
    if is_watched(model, Replacement):
        raise RuntimeError(
            f"{what} needs the edges as they are. Begin it outside ablate_edges and patch_edges"
        )


def run_source(what: str, model: nn.Module, source: Callable[[], Any]) -> list[Call]:
    check_unreplaced(what, model)
    capture = Capture(what, "source")
    with torch.no_grad():
        capture.run(model, source)
    return capture.calls


@contextmanager
def ablate_edges(
    model: nn.Module, edges: Chosen, *, complement: bool = False, renormalize: bool = False
) -> Iterator[None]:
    """Lets these edges deliver nothing, in this thread's calls of `model` within the block.

    The other edges keep their weights, and every gate goes on deciding from what it is given.

    Args:
        model: The module that you call.
        edges: `Edges`, or a list of (layer, head, query, key). A part that is None or left off stands for
            all, so (1, 3) is a whole head. The last three may also be slices or lists.
        complement: Ablates every edge but these.
        renormalize: Closes the edges' gates instead. Their weight then passes to the query's other edges, as
            under a mask, and a recording shows no path through them.
    """
    checks.check_flags(renormalize=renormalize)
    with watch(
        model, (Closing if renormalize else Replacement)("ablate_edges", Selection(edges, complement))
    ):
        yield


@contextmanager
def patch_edges(
    model: nn.Module, edges: Chosen, source: Callable[[], Any], *, complement: bool = False
) -> Iterator[None]:
    """Lets these edges deliver what they delivered in another run: that run's weight times its value.

    The other edges keep their own weights and values. Patching all pairs of a head thus replaces its output.

    Args:
        model: The module that you call.
        edges: As in `ablate_edges`. A pair that was closed in the source's run delivers nothing.
        source: Calls the model once, on as many tokens, as in `lambda: model(corrupted)`. It runs when the
            block begins. It may hold one sequence, which then serves a whole batch.
        complement: Patches every pair but these.
    """
    selection = Selection(edges, complement)
    with watch(model, Replacement("patch_edges", selection, run_source("patch_edges", model, source))):
        yield

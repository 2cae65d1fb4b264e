"""A set of edges of one call of a model, by layer and head."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn.graphs.layers import Layer
from sparse_attn.ops import checks

if TYPE_CHECKING:
    import networkx  # type: ignore[import-untyped]
    from matplotlib.axes import Axes

Choice = int | slice | Sequence[int] | Tensor | None


class Edge(NamedTuple):
    """In that layer and head, the token at `query` reads the token at `key`."""

    layer: int
    head: int
    query: int
    key: int


class Edges:
    """A set of edges. `edges[layer]` is a bool tensor [B, H, Nq, Nk], and `len(edges)` counts the layers.

    Layers are numbered in the order of their calls, so a shared layer appears once for each. A set with one
    sequence stands for every sequence of a batch. Sets combine with `&`, `|` and `-`.

    Attributes:
        packed: For each layer, uint8 [B, H, Nq, ⌈Nk / 8⌉]. Key j is bit j % 8 of byte j // 8.
        scores: For each layer, the attributions [B, H, Nq, Nk], if the set has any.
    """

    def __init__(self, layers: list[Layer], packed: list[Tensor], scores: list[Tensor] | None = None) -> None:
        self._layers, self.packed, self.scores = layers, packed, scores

    @property
    def names(self) -> list[str]:
        """The name of each layer's module."""
        return [layer.name for layer in self._layers]

    @property
    def density(self) -> float:
        """The share of the pairs that the masks allow."""
        edges = sum(int(_count(bits)) / max(len(bits), 1) for bits in self.packed)
        return edges / (sum(float(layer.pairs) for layer in self._layers) or 1.0)

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) of each head that has an edge."""
        used = (bits.any((0, 2, 3)).nonzero().flatten().tolist() for bits in self.packed)
        return [(layer, head) for layer, heads in enumerate(used) for head in heads]

    def count(self) -> int:
        """The number of edges, in all sequences together."""
        return sum(int(_count(bits)) for bits in self.packed)

    def select(
        self, layer: Choice = None, head: Choice = None, query: Choice = None, key: Choice = None
    ) -> "Edges":
        """The edges at these places. Each is an index, a slice, a list of indices, or None for all."""
        layers = chosen("layer", layer, len(self)).tolist()
        masks = (
            edges & region(edges.shape, head, query, key).to(edges.device) if wanted else edges & False
            for edges, wanted in zip(self, layers, strict=True)
        )
        return self._holding(list(map(pack, masks)))

    def top(self, count: int) -> "Edges":
        """Each sequence's `count` edges with the highest attribution."""
        checks.check_integer("count", count, 0)
        if self.scores is None:
            raise ValueError("These edges have no scores. Take them from attribute_edges or find_circuit")
        if len({len(scores) for scores in self.scores}) > 1:
            raise ValueError(
                "The layers see batches of different sizes, so a sequence has no edges of its own"
            )
        present = torch.cat([edges.flatten(1) for edges in self], 1)
        scores = torch.cat([part.flatten(1) for part in self.scores], 1).masked_fill(~present, -torch.inf)
        best = scores.topk(min(count, scores.shape[1]), 1).indices
        parts = torch.zeros_like(present).scatter(1, best, True).logical_and(present)
        parts = parts.split([part.shape[1:].numel() for part in self.scores], 1)
        return self._holding(
            [pack(part.view_as(like)) for part, like in zip(parts, self.scores, strict=True)]
        )

    def tolist(self, sequence: int = 0) -> list[Edge]:
        """One sequence's edges. Those with the highest attribution come first, if there are scores."""
        return [edge for edge, _ in self._scored(sequence)]

    def to_networkx(self, tokens: Sequence[Any] | None = None, sequence: int = 0) -> "networkx.MultiDiGraph":
        """One sequence's graph, in which information flows along the arrows.

        The node (l, t) is token t after l layers, and has the attributes `level`, `position` and `token`.
        Tokens are numbered as the columns of the path matrix. An edge has `kind="attention"`, `layer`,
        `head` and, if there are scores, `score`. One with `kind="residual"` carries a token past a layer.

        Args:
            tokens: A label for each token.
            sequence: Its index in the batch.
        """
        from sparse_attn.graphs.export import to_networkx

        shapes = [bits.shape for bits in self.packed]
        return to_networkx(self._layers, shapes, self._scored(sequence), tokens)

    def draw(
        self, tokens: Sequence[Any] | None = None, sequence: int = 0, ax: "Axes | None" = None
    ) -> "Axes":
        """Draws one sequence's edges over its tokens, with a colour for each head, and returns the axes."""
        from sparse_attn.graphs.export import draw

        return draw(self.to_networkx(tokens, sequence), ax)

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, layer: int) -> Tensor:
        return _unpack(self.packed[operator.index(layer)], self._layers[layer].keys)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __and__(self, other: "Edges") -> "Edges":
        return self._combine(other, operator.and_)

    def __or__(self, other: "Edges") -> "Edges":
        return Edges(self._layers, self._combine(other, operator.or_).packed)

    def __sub__(self, other: "Edges") -> "Edges":
        return self._combine(other, lambda own, others: own & ~others)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._summary()})"

    def _summary(self) -> str:
        heads = sum(bits.shape[1] for bits in self.packed)
        return f"{self.count()} edges, {self.density:.1%} of the pairs, in {len(self.heads)} of {heads} heads"

    def _holding(self, packed: list[Tensor]) -> "Edges":
        result = Edges(self._layers, packed)
        if self.scores is not None:
            result.scores = [scores * edges for scores, edges in zip(self.scores, result, strict=True)]
        return result

    def _combine(self, other: "Edges", combine: Callable[[Tensor, Tensor], Tensor]) -> "Edges":
        if not isinstance(other, Edges):
            raise TypeError(f"Edges combine only with Edges, but got {type(other).__name__}")
        own, theirs = self._shapes(), other._shapes()
        if len(own) != len(theirs) or not all(
            fits(a, b) or fits(b, a) for a, b in zip(own, theirs, strict=True)
        ):
            raise ValueError(f"The two sets come from different calls: their layers are {own} and {theirs}")
        return self._holding(list(map(combine, self.packed, other.packed)))

    def _shapes(self) -> list[list[int]]:
        return [[*bits.shape[:3], layer.keys] for bits, layer in zip(self.packed, self._layers, strict=True)]

    def _scored(self, sequence: int) -> list[tuple[Edge, float | None]]:
        found: list[tuple[Edge, Any]] = []
        for index, (bits, layer) in enumerate(zip(self.packed, self._layers, strict=True)):
            row = int(chosen("sequence", operator.index(sequence), len(bits)).nonzero())
            edges = _unpack(bits[row], layer.keys)
            places = [Edge(index, *place) for place in edges.nonzero().tolist()]
            scores = [None] * len(places) if self.scores is None else self.scores[index][row][edges].tolist()
            found += zip(places, scores, strict=True)
        return found if self.scores is None else sorted(found, key=lambda pair: -(pair[1] or 0))


def fits(shape: Sequence[int], call: Sequence[int]) -> bool:
    return list(shape[1:]) == list(call[1:]) and shape[0] in (1, call[0])


def region(shape: Sequence[int], head: Choice, query: Choice, key: Choice) -> Tensor:
    """Bool [H, Nq, Nk], for edges of that shape."""
    heads, queries, keys = map(chosen, ("head", "query", "key"), (head, query, key), shape[1:])
    return heads[:, None, None] & queries[:, None] & keys


def chosen(name: str, choice: Choice, size: int) -> Tensor:
    mask = torch.zeros(size, dtype=torch.bool, device="cpu")
    index = list(choice) if isinstance(choice, Sequence) else slice(None) if choice is None else choice
    try:
        mask[index.cpu() if isinstance(index, Tensor) else index] = True
    except (IndexError, TypeError, ValueError):
        raise IndexError(f"{name} must be an index from 0 to {size - 1}, but is {choice!r}") from None
    return mask


def pack(edges: Tensor) -> Tensor:
    padded = F.pad(edges, (0, -edges.shape[-1] % 8))
    return (padded.unflatten(-1, (padded.shape[-1] // 8, 8)) * _bits(edges)).sum(-1, dtype=torch.uint8)


def _unpack(packed: Tensor, keys: int) -> Tensor:
    return (packed[..., None] & _bits(packed)).bool().flatten(-2)[..., :keys]


def _bits(like: Tensor) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=like.device)


def _count(packed: Tensor) -> Tensor:
    return torch.stack([(packed & bit).count_nonzero() for bit in _bits(packed)]).sum()

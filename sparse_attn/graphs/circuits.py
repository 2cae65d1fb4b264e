"""Attributes a metric to a model's edges, and searches for the fewest edges that keep it."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.graphs.edges import Edges, pack
from sparse_attn.graphs.interventions import (
    Call,
    Capture,
    Replacement,
    Selection,
    check_unreplaced,
    counterpart,
    run_source,
)
from sparse_attn.graphs.layers import Layer
from sparse_attn.graphs.record import record_paths
from sparse_attn.graphs.watching import evaluating, watch
from sparse_attn.ops import checks

_MOST_MEASURED = 256  # Each of a circuit's scores takes a run of the model.
_PATIENCE = 32  # A sweep ends when so many edges in a row, the least important ones, cannot be spared.


class Circuit(Edges):
    """What `find_circuit` returns: `Edges` of one sequence, which stand for the whole batch.

    Its `scores` say by how much `metric` falls without each edge. They are measured for up to 256 edges, and
    estimated as in `attribute_edges` for more.

    Attributes:
        metric: The metric with only the circuit in place.
        full: The metric of the whole model.
        empty: The metric with every edge ablated, or patched.
    """

    metric: float
    full: float
    empty: float

    @property
    def share(self) -> float:
        """(metric - empty) / (full - empty)."""
        return (self.metric - self.empty) / (self.full - self.empty)

    def _summary(self) -> str:
        return f"{super()._summary()}, keeping {self.share:.1%} of the metric"


def attribute_edges(
    model: nn.Module, metric: Callable[[], Tensor], source: Callable[[], Any] | None = None
) -> Edges:
    """Estimates, for every edge, by how much the metric would fall if that edge alone were ablated.

    The estimate is of first order, with the later gates held fixed, so one backward pass serves all edges.
    The model runs in eval(), with thresholded gates, and is left as it was.

    Args:
        model: The module that `metric` calls.
        metric: Calls the model once and returns a scalar, as in `lambda: model(x)[:, -1, answer].mean()`.
        source: As in `patch_edges`. With it, the estimate is for patching the edge.

    Returns:
        The open edges of each sequence, with their `scores`. With a source, also those open in its run.
    """
    with _experiment("attribute_edges", model, metric, source) as experiment:
        scores, open_edges = experiment.attribute()
    return Edges(experiment.layers, list(map(pack, open_edges)), scores)


def find_circuit(
    model: nn.Module, metric: Callable[[], Tensor], keep: float = 0.9, source: Callable[[], Any] | None = None
) -> Circuit:
    """Searches for the fewest edges that keep a share of the metric while all others are ablated.

    The search is greedy. It removes the edges of least attribution, checks each removal by running the model,
    and attributes again. So the share is measured, and from a circuit of up to 32 edges no single one can be
    spared. All sequences of the batch get one circuit, so their tokens should play the same roles.

    Args:
        model: The module that `metric` calls.
        metric: As in `attribute_edges`. It may also be a loss.
        keep: The share to keep. It is 0 without any edge, and 1 for the whole model.
        source: As in `patch_edges`. With it, the edges outside the circuit are patched.
    """
    keep = checks.check_number("keep", keep, 0, 1)
    with _experiment("find_circuit", model, metric, source) as experiment:
        kept = torch.ones(sum(map(math.prod, experiment.shapes)), dtype=torch.bool, device="cpu")
        full, empty = experiment.measure(kept), experiment.measure(~kept)
        if math.isclose(full, empty, rel_tol=1e-6):
            raise ValueError(
                f"The metric is {full:g} with all edges and with none, so no circuit explains it"
            )
        search = _Search(
            experiment, lambda trial: (experiment.measure(trial) - empty) / (full - empty) >= keep
        )
        kept = ~kept if keep == 0 else search.run(kept)
        value, scores = experiment.measure(kept), experiment.scores(kept) * kept
        if kept.sum() <= _MOST_MEASURED:
            for edge in kept.nonzero():
                scores[edge] = value - experiment.measure(kept.index_fill(0, edge, False))
    circuit = Circuit(experiment.layers, list(map(pack, experiment.split(kept))), experiment.split(scores))
    circuit.metric, circuit.full, circuit.empty = value, full, empty
    return circuit


class _Experiment:
    """Runs the metric with some edges in place. A circuit is one flat bool tensor for all layers."""

    def __init__(self, what: str, model: nn.Module, metric: Callable[[], Tensor], source: list[Call] | None):
        self.what, self.model, self.metric, self.source = what, model, metric, source
        with torch.no_grad(), record_paths(model, edges=True) as record:
            _check_value(Capture(what, "metric").run(model, metric))
        assert record.edges is not None
        self.layers: list[Layer] = record.edges._layers
        self.shapes = [(1, *shape[1:]) for shape in record.edges._shapes()]
        self.devices = [bits.device for bits in record.edges.packed]

    def measure(self, kept: Tensor) -> float:
        with torch.no_grad(), self._only(kept):
            return _check_value(self.metric()).item()

    def scores(self, kept: Tensor) -> Tensor:
        with self._only(kept):
            return torch.cat([part.sum(0).flatten().cpu() for part in self.attribute()[0]])

    def attribute(self) -> tuple[list[Tensor], list[Tensor]]:
        capture = Capture(self.what, "metric", differentiable=True)
        with torch.enable_grad():
            value = _check_value(capture.run(self.model, self.metric))
            if not value.requires_grad:
                raise ValueError(
                    "The metric has no gradient. Use a smooth one, such as a logit or a log-probability, and "
                    "compute it outside no_grad"
                )
            grads = torch.autograd.grad(value, capture.outputs, materialize_grads=True)
        scores, open_edges = [], []
        with torch.no_grad():
            for index, (call, grad) in enumerate(zip(capture.calls, grads, strict=True)):
                other = None if self.source is None else counterpart(self.source, index, call.x)
                scores.append(_worth(call, grad) - (0 if other is None else _worth(other, grad)))
                edges: Any = call.result.edges
                open_edges.append(edges if other is None else edges | other.result.edges)
        return scores, open_edges

    def split(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split(list(map(math.prod, self.shapes))), self.shapes, self.devices, strict=True)
        return [part.view(shape).to(device) for part, shape, device in parts]

    def _only(self, kept: Tensor) -> AbstractContextManager:
        others = Selection(Edges(self.layers, list(map(pack, self.split(kept)))), complement=True)
        return watch(self.model, Replacement(self.what, others, self.source))


@contextmanager
def _experiment(
    what: str, model: nn.Module, metric: Callable[[], Tensor], source: Callable[[], Any] | None
) -> Iterator[_Experiment]:
    check_unreplaced(what, model)
    with evaluating(model), torch.inference_mode(False):
        yield _Experiment(what, model, metric, None if source is None else run_source(what, model, source))


class _Search:
    """Backward elimination, in steps that double after a success and halve after a failure."""

    def __init__(self, experiment: _Experiment, holds: Callable[[Tensor], bool]) -> None:
        self.experiment, self.holds = experiment, holds

    def run(self, kept: Tensor) -> Tensor:
        """An edge that was needed may not be once others are gone, so the sweeps repeat."""
        while not torch.equal(smaller := self._sweep(kept), kept):
            kept = smaller
        return kept

    def _sweep(self, kept: Tensor) -> Tensor:
        untried, step, failures = kept.clone(), len(kept), 0
        sizes = self.experiment.scores(kept).abs()
        while failures < _PATIENCE and untried.any():
            candidates = untried.nonzero().flatten()
            step = max(1, min(step, len(candidates) // 2))
            removed = candidates[sizes[candidates].argsort(stable=True)[:step]]
            if self.holds(trial := kept.index_fill(0, removed, False)):
                if sizes[removed].any():  # Else they were closed or unused, and the scores still hold.
                    sizes = self.experiment.scores(trial).abs()
                kept, untried, step, failures = trial, untried & trial, 2 * step, 0
            elif step > 1:
                step //= 2
            else:
                untried[removed], failures = False, failures + 1
        return kept


def _worth(call: Call, grad: Tensor) -> Tensor:
    """⟨grad_i, what key j delivers to query i⟩"""
    return call.weights() * (_widened(grad) @ _widened(call.values()).mT)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _check_value(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = (
            f"shape {list(value.shape)}. Take its mean" if isinstance(value, Tensor) else type(value).__name__
        )
        raise ValueError(f"metric must return a scalar tensor, but returned {found}")
    if not value.isfinite():
        raise ValueError(f"The metric is {value.item()}. It must be finite, also where edges are missing")
    return value

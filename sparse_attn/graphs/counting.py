"""Counts the paths through one call of a model, layer by layer, and collects the logit penalty."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._gates import Site
from sparse_attn.backends.modes import transform
from sparse_attn.graphs.watching import Run, saved_tensors_are_hooked, unhooked
from sparse_attn.graphs.wiring import Wiring
from sparse_attn.ops.counts import Counts, batch_mean


class Losses(NamedTuple):
    """Means over the batch, in float64 where the device has it."""

    paths: Tensor  # The mean count and the mean logarithm.
    penalty: Tensor


class PathCount:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.penalties: Tensor | None = None  # Their sum over the layers, and the number of layers.
        self.zeroes_padding = False
        self.trained: set[int] = set()  # The backward passes that differentiate these paths.
        self.last: tuple[Run, Operands, Options, str] | None = None

    def attend(
        self, run: Run, x: Operands, options: Options, backend: str, site: Site, takes_context: bool
    ) -> AttentionResult:
        """Returns what `run` would. Recording changes neither a layer's output nor the generator."""
        with unhooked():
            own, keys, crossing = self.wiring.route(x, site, takes_context, self._recount)
        # In eval() a layer gives true derivatives, and those of a count are zero.
        lacks_surrogate = torch.is_grad_enabled() and options.gates != "open" and not options.straight_through
        trainable = options._replace(straight_through=True) if lacks_surrogate else options
        has_both = lacks_surrogate and not torch.compiler.is_compiling()
        # Checkpointing repeats a layer after the block has ended, and must find the same saved tensors. So
        # there the paths get a pass of their own, as they do where the caller counts paths itself.
        apart = has_both or saved_tensors_are_hooked() or x.paths is not None
        alone = run(x, options, backend) if apart else None
        with unhooked():
            padding = own.padding if crossing else site.key_padding
            padding = None if padding is None else padding[:, : own.size()]
            if padding is not None and _is_cheap_to_read(padding) and not padding.any():
                padding = None
            counting = _with_paths(x, keys)
            counted = run(
                counting if alone is None or has_both else _without_values(counting),
                trainable._replace(penalty=options.penalty or padding is None),
                backend,
            )
            penalty = (
                counted.logit_penalty if padding is None else _penalty(run, x, options, backend, padding)
            )
            assert penalty is not None
            summand = torch.stack([batch_mean(penalty), penalty.new_ones(())])
            self.penalties = summand if self.penalties is None else self.penalties + summand
            assert counted.paths is not None
            counts = own.counts.plus(keys.holding(counted.paths))
            result = counted._replace(paths=None) if alone is None else alone
            if has_both and counted.paths.requires_grad and not transform():
                result = result._replace(out=_Either.apply(result.out, counted.out, self.trained))
        self.wiring.advance(counts, padding, x, result.out)
        self.zeroes_padding = takes_context
        self.last = (
            None if self.wiring.source is not None else (run, Operands(*x), Options(*trainable), backend)
        )
        return result

    def finish(self) -> tuple[Losses, Tensor | None]:
        """The losses leave padding out. The matrix shows what it reads, since its outputs may be used."""
        counts, padding, _ = self.wiring.finish()
        if not torch.compiler.is_compiling() and counts.values.requires_grad:
            # Backward runs the latest operations first, so this view comes before any layer.
            counts = counts.holding(counts.values.view_as(counts.values))
            counts.values.register_hook(functools.partial(_note_pass, self.trained))
        real = counts if padding is None else counts.holding(counts.values.masked_fill(padding[..., None], 0))
        wide = torch.float32 if counts.values.is_mps else torch.float64  # Apple's GPUs have no float64.
        totals = real.totals(wide)
        assert self.penalties is not None
        penalty = (self.penalties[0] / self.penalties[1]).to(wide)
        matrix = (real if self.zeroes_padding else counts).matrix() if self.wiring.matrix else None
        return Losses(torch.stack([totals.loss(), totals.log_loss()]), penalty), matrix

    def _recount(self, counts: Counts) -> Counts:
        assert self.last is not None
        run, x, options, backend = self.last
        arriving = run(
            _without_values(_with_paths(x, counts)), options._replace(penalty=False), backend
        ).paths
        assert arriving is not None
        return counts.plus(counts.holding(arriving))


class _Either(torch.autograd.Function):
    """Two equal outputs, of which the second gives its gates a surrogate gradient.

    That one takes the gradient if the same backward pass also differentiates the paths. Otherwise the path
    loss would close edges that the other losses could not defend.
    """

    @staticmethod
    def forward(ctx: Any, true: Tensor, surrogate: Tensor, trained: set[int]) -> Tensor:
        ctx.trained = trained
        return true.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (None, grad, None) if torch._C._current_graph_task_id() in ctx.trained else (grad, None, None)


def _note_pass(passes: set[int], grad: Tensor) -> None:
    passes.add(torch._C._current_graph_task_id())


def _penalty(run: Run, x: Operands, options: Options, backend: str, padding: Tensor) -> Tensor | None:
    """Of the real queries. The layer's own pass cannot leave the others out: it must give their rows."""
    real = ~padding if x.query_mask is None else ~padding & x.query_mask
    options = options._replace(gates="open", dropout_p=0.0, penalty=True, return_edges=False)
    return run(_without_values(x)._replace(paths=None, query_mask=real), options, backend).logit_penalty


def _with_paths(x: Operands, counts: Counts) -> Operands:
    """Learnt keys come last, and start no path."""
    return x._replace(paths=F.pad(counts.values, (0, 0, 0, x.k.shape[2] - counts.values.shape[1])))


def _without_values(x: Operands) -> Operands:
    return x._replace(v=x.v.new_empty(*x.v.shape[:3], 0))


def _is_cheap_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()

"""A network that takes one frame to the next, in which tokens read each other through thresholded gates.

`predict` is one step in PyTorch. On the CPU, `unroll` takes many in one call of a kernel for each pass.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn.backends.cpu import extension
from sparse_attn.backends.modes import is_plain_backward, unobserved, untransformed_apply
from sparse_attn.ops import rowwise, standins


class Weights(NamedTuple):
    """A source is a token or an input. Its row holds what is known of it, and ends in a 1.

    Each token embeds its own row. It adds the values of the sources to which it has an edge, mixes, and takes
    in the entries of a context to which it has an edge.
    """

    probe: Tensor  # [token, width, query and key]
    probe_bias: Tensor  # [token, 1, query and key]
    input_keys: Tensor  # [input, key]
    values: Tensor  # [source * row, width]
    context_query: Tensor  # [token, width, context]
    absorb: Tensor  # [token, context, width]
    # Embed, mix and head. The head gives, for each feature, a mean, a log-scale and a slope in each entry.
    stages: Sequence[Sequence[rowwise.Step]]

    def flatten(self) -> tuple[Tensor, "Layout"]:
        """In one tensor. To check each part at every call would take longer than a small step does."""
        layers = [x for stage in self.stages for step in stage for x in step[4:] if x is not None]
        parts = [*self[:-1], *layers]
        plans = tuple(tuple(step[:4] for step in stage) for stage in self.stages)
        layout = Layout(plans, self.input_keys.shape[1], tuple(tuple(x.shape) for x in parts))
        return torch.cat([x.flatten() for x in parts]), layout


class Layout(NamedTuple):
    plans: tuple[tuple[Any, ...], ...]  # Of the stages. Each linear step has a weight and a bias.
    depth: int  # Of a key.
    shapes: tuple[tuple[int, ...], ...]

    def unflatten(self, flat: Tensor) -> Weights:
        pieces = flat.split([math.prod(shape) for shape in self.shapes])
        parts = iter([piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)])
        own = [next(parts) for _ in Weights._fields[:-1]]

        def step(plan: Any) -> rowwise.Step:
            return rowwise.Step(*plan, *(() if plan[0] == "gate" else (next(parts), next(parts))))

        stages = [[step(plan) for plan in plans] for plans in self.plans]
        return Weights(*own, stages)  # type: ignore[call-arg]


class Cell(NamedTuple):
    """An edge is there if its logit exceeds its threshold."""

    # With `offsets`, from [frame, variable and input] to a first guess and the sources' rows.
    reading: Tensor
    offsets: Tensor
    unit: Tensor  # [token, feature]: that of the prediction, which is added to the guess.
    thresholds: Tensor  # [token, source]
    context_thresholds: Tensor  # [token, 1, context]
    weights: Tensor
    layout: Layout


def predict(cell: Cell, sources: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """From [batch, source, row] to the mean and the log-scale, each [batch, token, feature]."""
    weights = cell.layout.unflatten(cell.weights)
    (embed, mix, head), (tokens, features) = weights.stages, cell.unit.shape
    hidden = rowwise.apply(sources[:, :tokens, :-1].transpose(0, 1), embed)
    queries, keys = (
        torch.baddbmm(weights.probe_bias, hidden.detach(), weights.probe).transpose(0, 1).chunk(2, 2)
    )
    keys = torch.cat([keys, weights.input_keys.expand(len(sources), -1, -1)], 1)
    edges = torch.bmm(queries, keys.mT) > cell.thresholds
    read = (edges[..., None] * sources[:, None]).flatten(2) @ weights.values
    hidden = rowwise.apply(hidden + read.transpose(0, 1), mix)
    arrived = (torch.bmm(hidden.detach(), weights.context_query) > cell.context_thresholds) * context
    out = rowwise.apply(torch.baddbmm(hidden, arrived, weights.absorb), head).unflatten(2, (-1, features))
    mean = out[:, :, 0] + (out[:, :, 2:] * arrived[..., None]).sum(2)
    return mean.transpose(0, 1), out[:, :, 1].transpose(0, 1)


def can_unroll(cell: Cell, history: Tensor, context: Tensor, drives: Tensor) -> bool:
    """Whether the kernel may take these arguments now. It has no gradients for the cell's own weights."""
    return (
        standins.can_fuse(context)
        and unobserved(history, drives, *cell[:-1])
        and not (cell.weights.requires_grad and torch.is_grad_enabled())
        and history.is_cpu
        and history.dtype == drives.dtype == cell.reading.dtype == torch.float64
    )


def unroll(
    cell: Cell, history: Tensor, context: Tensor, drives: Tensor, plain: Callable[..., Tensor]
) -> Tensor:
    """Returns the frames [batch, step, variable].

    `history` is [batch, lag, variable], and `drives` is [batch, lag + step - 1, input]. `plain` maps the
    three tensors to the same frames in PyTorch, for the derivatives that the kernel lacks.
    """
    if torch.is_grad_enabled() and (history.requires_grad or context.requires_grad or drives.requires_grad):
        return _unroll_fused(cell, plain, history, context, drives)
    return _forward(cell, history, context, drives)


def _forward(cell: Cell, history: Tensor, context: Tensor, drives: Tensor) -> Tensor:
    batch, lag, variables = history.shape
    frames = history.new_empty(batch, drives.shape[1] - lag + 1, variables)
    _launch(cell, history=history, drives=drives, context=context.contiguous(), frames=frames)
    return frames


def _launch(cell: Cell, **tensors: Tensor) -> None:
    extension.module.unroll(cell, tensors, extension.instruction_set, torch.get_num_threads())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, plain: Callable[..., Tensor], *given: Tensor) -> Tensor:
        frames = _forward(cell, *given)
        ctx.cell, ctx.plain = cell, plain
        # The copy lets the caller change the result. Saving the weights makes torch notice if they change.
        ctx.save_for_backward(*given, frames.clone(), cell.weights)
        return frames

    @staticmethod
    def backward(ctx: Any, frames_grad: Tensor) -> tuple[Tensor | None, ...]:
        history, context, drives, frames = ctx.saved_tensors[:4]
        if not is_plain_backward(frames_grad):
            given, needed = (history, context, drives), ctx.needs_input_grad[2:]
            return (
                None,
                None,
                *standins.differentiate(lambda *x: (ctx.plain(*x),), given, needed, [frames_grad]),
            )
        path_grad = F.pad(frames_grad, (0, 0, history.shape[1], 0)).contiguous()
        context_grad, drives_grad = context.new_zeros(context.shape), drives.new_zeros(drives.shape)
        _launch(
            ctx.cell,
            history=history,
            drives=drives,
            context=context.contiguous(),
            frames=frames,
            path_grad=path_grad,
            context_grad=context_grad,
            drives_grad=drives_grad,
        )
        return None, None, path_grad[:, : history.shape[1]], context_grad, drives_grad


_unroll_fused = untransformed_apply(_Fused)

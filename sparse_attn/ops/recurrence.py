"""A network that takes one frame to the next, in which tokens read each other through thresholded gates.

`predict` is one step in PyTorch. On the CPU, `unroll` takes many in one call of a kernel for each pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn.backends.cpu import extension
from sparse_attn.backends.modes import is_plain_backward, unobserved, untransformed_apply
from sparse_attn.ops import rowwise, standins


class Cell(NamedTuple):
    """A source is a token or an input. Its row holds what is known of it, and ends in a 1.

    Each token embeds its own row. It adds the values of the sources to which it has an edge, mixes, and takes
    in the entries of a context to which it has an edge. An edge is there if its logit exceeds its threshold.
    """

    reading: (
        Tensor  # With `offsets`, from [frame, variable and input] to a first guess and the sources' rows.
    )
    offsets: Tensor
    unit: Tensor  # [token, feature]: that of the prediction, which is added to the guess.
    probe: Tensor  # [token, width, query and key]
    probe_bias: Tensor  # [token, 1, query and key]
    input_keys: Tensor  # [input, key]
    thresholds: Tensor  # [token, source]
    values: Tensor  # [source * row, width]
    context_query: Tensor  # [token, width, context]
    context_thresholds: Tensor  # [token, 1, context]
    absorb: Tensor  # [token, context, width]
    # Embed, mix and head. The head gives, for each feature, a mean, a log-scale and a slope in each entry.
    stages: Sequence[Sequence[rowwise.Step]]


def predict(cell: Cell, sources: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """From [batch, source, row] to the mean and the log-scale, each [batch, token, feature]."""
    (embed, mix, head), (tokens, features) = cell.stages, cell.unit.shape
    hidden = rowwise.apply(sources[:, :tokens, :-1].transpose(0, 1), embed)
    queries, keys = torch.baddbmm(cell.probe_bias, hidden.detach(), cell.probe).transpose(0, 1).chunk(2, 2)
    keys = torch.cat([keys, cell.input_keys.expand(len(sources), -1, -1)], 1)
    edges = torch.bmm(queries, keys.mT) > cell.thresholds
    read = (edges[..., None] * sources[:, None]).flatten(2) @ cell.values
    hidden = rowwise.apply(hidden + read.transpose(0, 1), mix)
    arrived = (torch.bmm(hidden.detach(), cell.context_query) > cell.context_thresholds) * context
    out = rowwise.apply(torch.baddbmm(hidden, arrived, cell.absorb), head).unflatten(2, (-1, features))
    mean = out[:, :, 0] + (out[:, :, 2:] * arrived[..., None]).sum(2)
    return mean.transpose(0, 1), out[:, :, 1].transpose(0, 1)


def can_unroll(cell: Cell, history: Tensor, context: Tensor, drives: Tensor) -> bool:
    """Whether the kernel may take these arguments now. It has no gradients for the cell's own weights."""
    weights = _weights(cell)
    return (
        standins.can_fuse(context)
        and unobserved(history, drives, *weights)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in weights))
        and all(x.is_cpu and x.dtype == torch.float64 for x in (history, drives, cell.reading))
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


def _weights(cell: Cell) -> list[Tensor]:
    return [*cell[:-1], *(x for stage in cell.stages for step in stage for x in step[4:] if x is not None)]


def _forward(cell: Cell, history: Tensor, context: Tensor, drives: Tensor) -> Tensor:
    frames = history.new_empty(len(history), drives.shape[1] - history.shape[1] + 1, history.shape[2])
    _launch(cell, history=history, drives=drives, context=context.contiguous(), frames=frames)
    return frames


def _launch(cell: Cell, **tensors: Tensor) -> None:
    stages = [
        ([step[:4] for step in stage], [x for step in stage for x in step[4:]]) for stage in cell.stages
    ]
    extension.module.unroll(cell, tensors, stages, extension.instruction_set, torch.get_num_threads())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, plain: Callable[..., Tensor], *given: Tensor) -> Tensor:
        frames = _forward(cell, *given)
        ctx.cell, ctx.plain = cell, plain
        # The copy lets the caller change the result. Saving the weights makes torch notice if they change.
        ctx.save_for_backward(*given, frames.clone(), *_weights(cell))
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

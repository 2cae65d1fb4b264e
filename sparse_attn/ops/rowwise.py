"""Small networks that act on each token alone, as one call.

In narrow models the operations around the attention cost far more than their arithmetic. On the CPU a kernel
takes a tile of rows through all the steps at once. Everywhere else `reference` runs them one by one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.backends.cpu import extension
from sparse_attn.backends.modes import is_plain_backward, unobserved, untransformed_apply
from sparse_attn.ops import standins

_WIDEST = 512  # Beyond it the matrix products are all that counts, and torch's are as fast.
_GATE_MULTIPLE = 16


class Step(NamedTuple):
    """One layer of a row-wise network. Its weight and bias hold one set of values for each group.

    "linear" has the weight [group, in, out], and "transposed" that of nn.Linear. "gate" gives the first
    half of a row times σ(`constant` · its second half).
    """

    kind: str
    width: int  # Of its result.
    skip: int = 0  # If not 0, the input of the last `skip` steps is added to the result.
    constant: float = 0.0
    weight: Tensor | None = None
    bias: Tensor | None = None


def apply(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """Passes each row of `x`, which is [group, row, column], through the steps in turn."""
    parameters = [parameter for step in steps for parameter in step[4:]]
    if not _can_fuse(x, steps, parameters):
        return reference(x, steps)
    plan = [step[:4] for step in steps]
    if torch.is_grad_enabled():
        return _apply_fused(plan, x, *parameters)
    return _forward(plan, x, parameters, None)


def reference(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """Computes what `apply` does, in plain PyTorch."""
    inputs = []
    for kind, width, skip, constant, weight, bias in steps:
        inputs.append(x)
        if weight is None:
            x = x[..., :width] * torch.sigmoid(constant * x[..., width:])
        else:
            x = x @ (weight if kind == "linear" else weight.mT)
        x = x if bias is None else x + bias.view(len(x), 1, width)
        x = x + inputs[-skip] if skip else x
    return x


def _can_fuse(x: Tensor, steps: Sequence[Step], parameters: list[Tensor | None]) -> bool:
    return (
        standins.can_fuse(x)
        and x.shape[-1] <= _WIDEST
        and all(0 < s.width <= _WIDEST and (s.kind != "gate" or s.width % _GATE_MULTIPLE == 0) for s in steps)
        and unobserved(*parameters)
        and all(p is None or (p.dtype == torch.float32 and p.is_contiguous()) for p in parameters)
    )


def _forward(plan: list[Any], x: Tensor, parameters: Sequence[Tensor | None], saved: Tensor | None) -> Tensor:
    y = x.new_empty(*x.shape[:2], plan[-1][1])
    _launch(plan, {"x": x, "y": y, "saved": saved}, parameters, [])
    return y


def _launch(*arguments: Any) -> None:
    extension.module.rowwise(*arguments, extension.instruction_set, torch.get_num_threads())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: list[Any], x: Tensor, *parameters: Tensor | None) -> Tensor:
        saved = x.new_empty(extension.module.rowwise_saved_size(plan, *x.shape))
        ctx.plan = plan
        ctx.save_for_backward(x, saved, *parameters)
        return _forward(plan, x, parameters, saved)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, saved, *parameters = ctx.saved_tensors
        if not is_plain_backward(y_grad):

            def plain(x: Tensor, *values: Tensor) -> tuple[Tensor]:
                steps = [Step._make((*step, *values[2 * n : 2 * n + 2])) for n, step in enumerate(ctx.plan)]
                return (reference(x, steps),)

            return None, *standins.differentiate(plain, [x, *parameters], ctx.needs_input_grad[1:], [y_grad])
        grads = [None if parameter is None else torch.empty_like(parameter) for parameter in parameters]
        x_grad = x.new_empty(x.shape) if ctx.needs_input_grad[1] else None
        _launch(ctx.plan, {"x": x, "y_grad": y_grad, "x_grad": x_grad, "saved": saved}, parameters, grads)
        return None, x_grad, *grads


_apply_fused = untransformed_apply(_Fused)

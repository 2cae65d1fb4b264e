"""A whole stack of pre-norm blocks on a few tokens, as one call of a CPU kernel.

There the operations around the attention cost far more than their arithmetic. `reference` is the
definition. It also takes over where the kernel stops: at an overflow, a vectorised Jacobian or a second
derivative.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn import functional as F

from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import extension
from sparse_attn.backends.modes import is_plain_backward, untransformed_apply
from sparse_attn.ops import standins
from sparse_attn.ops.choice import attend

MOST_TOKENS = 32
PARAMETERS_PER_BLOCK = 13
_GRADIENTS = [f"{name}_grad" for name in ("out", "paths_out", "penalty", "tokens", "context", "parameters")]

# Tokens [B, N, E], paths [B, N, R], and the blocks' mean penalty [B].
Results = tuple[Tensor, Tensor, Tensor]


class Settings(NamedTuple):
    """Those of one block."""

    options: Options
    seed: int
    hidden: int
    attention_epsilon: float
    feedforward_epsilon: float


class Plan(NamedTuple):
    """All that gets no gradient. The tensors are the operator's."""

    heads: int
    blocks: list[Settings]
    paths: Tensor
    attn_mask: Tensor | None
    query_mask: Tensor | None


def apply(plan: Plan, tokens: Tensor, context: Tensor | None, parameters: Sequence[Tensor]) -> Results:
    """A block's parameters are the weight and bias of each of its six layers, and then `gate_bias` [H]."""
    out, paths, penalty, finite = _apply_fused(plan, tokens, context, *parameters)
    return (out, paths, penalty) if finite else reference(plan, tokens, context, parameters)


def reference(plan: Plan, tokens: Tensor, context: Tensor | None, parameters: Sequence[Tensor]) -> Results:
    (_, count, width), paths, penalties = tokens.shape, plan.paths, []
    for n, (options, seed, _, first_epsilon, second_epsilon) in enumerate(plan.blocks):
        *layers, gate_bias = parameters[n * PARAMETERS_PER_BLOCK : (n + 1) * PARAMETERS_PER_BLOCK]
        first_norm, project, merge, second_norm, expand, reduce = zip(layers[::2], layers[1::2], strict=True)
        sources = tokens if context is None else torch.cat([tokens, context], 1)
        projected = F.linear(F.layer_norm(sources, [width], *first_norm, first_epsilon), *project)
        q, k, v = projected.unflatten(2, (3, plan.heads, -1)).permute(2, 0, 3, 1, 4)
        rest = gate_bias, plan.attn_mask, plan.query_mask, torch.tensor(seed, device=q.device)
        result: Any = attend("auto", Operands(q[:, :, :count], k, v, paths, *rest), options)
        tokens = tokens + F.linear(result.out.transpose(1, 2).flatten(2), *merge)
        hidden = F.gelu(F.linear(F.layer_norm(tokens, [width], *second_norm, second_epsilon), *expand))
        tokens = tokens + F.linear(hidden, *reduce)
        paths = paths + F.pad(result.paths, (0, 0, 0, sources.shape[1] - count))
        penalties.append(result.logit_penalty / len(plan.blocks))
    return tokens, paths[:, :count], torch.stack(penalties).sum(0)


def _launch(plan: Plan, **tensors: Tensor | None) -> bool:
    tensors.update(paths=plan.paths, attn_mask=plan.attn_mask, query_mask=plan.query_mask)
    return extension.module.stack(
        tensors, plan.blocks, plan.heads, extension.instruction_set, torch.get_num_threads()
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, tokens: Tensor, context: Tensor | None, *parameters: Tensor) -> Any:
        batch, count, _ = tokens.shape
        out, paths = tokens.new_empty(tokens.shape), tokens.new_empty(batch, count, plan.paths.shape[2])
        penalty, flat = tokens.new_empty(batch), _flatten_dense_tensors(parameters)
        finite = _launch(
            plan, tokens=tokens, context=context, parameters=flat, out=out, paths_out=paths, penalty=penalty
        )
        ctx.plan = plan
        # The mask is saved so that autograd notices if it is changed in place.
        ctx.save_for_backward(plan.attn_mask, flat, tokens, context, *parameters)
        return out, paths, penalty, finite

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        _, flat, tokens, context, *parameters = ctx.saved_tensors
        upstream = upstream[:3]
        if is_plain_backward(*upstream):
            grads = [x if x is None else x.new_empty(x.shape) for x in (tokens, context, flat)]
            tensors = dict(zip(_GRADIENTS, [*upstream, *grads], strict=True))
            if _launch(ctx.plan, tokens=tokens, context=context, parameters=flat, **tensors):
                return None, *grads[:2], *_unflatten_dense_tensors(grads[2], parameters)
        return None, *standins.differentiate(
            lambda tokens, context, *parameters: reference(ctx.plan, tokens, context, parameters),
            [tokens, context, *parameters],
            ctx.needs_input_grad[1:],
            upstream,
        )


_apply_fused = untransformed_apply(_Fused)

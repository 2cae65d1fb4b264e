"""Runs the kernel. If a result is not finite, it clears the hidden tokens, and then resorts to float64."""

import math

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends import masking
from sparse_attn.backends.cpu import extension
from sparse_attn.backends.results import (
    ForwardResult,
    Gradients,
    Saved,
    Upstream,
    allocate_backward,
    allocate_forward,
    has_pairs,
    zeroed,
)

_TASKS = 8  # For the threads to share, where problems add to one mask's gradient. It fixes the sums' order.


def forward(
    x: Operands, options: Options, given_edges: Tensor | None = None, name: str = "forward"
) -> ForwardResult:
    result = allocate_forward(x, options)
    if not has_pairs(x):
        return zeroed(result)
    if extension.run(name, x, options, given_edges, result):
        return result
    if masking.may_hide_tokens(x, options):
        x = masking.without_hidden(x, options)
        if extension.run(name, x, options, given_edges, result):
            return result
    if x.q.dtype == torch.float64:
        return result
    _copy(result, forward(x.to(torch.float64), options, name=name))
    return result._replace(overflowed=x.q.new_ones((), dtype=torch.bool))


def backward(x: Operands, options: Options, saved: Saved, upstream: Upstream) -> Gradients:
    gradients = allocate_backward(x, saved, upstream)
    if not has_pairs(x):
        return zeroed(gradients)
    if not saved.overflowed:
        if _run_backward(x, options, saved, upstream, gradients):
            return gradients
        if masking.may_hide_tokens(x, options):
            x = masking.without_hidden(x, options)
            if _run_backward(x, options, saved, upstream, gradients):
                return gradients
    if x.q.dtype == torch.float64:
        return gradients
    options = options._replace(return_edges=True)
    edges = forward(x, options).edges if saved.edges is None else saved.edges
    x = x.to(torch.float64)
    upstream = Upstream._make(part.double() if isinstance(part, Tensor) else part for part in upstream)
    _copy(gradients, backward(x, options, forward(x, options, edges).saved(), upstream))
    return gradients


def _run_backward(x: Operands, options: Options, saved: Saved, upstream: Upstream, grads: Gradients) -> bool:
    if grads.mask_grad is None:
        return extension.run("backward", x, options, saved, upstream, grads)
    # Each task adds to a share of its own. The kernel deals the batch out among the shares.
    count, heads, *pairs = grads.mask_grad.shape
    if count < len(x.q):
        count = min(len(x.q), math.ceil(_TASKS / min(heads, x.k.shape[1])))
    shares = grads.mask_grad if count == len(grads.mask_grad) else x.q.new_empty(count, heads, *pairs)
    finite = extension.run("backward", x, options, saved, upstream, grads._replace(mask_grad=shares.zero_()))
    if shares is not grads.mask_grad:
        total = grads.mask_grad[0].copy_(shares[0])
        for share in shares[1:]:
            total += share
    return finite


def _copy(targets: tuple[Tensor | None, ...], sources: tuple[Tensor | None, ...]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None and source is not None:
            target.copy_(source)

"""Runs the kernel, and runs it again in float64 where float32 overflowed."""

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import extension
from sparse_attn.backends.results import (
    ForwardResult,
    Gradients,
    Saved,
    Upstream,
    allocate_backward,
    allocate_forward,
    has_pairs,
)


def forward(x: Operands, options: Options, given_edges: Tensor | None = None) -> ForwardResult:
    result = allocate_forward(x, options)
    if not _run("forward", x, options, given_edges, result):
        _copy(result, forward(x.to(torch.float64), options))
        result.overflowed.fill_(True)
    return result


def backward(x: Operands, options: Options, saved: Saved, upstream: Upstream) -> Gradients:
    gradients = allocate_backward(x, upstream)
    edges = saved.edges if options.return_edges else None
    read = {**saved._asdict(), **upstream._asdict()}
    if saved.overflowed or not _run("backward", x, options, edges, gradients, **read):
        if edges is None:
            edges = forward(x, options._replace(return_edges=True)).edges
        x, options = x.to(torch.float64), options._replace(return_edges=True)
        optional = (upstream.paths_out_grad, upstream.penalty_grad)
        upstream = Upstream(upstream.out_grad.double(), *(g if g is None else g.double() for g in optional))
        _copy(gradients, backward(x, options, forward(x, options, edges).saved(), upstream))
    return gradients


def _run(
    direction: str,
    x: Operands,
    options: Options,
    edges: Tensor | None,
    results: ForwardResult | Gradients,
    /,
    **read: Tensor | None,
) -> bool:
    """Fills `results`. Returns False if float64 might do better."""
    if not has_pairs(x):
        for tensor in results:
            tensor.zero_()
        return True
    tensors = {**x._asdict(), **results._asdict(), **read, "given_edges": edges}
    if not options.penalty:
        tensors["penalty"] = None
    if not options.return_edges:
        tensors["edges"] = None
    return extension.run(direction, tensors, options) or x.q.dtype == torch.float64


def _copy(targets: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)

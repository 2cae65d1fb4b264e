"""The kernel for calls that nothing differentiates. It reads only the values that have an edge."""

from typing import NoReturn

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import passes
from sparse_attn.backends.results import ForwardResult, Saved, Upstream


def serves(x: Operands, options: Options) -> bool:
    if options.gates != "threshold" or options.normalize != "kept" or not x.q.is_cpu:
        return False
    if options.dropout_p or options.penalty or x.paths is not None:
        return False
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # Such a program may be trained later.
        return False
    return not torch.is_grad_enabled() or not any(isinstance(t, Tensor) and t.requires_grad for t in x)


def forward(x: Operands, options: Options) -> ForwardResult:
    return passes.forward(x, options, name="infer")


def backward(x: Operands, options: Options, saved: Saved, upstream: Upstream) -> NoReturn:
    raise RuntimeError("This call was traced without gradients. Trace it again with them")

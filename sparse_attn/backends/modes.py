"""Asks PyTorch what traces, wraps or transforms the current call."""

import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_P = ParamSpec("_P")
_R = TypeVar("_R")


def is_traced() -> bool:
    return bool(
        torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    )


def unobserved(*values: Any) -> bool:
    """Whether a kernel may read these tensors' memory, and skip the slow trip through the dispatcher.

    Those of a vectorised Jacobian have no memory, nor have those that outlived a transform of torch.func.
    """
    if is_traced():
        return False
    for x in values:
        if x is None or (kind := type(x)) is float:
            continue
        if (kind is not Tensor and kind is not nn.Parameter) or x.is_neg() or not torch._C._has_storage(x):
            return False
    return True


def can_look_at(x: Tensor) -> bool:
    """Looking at values would stall a GPU and cannot be traced, so only eager calls on the CPU do."""
    return x.is_cpu and not is_traced() and not torch._C._are_functorch_transforms_active()


def is_exported_to_onnx() -> bool:
    return is_traced() and _onnx_exporter_runs()


def is_plain_backward(*grads: Tensor | None) -> bool:
    """Not if it is itself recorded, for a second derivative."""
    return not torch.is_grad_enabled() and unobserved(*grads)


def transform() -> str | None:
    """The transform under which the call runs, if any. No fused kernel supports one."""
    if torch._C._are_functorch_transforms_active():
        return "it runs under torch.func"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    return None


def untransformed_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for unobserved tensors outside torch.func, without its slow search for the others."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def constant_when_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def _onnx_exporter_runs() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()

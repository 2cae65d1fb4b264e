"""Gates for modules that call scaled_dot_product_attention themselves.

Such a module gets a subclass, whose methods run under a mode that takes over those calls. Nothing global is
patched, and torch.compile traces the mode.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparse_attn._call import Options
from sparse_attn.conversion.bytecode import SDPA

# By these flags, timm and nanoGPT choose between SDPA and the same attention written out.
_SWITCHES = ("fused_attn", "flash")


def attach(module: Any, counts: dict[str, int], gates: nn.ModuleList) -> None:
    """`gates` holds `counts[name]` gates for each method, in that order."""
    ends = [sum(list(counts.values())[: n + 1]) for n in range(len(counts))]
    sites = tuple((name, end - count, count) for (name, count), end in zip(counts.items(), ends, strict=True))
    module.sparse_gates = gates
    stock: type = type(module)
    module.__class__ = _subclass(stock, sites)
    for name in _SWITCHES:
        if vars(module).get(name) is False:
            setattr(module, name, True)


@functools.cache
def _subclass(stock: type, sites: tuple[tuple[str, int, int], ...]) -> type:
    members = {name: _taking_over(getattr(stock, name), first, count) for name, first, count in sites}

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:
        return _new, (stock, sites), self.__getstate__()

    inherited = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock)(stock.__name__, (stock,), {**members, **inherited, "__reduce_ex__": reduce})


def _new(stock: type, sites: tuple[tuple[str, int, int], ...]) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(stock, sites))


def _taking_over(method: Callable[..., Any], first: int, count: int) -> Callable[..., Any]:
    @functools.wraps(method)
    def sparse(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mode = _TakeOver(self, first, count)
        with mode:
            result = method(self, *args, **kwargs)
        if mode.saw_softmax and not mode.calls:
            raise RuntimeError(
                f"{type(self).__name__} was converted, but took a branch that computes dense attention by "
                "hand. Set it to call scaled_dot_product_attention"
            )
        return result

    return sparse


class _TakeOver(TorchFunctionMode):
    """Gives the n-th call of SDPA the n-th gates. A loop starts over with the first."""

    def __init__(self, module: Any, first: int, count: int) -> None:
        super().__init__()
        self.module, self.first, self.count = module, first, count
        self.calls, self.saw_softmax, self.checkpoint = 0, False, _checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is not SDPA:
            name = getattr(func, "__name__", "")
            if name == "softmax":
                self.saw_softmax = True
            # The compiler follows a method that is written in Python, such as `unflatten`, only as a method.
            if torch.compiler.is_compiling() and getattr(func, "__module__", "") == "torch._tensor":
                return getattr(args[0], name)(*args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))
        if _checkpoint() != self.checkpoint:
            raise RuntimeError(
                f"{type(self.module).__name__} checkpoints a function that calls attention, which backward "
                "would repeat without its gates. Make that function a method of the module"
            )
        gates = self.module.sparse_gates[self.first + self.calls % self.count]
        self.calls += 1
        return _attend(gates, *args, **(kwargs or {}))


def _checkpoint() -> tuple[Any, ...]:
    """Changes on entering a checkpoint: a reentrant one turns off forward mode, and the other adds hooks."""
    if torch.compiler.is_compiling():
        return ()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch._C._is_fwd_grad_enabled(), hooks and "checkpoint" in hooks[0].__module__ and hooks[0]


def _attend(
    gates: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.is_nested:
        raise TypeError("Sparse attention takes no nested tensors. Pad the batch, and pass a mask")
    if type(attn_mask).__name__ == "CausalBias":
        attn_mask = attn_mask._materialize(query.device)
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    dense = Options(is_causal=is_causal, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa)
    return gates(query, key, value, attn_mask, dense)[0]

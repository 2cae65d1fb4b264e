"""Tells which tensor was computed from which, with or without gradients.

Autograd cannot: it sees nothing under no_grad, in a frozen part or behind `detach`. So eager code is followed
operation by operation, and compiled code is read from the graph that the compiler is building.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.utils._pytree import tree_leaves

from sparse_attn._call import Operands
from sparse_attn.backends.modes import constant_when_compiled

# These take only a shape, dtype or device from their tensors. `empty_like` and `new_empty` are not among
# them, since a kernel that nobody sees usually fills their result from that tensor.
_CONSTANTS = {f"{kind}_like" for kind in ("zeros", "ones", "full", "rand", "randn", "randint")} | {
    f"new_{kind}" for kind in ("zeros", "ones", "full")
}
_OF_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_PROPERTIES = {torch.Size, torch.dtype, torch.device, int, bool}
# Tensors of unknown origin. Those that appear after the first mark may come from code that nobody sees.
_EARLY, _OPAQUE = 1, 2

Mark = int | Tensor | None


class Lineage(overrides.TorchFunctionMode):
    """While it is entered, each tensor carries one bit for each input and each mark that it comes from."""

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self._bits: dict[int, tuple[weakref.ref, int]] = {}
        self._written: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By storage.
        self._last, self._unknown = _OPAQUE, _EARLY
        for leaf in tree_leaves(inputs):
            if isinstance(leaf, Tensor):
                self._tag(leaf, self._new_bit())
        self._inputs = 2 * self._last - 1

    def mark(self, out: Tensor, x: Operands) -> int:
        """Starts a new line at an attention's output."""
        self._unknown, bit = _OPAQUE, self._new_bit()
        self._tag(out, self._of(x.q) | self._of(x.k) | self._of(x.v) | bit)
        return bit

    def paused(self) -> AbstractContextManager:
        """Saves the time of following the many small operations within an attention."""
        if torch.compiler.is_compiling() or overrides._get_current_function_mode() is not self:
            return nullcontext()
        return overrides._pop_mode_temporarily()

    def inputs_of(self, tensor: Tensor) -> int | None:
        """The model's inputs behind `tensor`, as a mark. None if an attention lies between."""
        bits = self._of(tensor)
        return None if bits & ~self._inputs else bits & ~(_EARLY | _OPAQUE)

    def descends(self, tensor: Tensor, mark: int) -> bool | None:
        bits = self._of(tensor)
        return None if bits == _OPAQUE or not mark else bool(bits & mark)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling() or type(result) in _PROPERTIES:
            return result
        name = getattr(func, "__name__", "")
        outputs = args[:1] if name == "__setitem__" else tuple(_tensors((result,)))
        if outputs:
            bits = 0
            if name not in _CONSTANTS:
                for tensor in _tensors(
                    args[:1] if name in _OF_THE_FIRST else (*args, *(kwargs or {}).values())
                ):
                    bits |= self._of(tensor)
            for output in outputs:
                if args and output is args[0] and bits != self._of(output):  # Its views change with it.
                    self._write(output, bits)
                self._tag(output, bits)
        return result

    def _of(self, tensor: Tensor) -> int:
        known = self._bits.get(id(tensor))
        if known is not None and known[0]() is tensor:
            bits = known[1]
        else:
            bits = 0 if isinstance(tensor, nn.Parameter) else self._unknown
            self._tag(tensor, bits)
        if self._written and torch._C._has_storage(tensor):
            bits |= self._written.get(tensor.untyped_storage(), 0)
        return bits

    def _tag(self, tensor: Tensor, bits: int) -> None:
        self._bits[id(tensor)] = weakref.ref(tensor), bits

    def _write(self, tensor: Tensor, bits: int) -> None:
        if torch._C._has_storage(tensor):
            self._written[tensor.untyped_storage()] = bits

    def _new_bit(self) -> int:
        self._last *= 2
        return self._last


def can_follow(model: nn.Module) -> bool:
    """Not where the compiler is at work: it would compile the following too."""
    if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return False
    return not any(module._compiled_call_impl or "_orig_mod" in module._modules for module in model.modules())


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            yield from _tensors(value)


_traced = threading.local()


def descends_in_graph(tensor: Tensor, earlier: Tensor) -> bool | None:
    """For compiled code. None if `earlier` was computed before the graph began."""
    from torch._dynamo.comptime import comptime

    comptime(_search_graph)
    return _finding()


@constant_when_compiled
def _finding() -> bool | None:
    return vars(_traced).pop("finding", None)


def _search_graph(context: Any) -> None:
    tensor, earlier = (context.get_local(name).as_proxy().node for name in ("tensor", "earlier"))
    if earlier.op == "placeholder" or earlier.graph is not tensor.graph:
        return
    reached = {earlier}
    for node in earlier.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        parents = node.all_input_nodes[: 1 if name in _OF_THE_FIRST else None]
        if name not in _CONSTANTS and reached.intersection(parents):
            reached.add(node)
            if name == "setitem" or name.endswith("_"):
                reached.add(parents[0])
    _traced.finding = tensor in reached

"""Steps into a model's attention calls for the length of a `with` block, in the thread that opened it."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_attn._block import Block
from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._gates import Site, gated_layers, run

Run = Callable[[Operands, Options, str], AttentionResult]

_lock = threading.Lock()


class Place(NamedTuple):
    """What the model's modules tell about a layer."""

    name: str
    takes_context: bool  # Whether keys beyond the queries are the context of a SparseTransformer.


class Watcher:
    """Sees each call of a model, and may change how its attention runs."""

    what: str  # The public function, for messages.
    depth: int  # The watcher with the least wraps the kernel first, so the others see what it did.
    inside = False

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Makes one outermost call of the model."""
        raise NotImplementedError

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        """Is asked once for each call of a layer. What it returns may be run several times."""
        raise NotImplementedError


class _Entries:
    def __init__(self) -> None:
        # No default in the class: code that was compiled with that would not notice a thread's own value.
        self.entries: tuple[tuple[Watcher, Place], ...] = ()


class _EntriesPerThread(_Entries, threading.local):
    pass


class _Tap:
    """Sits in a module while any thread watches it. A copy of the module has None in its place."""

    def __init__(self) -> None:
        self.own = _Entries() if torch.compiler.is_compiling() else _EntriesPerThread()
        self.users = 0
        self.replaced: dict[str, Any] = {}  # The module's former attributes, or None.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def attend(self, x: Operands, options: Options, backend: str, site: Site) -> AttentionResult:
        step: Run = run
        for watcher, place in self.own.entries:
            if watcher.inside:
                step = watcher.wrap(step, place, site)
            elif not is_recomputing():
                raise RuntimeError(
                    f"A layer ran outside a call of the model. Pass {watcher.what} the module that you call"
                )
        return step(x, options, backend)

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        for watcher, _ in self.own.entries:
            if not watcher.inside and not is_recomputing():
                watcher.inside = True
                try:
                    return watcher.call(functools.partial(self._continue, forward), args, kwargs)
                finally:
                    watcher.inside = False
        return forward(*args, **kwargs)

    def _continue(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.call(forward, args, kwargs)

    def restore(self, state: dict[str, Any]) -> dict[str, Any]:
        for key, value in self.replaced.items():
            if value is None:
                state.pop(key, None)
            elif key in state:
                state[key] = value
        return state


@contextmanager
def watch(model: nn.Module, watcher: Watcher) -> Iterator[None]:
    layers = {id(layer) for layer in gated_layers(model)}
    stacked = {id(block.attention) for block in model.modules() if isinstance(block, Block)}
    seats = [(model, "_tap", Place("", False))] + [
        (
            module,
            "_recorder",
            Place(layer_name(name), id(module) in stacked),
        )
        for name, module in model.named_modules()
        if id(module) in layers
    ]
    with _locked():
        taps = [_join(module, key) for module, key, _ in seats]
    for tap, (_, _, place) in zip(taps, seats, strict=True):
        tap.own.entries = tuple(sorted([*tap.own.entries, (watcher, place)], key=lambda e: e[0].depth))
    try:
        yield
    finally:
        with _locked():
            for tap, (module, _, _) in zip(taps, seats, strict=True):
                tap.own.entries = tuple(entry for entry in tap.own.entries if entry[0] is not watcher)
                tap.users -= 1
                if not tap.users:
                    tap.restore(vars(module))


def layer_name(name: str) -> str:
    """A module's only gates, or its first, go by the module's name."""
    return name.removesuffix(".sparse_gates.0").removesuffix(".sparse_gates")


def is_watched(model: nn.Module, kind: type[Watcher]) -> bool:
    """Whether this thread has a watcher of that kind on any of the model's layers."""
    taps: list[Any] = [layer._recorder for layer in gated_layers(model)]
    return any(isinstance(entry[0], kind) for tap in taps if tap is not None for entry in tap.own.entries)


def _join(module: nn.Module, key: str) -> _Tap:
    tap = vars(module).get(key)
    if tap is None:
        tap = _Tap()
        added = {key: tap, **(_overrides(module, tap) if key == "_tap" else {})}
        tap.replaced = {name: vars(module).get(name) for name in added}
        for name, value in added.items():
            vars(module)[name] = value
    tap.users += 1
    return tap


def _overrides(model: nn.Module, tap: _Tap) -> dict[str, Any]:
    """The model's `forward`, and what keeps that out of copies, where it would call the original."""
    forward = model.forward

    # Not a hook: torch.compile would not notice one coming and going.
    @functools.wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return tap.call(forward, args, kwargs)

    def state() -> dict[str, Any]:
        return tap.restore(dict(type(model).__getstate__(model)))

    def deepcopy(memo: dict[int, Any]) -> nn.Module:
        bare = object.__new__(type(model))
        vars(bare).update(tap.restore(dict(vars(model))))
        return copy.deepcopy(bare, memo)

    own_copying = {"__deepcopy__": deepcopy} if hasattr(type(model), "__deepcopy__") else {}
    return {"forward": watched, "__getstate__": state, **own_copying}


def _locked() -> AbstractContextManager:
    return nullcontext() if torch.compiler.is_compiling() else _lock


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval(), where layers with gates=None threshold and give true derivatives."""
    layers = [(layer, layer.gates) for layer in gated_layers(model) if layer.gates != "open"]
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        for layer, _ in layers:
            layer.gates = None
        yield
    finally:
        for layer, gates in layers:
            layer.gates = gates
        for module, training in modes:
            module.training = training


def is_recomputing() -> bool:
    """Checkpointing runs forward again during backward."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_in_a_function() -> bool:
    """As under reentrant checkpointing. A Function turns off forward-mode gradients, and no_grad does not."""
    if torch.compiler.is_compiling():
        return False
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensors_are_hooked() -> bool:
    """As under checkpointing that is not reentrant."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def unhooked() -> AbstractContextManager:
    """Hides from checkpointing the tensors that autograd saves within it."""
    if not saved_tensors_are_hooked():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)

"""Reads from a module's code which attention it calls. A call would need inputs, which `convert` lacks."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn import functional as F

SDPA = F.scaled_dot_product_attention
_UNKNOWN = object()
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD")


@functools.lru_cache(1024)
def methods(kind: type) -> dict[str, FunctionType]:
    """The methods that a class adds to those of PyTorch's and Transformers' base classes."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not _is_library(base.__module__):
            found.update(vars(base))
    return {
        name: method
        for name, method in sorted(found.items())
        if isinstance(method, FunctionType) and (name == "__call__" or not name.startswith("__"))
    }


@functools.lru_cache(1024)
def names_used(kind: type) -> frozenset[str]:
    """The globals and attributes that the methods of a class mention, and "@" if they use that operator."""
    names: set[str] = set()
    for method in methods(kind).values():
        for code in _with_nested(_unwrapped(method).__code__):
            names.update(code.co_names)
            names.update("@" for step in _steps(code) if step.opname == "BINARY_OP" and step.argrepr == "@")
    return frozenset(names)


def indexes(kind: type, table: str) -> bool:
    """Whether a class uses the global `table` other than as the first argument of `getattr`."""
    for method in methods(kind).values() if table in names_used(kind) else ():
        for code in _with_nested(_unwrapped(method).__code__):
            names = [step.argval for step in _steps(code) if step.opname != "PUSH_NULL"]
            if any(name == table and last != "getattr" for last, name in itertools.pairwise(names)):
                return True
    return False


def count_sdpa_calls(module: nn.Module) -> dict[str, int]:
    """The most calls of SDPA that one run of each method makes, with each loop taken once.

    It follows the functions that a method calls, but neither submodules nor the module's other methods.
    """
    kind: type = type(module)
    counts = {name: _count(method, module, ()) for name, method in methods(kind).items()}
    return {name: count for name, count in counts.items() if count}


def _count(callee: Any, owner: Any, callers: tuple[Any, ...]) -> int:
    if callee is SDPA:
        return 1
    if isinstance(callee, functools.partial):
        return _count(callee.func, owner, callers)
    if isinstance(callee, staticmethod | classmethod | MethodType):
        return _count(callee.__func__, getattr(callee, "__self__", owner), callers)
    if not isinstance(callee, FunctionType):
        call = (
            None if isinstance(callee, nn.Module | type) else inspect.getattr_static(callee, "__call__", None)
        )
        return _count(call, callee, callers) if isinstance(call, FunctionType) else 0
    function = _unwrapped(callee)
    if function in callers or _is_library(function.__module__ or ""):
        return 0
    return _count_in(function.__code__, function, owner, (*callers, function))


def _count_in(code: CodeType, function: FunctionType, owner: Any, callers: tuple[Any, ...]) -> int:
    """The longest path through the code, so that the branches of an `if` share their gates."""
    arriving: dict[int, int] = {}
    count = most = 0
    for step, value in _loads(code, function, owner):
        count = max(count, arriving.get(step.offset, 0))
        if isinstance(value, CodeType):
            count += _count_in(value, function, owner, callers)
        elif value is not _UNKNOWN:
            count += _count(value, owner, callers)
        most = max(most, count)
        if step.opcode in dis.hasjrel:
            arriving[step.argval] = max(count, arriving.get(step.argval, 0))
        if step.opname in _ENDS:
            count = 0
    return most


def _loads(code: CodeType, function: FunctionType, owner: Any) -> Iterator[tuple[dis.Instruction, Any]]:
    """Each instruction, and the object that it loads, if that is known before the code runs."""
    local = dict.fromkeys(function.__code__.co_varnames[:1], owner)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        local[name] = _contents(cell)
    value, steps = _UNKNOWN, _steps(code)
    for step, following in zip(steps, (*steps[1:], steps[-1]), strict=True):
        kind, name = step.opname, step.argval
        if kind == "LOAD_GLOBAL":
            value = function.__globals__.get(name, _UNKNOWN)
        elif kind.startswith("LOAD_FAST") or kind == "LOAD_DEREF":
            value = local.get(name[-1] if isinstance(name, tuple) else name, _UNKNOWN)
        elif kind == "LOAD_CONST" and isinstance(name, CodeType):
            value = name
        elif kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            value = _attribute(value, name, local.get("__class__"), owner)
        else:
            value = _UNKNOWN
        yield step, _UNKNOWN if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else value


def _attribute(value: Any, name: str, defining_class: Any, owner: Any) -> Any:
    if value is _UNKNOWN:  # Such as a module that the function itself imports, or `super()`.
        if name == SDPA.__name__:
            return SDPA
        inherits = isinstance(defining_class, type) and isinstance(owner, defining_class)
        bases = type(owner).__mro__[type(owner).__mro__.index(defining_class) + 1 :] if inherits else ()
        return next((vars(base)[name] for base in bases if name in vars(base)), _UNKNOWN)
    kind: type = type(value)
    if isinstance(value, nn.Module) and name in value._modules:
        return value._modules[name]
    if isinstance(value, nn.Module) and name in methods(kind):
        return None  # It has gates of its own.
    found = inspect.getattr_static(value, name, _UNKNOWN)
    bound = isinstance(found, FunctionType) and inspect.getattr_static(kind, name, None) is found
    return MethodType(found, value) if bound else found


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _UNKNOWN


def _unwrapped(function: FunctionType) -> FunctionType:
    def is_last(wrapper: Any) -> bool:
        return not isinstance(wrapper.__wrapped__, FunctionType)

    return inspect.unwrap(function, stop=is_last)


@functools.lru_cache(4096)
def _steps(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_library(name: str) -> bool:
    """Code that is not worth reading, since it either calls no attention or is converted another way."""
    package, _, rest = name.partition(".")
    if package == "transformers":
        return not rest.startswith("models.")
    return package in ("torch", "sparse_attn", "numpy", "einops") or package in sys.stdlib_module_names

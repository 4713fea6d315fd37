"""Runs a copy of a Python function that can reach nothing but proxies and constants."""

from __future__ import annotations

import builtins
import inspect
import operator
from collections.abc import Callable
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

from torch import nn

from .proxies import MISSING, Held, Value, class_of, has_attribute, real, trace_of

if TYPE_CHECKING:
    from .tracing import Trace


def _is_instance(value: Any, classes: Any) -> bool:
    return issubclass(class_of(value), real(classes)) if type(value) is Value else isinstance(*real((value, classes)))


def _get_attribute(value: Any, name: str, *default: Any) -> Any:
    if type(value) is Value and default:
        return trace_of(value).tape.record(getattr, (value, name, *default))
    return getattr(value, name, *default)


_ERRORS = [each for each in vars(builtins).values() if inspect.isclass(each) and issubclass(each, Exception)]
# The classes that traced code gets as they are.
TYPES = {bool, dict, enumerate, float, int, list, map, range, reversed, set, slice, str, tuple, zip, *_ERRORS}
_BUILTINS = {
    **{each.__name__: each for each in TYPES},
    **{each.__name__: each for each in (abs, all, any, iter, len, max, min, next, sum)},
    "isinstance": _is_instance,
    "hasattr": has_attribute,
    "getattr": _get_attribute,
    "dir": lambda value: value.__dir__() if type(value) is Value else trace_of(value).refuse("it uses dir"),
    "callable": lambda value: _is_instance(value, Callable),
}


class _Parent:
    """What ``super()`` gives."""

    def __init__(self, kind: Held, owner: Held) -> None:
        self._kind, self._owner = kind, owner

    def __getattr__(self, name: str) -> Any:
        return trace_of(self._owner).objects.inherited_method(real(self._kind), real(self._owner), name)


class _Globals(dict[str, Any]):
    """Reads of a function's globals pass through the trace, and writes stay here."""

    def __init__(self, trace: Trace, actual: dict[str, Any], implied_by_super: tuple[Any, ...]) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self._trace, self._actual, self._implied_by_super = trace, actual, implied_by_super

    def __missing__(self, name: str) -> Any:
        if self._trace.tape.is_unwinding:
            self._trace.refuse("it catches errors")
        if name in self._actual:
            return self._trace.objects.read(dict.get, self._actual, name, MISSING)
        builtin = {"super": self._super, "type": self._type}.get(name) or _BUILTINS.get(name)
        return builtin or self._trace.refuse(f"it uses {name}")

    def _import(self, name: str, _: object, __: object, names: Any, level: int) -> Any:
        return self._trace.objects.wrap(__import__(name, self._actual, None, names, level))

    def _super(self, *args: Any) -> _Parent:
        args = args or self._implied_by_super
        return _Parent(*args) if list(map(type, args)) == [Held, Held] else self._trace.refuse("it uses super")

    def _type(self, value: Any) -> Any:
        return value.__class__ if type(value) in (Value, Held) else self._trace.objects.wrap(type(value))


def call_isolated(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if inspect.isgeneratorfunction(function) and function.__module__ != nn.Module.__module__:
        trace.refuse(f"it uses the generator {function.__name__}")
    read, wrap, code = trace.objects.read, trace.objects.wrap, function.__code__
    captured = [read(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    own_class = dict(zip(code.co_freevars, captured, strict=True)).get("__class__")
    scope, cells = _Globals(trace, function.__globals__, (own_class, *args[:1])), tuple(map(CellType, captured))
    copy = FunctionType(code, scope, None, tuple(map(wrap, function.__defaults__ or ())), cells)
    copy.__kwdefaults__ = {name: wrap(each) for name, each in (function.__kwdefaults__ or {}).items()}
    result = copy(*args, **kwargs)
    if len(scope) > 1 or not all(map(operator.is_, (cell.cell_contents for cell in cells), captured)):
        trace.refuse("it assigns to a variable outside itself")
    return result

"""What a traced forward gets in place of real objects, so that it can neither change them nor depend on them unseen."""

from __future__ import annotations

import builtins
import inspect
import operator
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from .program import Method
from .roles import METHODS

if TYPE_CHECKING:
    from .tracing import Trace

MISSING = object()


class Proxy:
    """Its own attributes have mangled names, which no traced code asks for."""

    def __init__(self, trace: Trace) -> None:
        object.__setattr__(self, "_Proxy__trace", trace)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> NoReturn:
        _trace(self).refuse("it turns a value into text")


def _trace(proxy: Proxy) -> Trace:
    return vars(proxy)["_Proxy__trace"]


class Value(Proxy):
    """Something that only a real call will know. What is done to it is recorded, and nothing can be asked of it."""

    def __getattr__(self, name: str) -> Any:
        trace = _trace(self)
        if name in METHODS:
            return lambda *args, **kwargs: trace.call_method(self, name, args, kwargs)
        if name in ("dim", "ndim") and trace.is_matrix(self):
            return 2 if name == "ndim" else lambda: 2
        return trace.attribute_of(self, name)

    def __dir__(self) -> Any:
        return _Names(self)

    def __bool__(self) -> NoReturn:
        _trace(self).refuse("it branches on its data")

    def __iter__(self) -> NoReturn:
        _trace(self).refuse("it loops over or unpacks its data")

    def __index__(self) -> NoReturn:
        _trace(self).refuse("it needs a size or number from its data")

    __len__ = __float__ = __index__

    def __enter__(self, *_: object) -> NoReturn:
        _trace(self).refuse("it has a `with` block")

    __exit__ = __enter__

    def __setattr__(self, name: str, value: Any) -> None:
        _trace(self).assign(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _trace(self).record(Method("__call__"), (self, *args), kwargs)


class _Names:
    """What ``__dir__`` gives, for ``"replace_feature" in x.__dir__()``."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __contains__(self, name: str) -> bool:
        return _has_attribute(self._value, name)


def _record_operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: _trace(args[0]).call_library(function, args[::-1] if reflected else args, {})


for _name in ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    setattr(Value, f"__{_name}__", _record_operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _record_operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _record_operator(getattr(operator, f"__i{_name}__")))
for _name in ("neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(Value, f"__{_name}__", _record_operator(getattr(operator, _name)))


class Held(Proxy):
    """An object that exists already, such as a module. It can be read, and each reading becomes a guard."""

    __hash__ = Proxy.__hash__

    def __getattr__(self, name: str) -> Any:
        value = _trace(self).read_attribute(real(self), name)
        if value is MISSING:
            raise AttributeError(f"{type(real(self)).__name__} has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        _trace(self).refuse(f"it assigns to {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _trace(self).call(real(self), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(_trace(self).contents(real(self)))

    def __len__(self) -> int:
        return len(_trace(self).contents(real(self)))

    def __getitem__(self, key: Any) -> Any:
        return _trace(self).contents(real(self))[key]

    def __bool__(self) -> bool:
        if hasattr(type(real(self)), "__bool__"):
            _trace(self).refuse(f"it branches on a {type(real(self)).__name__}")
        return not hasattr(type(real(self)), "__len__") or len(self) > 0

    def __eq__(self, other: object) -> bool:
        if any(
            inspect.getattr_static(type(real(each)), "__eq__") is not object.__eq__
            for each in (self, other)
            if isinstance(each, Held)
        ):
            _trace(self).refuse(f"it compares a {type(real(self)).__name__}")
        return self is other


def real(value: Any) -> Any:
    """What a `Held` stands for. Anything else stands for itself."""
    if type(value) is tuple:
        return tuple(map(real, value))
    return _trace(value).held[value] if isinstance(value, Held) else value


def _kind_of(value: Value) -> type:
    return _trace(value).kinds.get(value) or _trace(value).refuse("it asks what kind of object a result is")


def _is_instance(value: Any, classes: Any) -> bool:
    return issubclass(_kind_of(value), real(classes)) if type(value) is Value else isinstance(*real((value, classes)))


def _has_attribute(value: Any, name: str) -> bool:
    if type(value) is not Value:
        return hasattr(value, name)
    # An instance may have more than its class does.
    return hasattr(_kind_of(value), name) or _trace(value).refuse(f"it asks whether a tensor has {name}")


def _get_attribute(value: Any, name: str, *default: Any) -> Any:
    if type(value) is Value and default:
        return _trace(value).record(getattr, (value, name, *default))
    return getattr(value, name, *default)


_TYPES = bool, dict, enumerate, float, int, list, map, range, reversed, set, slice, str, tuple, zip
_BUILTINS = {
    **{each.__name__: each for each in (*_TYPES, abs, all, any, iter, len, max, min, next, sum)},
    **{name: each for name, each in vars(builtins).items() if inspect.isclass(each) and issubclass(each, Exception)},
    "isinstance": _is_instance,
    "hasattr": _has_attribute,
    "getattr": _get_attribute,
    "dir": lambda value: value.__dir__() if type(value) is Value else _trace(value).refuse("it uses dir"),
    "callable": lambda value: _is_instance(value, Callable),
}


class _Globals(dict[str, Any]):
    """Reads of a function's globals pass through the trace, and writes stay here."""

    def __init__(self, trace: Trace, actual: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._trace, self._actual = trace, actual

    def __missing__(self, name: str) -> Any:
        if self._trace.is_unwinding:
            self._trace.refuse("it catches errors")
        if name in self._actual:
            return self._trace.read(dict.get, self._actual, name, MISSING)
        return _BUILTINS[name] if name in _BUILTINS else self._trace.refuse(f"it uses {name}")


def call_isolated(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a copy of a Python function that can reach nothing but proxies and constants."""
    if inspect.isgeneratorfunction(function) and function.__module__ != nn.Module.__module__:
        trace.refuse(f"it uses the generator {function.__name__}")
    scope = _Globals(trace, function.__globals__)
    captured = [trace.read(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    cells = tuple(map(CellType, captured))
    copy = FunctionType(function.__code__, scope, None, tuple(map(trace.wrap, function.__defaults__ or ())), cells)
    copy.__kwdefaults__ = {name: trace.wrap(each) for name, each in (function.__kwdefaults__ or {}).items()}
    result = copy(*args, **kwargs)
    if len(scope) > 1 or not all(map(operator.is_, (cell.cell_contents for cell in cells), captured)):
        trace.refuse("it assigns to a variable outside itself")
    return result

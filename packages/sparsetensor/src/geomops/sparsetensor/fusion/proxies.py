"""What a traced forward gets in place of real objects, so that it can neither change them nor depend on them unseen.

Every attribute of a proxy is that of the thing it stands for, ``__class__`` included. So test for one with ``type``.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .program import Method
from .roles import METHODS

if TYPE_CHECKING:
    from .tracing import Trace

MISSING = object()
# These cannot be changed, so they need no proxy.
CONSTANTS = type(None), type(...), bool, int, float, str, range, torch.dtype, torch.device, torch.Size, Enum


class Proxy:
    def __init__(self, trace: Trace, subject: Any) -> None:
        object.__setattr__(self, "trace", trace)
        object.__setattr__(self, "subject", subject)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> NoReturn:
        trace_of(self).refuse("it turns a value into text")


def trace_of(proxy: Proxy) -> Trace:
    return object.__getattribute__(proxy, "trace")


def number_of(value: Value) -> int:
    return object.__getattribute__(value, "subject")


def real(value: Any) -> Any:
    """What a `Held` stands for. Anything else stands for itself."""
    if type(value) is tuple:
        return tuple(map(real, value))
    return object.__getattribute__(value, "subject") if type(value) is Held else value


class Value(Proxy):
    """Something that only a real call will know. What is done to it is recorded, and nothing can be asked of it."""

    def __getattribute__(self, name: str) -> Any:
        trace = trace_of(self)
        if name in METHODS:
            return lambda *args, **kwargs: trace.call_method(self, name, args, kwargs)
        if name in ("dim", "ndim") and trace.tape.is_matrix(self):
            return 2 if name == "ndim" else lambda: 2
        if name == "__class__":
            return trace.objects.wrap(class_of(self))
        if name == "__dir__":
            return lambda: _Names(self)
        return trace.tape.attribute(self, name)

    def __bool__(self) -> NoReturn:
        trace_of(self).refuse("it branches on its data")

    def __iter__(self) -> NoReturn:
        trace_of(self).refuse("it loops over or unpacks its data")

    def __index__(self) -> NoReturn:
        trace_of(self).refuse("it needs a size or number from its data")

    __len__ = __float__ = __index__

    def __enter__(self, *_: object) -> NoReturn:
        trace_of(self).refuse("it has a `with` block")

    __exit__ = __enter__

    def __setattr__(self, name: str, value: Any) -> None:
        trace_of(self).assign(self, name, value)

    def __delattr__(self, name: str) -> NoReturn:
        trace_of(self).refuse(f"it deletes {name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return trace_of(self).tape.record(Method("__call__"), (self, *args), kwargs)


def class_of(value: Value) -> type:
    trace = trace_of(value)
    return trace.tape.kind_of(value) or trace.refuse("it asks what kind of object a result is")


def has_attribute(value: Any, name: str) -> bool:
    if type(value) is not Value:
        return hasattr(value, name)
    # An instance may have more than its class does.
    is_inherited = any(name in vars(each) for each in class_of(value).__mro__)
    return is_inherited or trace_of(value).refuse(f"it asks whether a tensor has {name}")


class _Names:
    """What ``__dir__`` gives, for ``"replace_feature" in x.__dir__()``."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __contains__(self, name: str) -> bool:
        return has_attribute(self._value, name)


def _record_operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: trace_of(args[0]).call_library(function, args[::-1] if reflected else args, {})


for _name in ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Value, f"__{_name}__", _record_operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _record_operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _record_operator(getattr(operator, f"__i{_name}__")))
for _name in ("neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(Value, f"__{_name}__", _record_operator(getattr(operator, _name)))


class Held(Proxy):
    """An object that exists already, such as a module. It can be read, and each reading becomes a guard."""

    __hash__ = Proxy.__hash__

    def __getattribute__(self, name: str) -> Any:
        value = trace_of(self).objects.attribute(real(self), name)
        if value is MISSING:
            raise AttributeError(f"{type(real(self)).__name__} has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, *_: object) -> NoReturn:
        trace_of(self).refuse(f"it assigns to {name}")

    __delattr__ = __setattr__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return trace_of(self).call(real(self), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(trace_of(self).objects.contents(real(self)))

    def __len__(self) -> int:
        return len(trace_of(self).objects.contents(real(self)))

    def __getitem__(self, key: Any) -> Any:
        return trace_of(self).objects.contents(real(self))[key]

    def __bool__(self) -> bool:
        if inspect.isclass(real(self)):
            return True
        if hasattr(type(real(self)), "__bool__"):
            trace_of(self).refuse(f"it branches on a {type(real(self)).__name__}")
        return not hasattr(type(real(self)), "__len__") or len(self) > 0

    def __eq__(self, other: object) -> Any:
        if type(other) is Value:
            return NotImplemented
        for each in (self, other):
            if type(each) is Held and inspect.getattr_static(type(real(each)), "__eq__") is not object.__eq__:
                trace_of(self).refuse(f"it compares a {type(real(each)).__name__}")
        return self is other

"""A trace's readings of real objects: modules, globals, closures and containers.

A reading becomes a guard, which is checked before each later call. If the forward may have changed the object by then,
it becomes a step instead.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._runtime.watchers import has_hooks, stay_unhooked
from ..spconv.modules import SparseSequential
from .isolation import TYPES, call_isolated
from .program import Guard
from .proxies import CONSTANTS, MISSING, Held

if TYPE_CHECKING:
    from .tracing import Trace

_SEQUENCES, _MAPPINGS = (list, nn.ModuleList, nn.Sequential, SparseSequential), (dict, nn.ModuleDict)
_GETTERS = {each.__getitem__ for each in (*_SEQUENCES, *_MAPPINGS)}  # a subclass with its own may give anything


class Objects:
    def __init__(self, trace: Trace, module: nn.Module) -> None:
        self.is_volatile = False  # whether a step may have changed anything at all
        self.singletons: dict[int, Any] = {}  # the constants read, by id, that code tells apart with `is`
        self._trace, self._module = trace, module
        self._guards: dict[tuple[Any, ...], Guard] = {}
        self._unhooked: dict[int, nn.Module] = {}
        self._proxies: dict[int, Any] = {}
        self._called: set[int] = set()  # the modules that a step may have changed

    def guards(self) -> list[Guard]:
        return [(stay_unhooked(list(self._unhooked.values())), True), *self._guards.values()]

    def guarded(self, question: Callable[..., Any], *args: Any) -> Any:
        key = question, *(each if type(each) is str else id(each) for each in args)
        self._guards[key] = partial(question, *args), question(*args)
        return self._guards[key][1]

    def is_unhooked(self, module: nn.Module, test: Callable[[nn.Module], bool]) -> bool:
        """`guarded` for a test of hooks. All the modules that pass one share a single quick guard."""
        if not test(module):
            return self.guarded(test, module)
        self._unhooked[id(module)] = module
        return True

    def wrap(self, value: Any) -> Any:
        """What the traced code gets in place of a real object."""
        if isinstance(value, Enum | torch.dtype):
            self.singletons[id(value)] = value
        if isinstance(value, CONSTANTS) or (type(value) is type and value in TYPES):
            return value
        if type(value) is tuple:
            return tuple(map(self.wrap, value))
        if type(value) is object:
            self._trace.refuse("it uses a sentinel")
        if id(value) not in self._proxies:
            tape = self._trace.tape
            is_tensor = isinstance(value, Tensor)
            proxy = tape.value(tape.constant(value), type(value)) if is_tensor else Held(self._trace, value)
            self._proxies[id(value)] = proxy
        return self._proxies[id(value)]

    def read(self, getter: Callable[..., Any], *args: Any, owner: Any = None) -> Any:
        """``getter(*args)``: now, under a guard, or as a step if it is a tensor or a call may have changed it."""
        value, record = getter(*args), self._trace.tape.record
        if not (callable(value) or isinstance(value, ModuleType)) and self._may_have_changed(owner):
            if value is MISSING:
                self._trace.refuse("it looks for an attribute")
            return record(_Read(getter, args), ())
        if isinstance(value, Tensor):
            return record(_Read(getter, args), (), kind=self.guarded(_type_read, getter, *args))
        if getter(*args) is not value:
            self._trace.refuse(f"it uses {args[1]} of a {type(args[0]).__name__}")
        return MISSING if self.guarded(getter, *args) is MISSING else self.wrap(value)

    def attribute(self, owner: Any, name: str) -> Any:
        """`MISSING` if there is none."""
        if isinstance(owner, _MAPPINGS) and name in ("get", "items", "keys", "values"):
            return getattr(self.contents(owner), name)
        static = None if inspect.isclass(owner) else inspect.getattr_static(type(owner), name, None)
        if type(static) is property:
            return call_isolated(self._trace, self.guarded(getattr, type(owner), name).fget, (self.wrap(owner),), {})
        own = {} if inspect.isclass(owner) else getattr(owner, "__dict__", {})
        for store in (own, own.get("_modules", {})):
            if name in store:
                return self.read(dict.get, store, name, MISSING, owner=owner)
        if type(static) is FunctionType:
            self.guarded(dict.get, own, name)
            return self.wrap(self.method(owner, name))
        return self.read(getattr, owner, name, MISSING, owner=owner)

    def method(self, owner: Any, name: str) -> MethodType:
        """The class's, whatever the instance has under that name."""
        return MethodType(self.guarded(getattr, type(owner), name), owner)

    def inherited_method(self, kind: type, owner: Any, name: str) -> Any:
        """``super(kind, owner).name``."""
        function = self.guarded(_inherited, kind, owner, name)
        if type(function) is not FunctionType:
            self._trace.refuse(f"it uses super().{name}")
        return self.wrap(MethodType(function, owner))

    def contents(self, container: Any) -> Any:
        """A copy of a list or dict, of torch's or Python's, with proxies in it."""
        if getattr(type(container), "__getitem__", None) not in _GETTERS:
            self._trace.refuse(f"it looks into a {type(container).__name__}")
        items = _items(container)
        if self._may_have_changed(container) and not (items and isinstance(items[-1], nn.Module)):
            self._trace.refuse(f"it reads a {type(container).__name__} that a call before may change")
        if isinstance(container, nn.Module):  # whose own iterator is slow
            question = partial(_has_children, container, list(container._modules.items()))
        else:
            question = partial(_holds, container, items)
        self._guards[_holds, id(container)] = question, True
        proxies = self.wrap(items)
        if isinstance(container, _MAPPINGS):
            return dict(zip(proxies[: len(container)], proxies[len(container) :], strict=True))
        return list(proxies)

    def lend(self, value: Any) -> None:
        """Notes that code which is not followed gets hold of a real object."""
        if isinstance(value, nn.Module) and value is not self._module:
            modules = list(value.modules())
            self._called.update(map(id, modules))
            self.is_volatile |= any(map(has_hooks, modules))
        elif not inspect.isclass(value):
            self.is_volatile = True

    def _may_have_changed(self, owner: Any) -> bool:
        """A module that was called may have changed itself, or any plain object that it shares."""
        return self.is_volatile or (id(owner) in self._called if isinstance(owner, nn.Module) else bool(self._called))


class _Read:
    def __init__(self, getter: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._getter, self._args = getter, args

    def __call__(self) -> Any:
        return self._getter(*self._args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Read) and self._args[0] is other._args[0] and self._args[1] == other._args[1]


def _type_read(getter: Callable[..., Any], *args: Any) -> type:
    return type(getter(*args))


def _inherited(kind: type, owner: Any, name: str) -> Any:
    method = getattr(super(kind, owner), name, None)
    return method.__func__ if type(method) is MethodType and method.__self__ is owner else None


def _items(container: Any) -> tuple[Any, ...]:
    return (*container.keys(), *container.values()) if isinstance(container, _MAPPINGS) else tuple(container)


def _holds(container: Any, items: tuple[Any, ...]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _has_children(container: nn.Module, children: list[Any]) -> bool:
    return list(container._modules.items()) == children

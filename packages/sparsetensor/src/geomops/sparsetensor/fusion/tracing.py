"""Finds out what a module's forward does, by running it on proxies, and refuses whatever it cannot prove.

torch.fx would not do: it turns ``a += b`` into ``a + b``, answers questions about a proxy as if it were the tensor,
and lets the traced code change real objects.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._runtime.watchers import has_hooks, is_plain, stay_unhooked
from ..spconv.modules import SparseSequential, is_spconv_module
from ..spconv.tensor import SparseConvTensor
from .program import ByName, Guard, Method, Step
from .proxies import MISSING, Held, Value, call_isolated, real
from .roles import APIS, FEATURES, FUNCTIONS, IDENTITIES, LAYERS, METHODS, UNKNOWN, Known, Role, convolutions_in

_CONSTANTS = type(None), type(...), bool, int, float, str, range, torch.dtype, torch.device, torch.Size, Enum
_LIBRARIES = "torch", "geomops", "math", "_operator"  # whose functions are called as they are, and not followed
_SEQUENCES, _MAPPINGS = (list, nn.ModuleList, nn.Sequential, SparseSequential), (dict, nn.ModuleDict)
_MOST_STEPS = 1000


class Refusal(BaseException):
    """Says why a forward cannot be traced. It passes through the forward's own ``except Exception``."""


class Probe(NamedTuple):
    """A change to one step's outcome: see `probing`."""

    step: int
    outcome: Callable[[Sequence[Any]], Any]  # of the step's arguments


class Trace:
    """The steps of ``module.forward``. Its inputs have these classes, and the last of them these names."""

    def __init__(
        self,
        module: nn.Module,
        kinds: Sequence[type],
        names: Sequence[str],
        runs_own_forward: Callable[[nn.Module], bool],
        first: Trace | None = None,
        probe: Probe | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self._guards: dict[tuple[Any, ...], Guard] = {}
        self.constants: dict[int, Any] = {}
        self.held: dict[Held, Any] = {}
        self.kinds: dict[Value, type] = {}
        self.matrix_inputs: set[int] = set()  # those whose features were taken to have two axes
        self.reason: str | None = None
        self.result: int | None = None
        self._module, self._signature, self._runs_own_forward = module, (kinds, names), runs_own_forward
        self.error: Exception | None = None
        self.uncertain: list[int] = []  # the steps that may give anything
        self.stand_in: int | None = None  # the value that the probe's step gave
        self.is_unwinding = False  # whether that step raised an error
        self._probe = probe
        # Whether each call of a module was followed, which a probe takes over from the first trace.
        self._followed: dict[tuple[int, int], bool] = first._followed if first else {}
        self._numbers: dict[Value, int] = {}
        self._unhooked: dict[int, nn.Module] = {}
        self._proxies: dict[int, Any] = {}
        self._matrices: dict[Value, int] = {}  # the features of an input or of a convolution, with its number
        self._called: set[int] = set()  # the modules that a step may have changed
        self._is_volatile = False  # whether one may have changed anything at all

        self.inputs = list(range(-len(kinds), 0))
        args = [
            None if kind is type(None) else self._value(each, kind)
            for each, kind in zip(self.inputs, kinds, strict=True)
        ]
        try:
            forward = partial(self.call, MethodType(self._class_attribute(module, "forward"), module))
            result = ByName(lambda *args, **kwargs: forward(args, kwargs), tuple(names))(*args)
            self.result = self._number(result, takes_lists=True)
        except Refusal:
            pass
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames would keep the real call's tensors alive
            self.reason = self.reason or f"tracing it raised {type(error).__name__}: {error}"

    def again(self, probe: Probe) -> Trace:
        return Trace(self._module, *self._signature, self._runs_own_forward, self, probe)

    def guards(self) -> list[Guard]:
        return [(stay_unhooked(list(self._unhooked.values())), True), *self._guards.values()]

    def followed_modules(self) -> set[int]:
        """The ids of the modules whose own steps are among these."""
        return {module for (module, _), is_followed in self._followed.items() if is_followed}

    def refuse(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Refusal

    # Values and steps. Inputs have negative numbers, and constants come after those of all steps.

    def _value(self, number: int, kind: type | None = None) -> Value:
        value = Value(self)
        self._numbers[value] = number
        if kind is not None:
            self.kinds[value] = kind
        return value

    def _constant(self, value: Any) -> int:
        number = _MOST_STEPS + len(self.constants)
        self.constants[number] = value
        return number

    def _number(self, value: Any, takes_lists: bool) -> int:
        """A list is made anew for each use, so only a callee that leaves it alone `takes_lists`."""
        if type(value) is Value:
            return self._numbers[value]
        if type(value) is tuple or (takes_lists and type(value) in (list, dict)):
            parts = tuple(value.items() if type(value) is dict else value)
            return self._number(self.record(_Collect(type(value)), parts, takes_lists=takes_lists), takes_lists)
        if type(value) is slice:
            return self._number(self.record(slice, (value.start, value.stop, value.step)), takes_lists)
        if type(value) is Held:
            value = real(value)
            self._lend(value)
        elif not isinstance(value, _CONSTANTS):
            self.refuse(f"it passes on a {type(value).__name__}")
        return self._constant(value)

    def record(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        known: Known = UNKNOWN,
        module: Any = None,
        kind: type | None = None,
        takes_lists: bool = False,
    ) -> Any:
        """Adds a step, whose result has the class `kind` if that is known."""
        if kwargs:
            known = known if known.role is Role.RELU and set(kwargs) == {"inplace"} and args else UNKNOWN
            function, args = ByName(function, tuple(kwargs)), (*args, *kwargs.values())
        inputs = tuple(self._number(each, takes_lists) for each in args)
        number = len(self.steps)
        if number == _MOST_STEPS:
            self.refuse(f"it has over {_MOST_STEPS} steps")
        self.steps.append(Step(function, inputs, number, known, module))
        if self._probe and self._probe.step == number:
            self.is_unwinding = True
            outcome = self._probe.outcome(args)
            self.is_unwinding, self.stand_in = False, self._numbers.get(outcome)
            return outcome
        if kind is None and known.role in (Role.OTHER, Role.FEATURES):
            self.uncertain.append(number)
        return self._value(number, kind)

    def is_matrix(self, value: Value) -> bool:
        if self._matrices.get(value, 0) < 0:
            self.matrix_inputs.add(self._matrices[value])
        return value in self._matrices

    def attribute_of(self, value: Value, name: str) -> Any:
        kind = self.kinds.get(value, object)
        if name not in FEATURES:
            return self.record(getattr, (value, name))
        if kind not in FEATURES[name]:
            return self.record(getattr, (value, name), known=Known(Role.FEATURES, object))
        features = self.record(getattr, (value, name), known=Known(Role.FEATURES, kind), kind=Tensor)
        number = self._numbers[value]
        if not self._is_volatile and (number < 0 or self.steps[number].known.role is Role.CONVOLUTION):
            self._matrices[features] = number
        return features

    def assign(self, owner: Value, name: str, value: Any) -> None:
        self.record(setattr, (owner, name, value))
        self._is_volatile = True

    # Reading real objects

    def wrap(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return value
        if type(value) is tuple:
            return tuple(map(self.wrap, value))
        if id(value) not in self._proxies:
            if isinstance(value, Tensor):
                self._proxies[id(value)] = self._value(self._constant(value), type(value))
            else:
                self._proxies[id(value)] = proxy = Held(self)
                self.held[proxy] = value
        return self._proxies[id(value)]

    def _guarded(self, question: Callable[..., Any], *args: Any) -> Any:
        key = question, *(each if type(each) is str else id(each) for each in args)
        self._guards[key] = partial(question, *args), question(*args)
        return self._guards[key][1]

    def read(self, getter: Callable[..., Any], *args: Any, owner: Any = None) -> Any:
        """``getter(*args)``: now, under a guard, or as a step if it is a tensor or a call may have changed it."""
        value = getter(*args)
        if not (callable(value) or isinstance(value, ModuleType)) and self._may_have_changed(owner):
            return (
                self.refuse("it looks for an attribute") if value is MISSING else self.record(_Read(getter, args), ())
            )
        if isinstance(value, Tensor):
            return self.record(_Read(getter, args), (), kind=self._guarded(_type_read, getter, *args))
        if getter(*args) is not value:
            self.refuse(f"it uses {args[1]} of a {type(args[0]).__name__}")
        return MISSING if self._guarded(getter, *args) is MISSING else self.wrap(value)

    def _may_have_changed(self, owner: Any) -> bool:
        """A module that was called may have changed itself, or any plain object that it shares."""
        return self._is_volatile or (id(owner) in self._called if isinstance(owner, nn.Module) else bool(self._called))

    def _class_attribute(self, owner: Any, name: str) -> Any:
        return self._guarded(getattr, type(owner), name)

    def read_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, _MAPPINGS) and name in ("get", "items", "keys", "values"):
            return getattr(self.contents(owner), name)
        static = None if inspect.isclass(owner) else inspect.getattr_static(type(owner), name, None)
        if type(static) is property:
            return call_isolated(self, self._class_attribute(owner, name).fget, (self.wrap(owner),), {})
        own = {} if inspect.isclass(owner) else getattr(owner, "__dict__", {})
        for store in (own, own.get("_modules", {})):
            if name in store:
                return self.read(dict.get, store, name, MISSING, owner=owner)
        if type(static) is FunctionType:
            self._guarded(dict.get, own, name)
            return self.wrap(MethodType(self._class_attribute(owner, name), owner))
        return self.read(getattr, owner, name, MISSING, owner=owner)

    def contents(self, container: Any) -> Any:
        """A copy of a list or dict, of torch's or Python's, with proxies in it."""
        if not isinstance(container, (*_SEQUENCES, *_MAPPINGS)):
            self.refuse(f"it looks into a {type(container).__name__}")
        items = _items(container)
        if self._may_have_changed(container) and not (items and isinstance(items[-1], nn.Module)):
            self.refuse(f"it reads a {type(container).__name__} that a call before may change")
        if isinstance(container, nn.Module):  # whose own iterator is slow
            self._guards[_holds, id(container)] = (
                partial(_has_children, container, list(container._modules.items())),
                True,
            )
        else:
            self._guards[_holds, id(container)] = partial(_holds, container, items), True
        proxies = self.wrap(items)
        half = len(items) // 2
        return dict(zip(proxies[:half], proxies[half:], strict=True)) if isinstance(container, _MAPPINGS) else proxies

    def _lend(self, value: Any) -> None:
        """Notes that code which is not followed gets hold of a real object."""
        if isinstance(value, nn.Module) and value is not self._module:
            self._called.update(map(id, value.modules()))
            self._is_volatile |= any(map(has_hooks, value.modules()))
        elif not inspect.isclass(value):
            self._is_volatile = True

    # Calls

    def call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, nn.Module):
            return self._call_module(callee, args, kwargs)
        if type(callee) is MethodType and type(callee.__func__) is FunctionType:
            return call_isolated(self, callee.__func__, (self.wrap(callee.__self__), *args), kwargs)
        if str(getattr(callee, "__module__", "")).partition(".")[0] in _LIBRARIES:
            return self.call_library(callee, args, kwargs)
        if type(callee) is FunctionType:
            return call_isolated(self, callee, args, kwargs)
        return self.refuse(f"it calls {getattr(callee, '__name__', type(callee).__name__)}")

    def call_library(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = FUNCTIONS.get(id(function), UNKNOWN)
        takes_lists = function is not operator.setitem
        return self.record(function, args, kwargs, known, kind=self._kind_after(known, args), takes_lists=takes_lists)

    def call_method(self, value: Value, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = METHODS[name]
        return self.record(Method(name), (value, *args), kwargs, known, kind=self._kind_after(known, (value,)))

    def _kind_after(self, known: Known, args: Sequence[Any]) -> type | None:
        """What fusion knows gives a sparse tensor for a sparse tensor."""
        if known.role is Role.CONVOLUTION:
            return known.kind
        kind = self.kinds.get(args[0]) if args and type(args[0]) is Value and known is not UNKNOWN else None
        return kind if kind in APIS else None

    def _call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_simple = len(args) == 1 and not kwargs and type(args[0]) is not tuple
        known = LAYERS.get(type(module))
        if is_simple and (known or type(module) in IDENTITIES) and self._is_unhooked(module, _is_plain):
            if known is None:
                return args[0]
            inner = self._guarded(dict.get, module._modules, known.inner) if known.inner else module
            if not known.inner or (
                LAYERS.get(type(inner)) == Known(known.role) and self._is_unhooked(inner, _is_plain)
            ):
                return self.record(module, args, None, known, inner, self._kind_after(known, args))
        elif is_simple and self._is_unhooked(module, self._runs_own_forward):
            return self._follow(module, args[0])
        return self._call_unseen(module, args, kwargs)

    def _is_unhooked(self, module: nn.Module, test: Callable[[nn.Module], bool]) -> bool:
        if not test(module):
            return self._guarded(test, module)
        self._unhooked[id(module)] = module
        return True

    def _call_unseen(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._lend(module)
        return self.record(module, args, kwargs)

    def _follow(self, module: nn.Module, input: Any) -> Any:
        """Goes into a module that is only a part of a block, since a run may go on after it."""
        call = id(module), len(self.steps)
        if call not in self._followed:
            self._followed[call] = _is_part(module) and self._can_follow(module, self.kinds.get(input))
        if not self._followed[call]:
            return self._call_unseen(module, (input,), {})
        if type(module) is not SparseSequential:
            return self.call(MethodType(self._class_attribute(module, "forward"), module), (input,), {})
        for child in self.contents(module):
            input = child(input) if is_spconv_module(real(child)) else input.replace_feature(child(input.features))
        return input

    def _can_follow(self, module: nn.Module, kind: type | None) -> bool:
        if type(module) is SparseSequential:
            # What a child gets depends on what the one before it gave.
            layers = [each for each in module.modules() if is_spconv_module(each)]
            are_known = all(type(each) in (SparseSequential, *LAYERS) and _is_plain(each) for each in layers)
            return are_known and kind is SparseConvTensor
        can_know = kind is not None or type(module) is nn.Sequential
        return can_know and Trace(module, [kind or object], (), self._runs_own_forward).reason is None


def _is_plain(module: nn.Module) -> bool:
    return is_plain(module, type(module))


def _is_part(module: nn.Module) -> bool:
    """Whether it is a container of single layers, or a wrapper around one convolution."""
    if type(module) in (nn.Sequential, SparseSequential):
        return all(type(each) in LAYERS or not each._modules or _is_part(each) for each in module.children())
    return len(convolutions_in(module)) == 1 and not type(module).forward.__module__.startswith("geomops.")


@dataclass(frozen=True)
class _Collect:
    kind: type

    def __call__(self, *parts: Any) -> Any:
        return self.kind(parts)


class _Read:
    def __init__(self, getter: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._getter, self._args = getter, args

    def __call__(self) -> Any:
        return self._getter(*self._args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Read) and self._args[0] is other._args[0] and self._args[1] == other._args[1]


def _type_read(getter: Callable[..., Any], *args: Any) -> type:
    return type(getter(*args))


def _items(container: Any) -> tuple[Any, ...]:
    return (*container.keys(), *container.values()) if isinstance(container, _MAPPINGS) else tuple(container)


def _holds(container: Any, items: tuple[Any, ...]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _has_children(container: nn.Module, children: list[Any]) -> bool:
    return list(container._modules.items()) == children

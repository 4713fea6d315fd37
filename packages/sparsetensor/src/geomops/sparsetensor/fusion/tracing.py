"""Finds out what a module's forward does, by running it on proxies, and refuses whatever it cannot prove.

torch.fx would not do: it turns ``a += b`` into ``a + b``, answers questions about a proxy as if it were the tensor,
and lets the traced code change real objects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn

from .._runtime.watchers import is_plain
from ..spconv.modules import SparseSequential, is_spconv_module
from ..spconv.tensor import SparseConvTensor
from .isolation import call_isolated
from .objects import Objects
from .program import ByName, Method
from .proxies import Value, real
from .roles import APIS, FUNCTIONS, IDENTITIES, LAYERS, METHODS, UNKNOWN, Known, Role, convolutions_in
from .tape import Probe, Tape

_LIBRARIES = "torch", "geomops", "math", "_operator"  # whose functions are called as they are, and not followed

Kind = type | bool  # what a trace knows of an argument: its class or, for a flag, its value


class Refusal(BaseException):
    """Says why a forward cannot be traced. It passes through the forward's own ``except Exception``."""


class Trace:
    """The steps of ``module.forward``. Its inputs have these kinds, and the last of them these names."""

    def __init__(
        self,
        module: nn.Module,
        kinds: Sequence[Kind],
        names: Sequence[str],
        runs_own_forward: Callable[[nn.Module], bool],
        first: Trace | None = None,
        probe: Probe | None = None,
    ) -> None:
        self.tape, self.objects = Tape(self, probe), Objects(self, module)
        self.inputs = list(range(-len(kinds), 0))
        self.result: int | None = None
        self.reason: str | None = None
        self.error: Exception | None = None
        self._module, self._signature, self._runs_own_forward = module, (kinds, names), runs_own_forward
        # Whether each call of a module was followed, which a probe takes over from the first trace.
        self._followed: dict[tuple[int, int], bool] = first._followed if first else {}
        self.objects.guarded(type, module)
        try:
            forward = partial(self.call, self.objects.method(module, "forward"))
            args = map(self._argument, self.inputs, kinds)
            result = ByName(lambda *args, **kwargs: forward(args, kwargs), tuple(names))(*args)
            self.result = self.tape.number(result, takes_lists=True)
        except Refusal:
            pass
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames would keep the real call's tensors alive
            self.reason = self.reason or f"tracing it raised {type(error).__name__}: {error}"

    def _argument(self, number: int, kind: Kind) -> Any:
        if isinstance(kind, bool):
            return kind
        return None if kind is type(None) else self.tape.value(number, kind)

    def again(self, probe: Probe) -> Trace:
        return Trace(self._module, *self._signature, self._runs_own_forward, self, probe)

    def followed_modules(self) -> set[int]:
        """The ids of the modules whose own steps are among these."""
        return {module for (module, _), is_followed in self._followed.items() if is_followed}

    def refuse(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Refusal

    def assign(self, owner: Value, name: str, value: Any) -> None:
        self.tape.record(setattr, (owner, name, value))
        self.objects.is_volatile = True

    def call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, nn.Module):
            return self._call_module(callee, args, kwargs)
        if type(callee) is MethodType and type(callee.__func__) is FunctionType:
            return call_isolated(self, callee.__func__, (self.objects.wrap(callee.__self__), *args), kwargs)
        if str(getattr(callee, "__module__", "")).partition(".")[0] in _LIBRARIES:
            return self.call_library(callee, args, kwargs)
        if type(callee) is FunctionType:
            return call_isolated(self, callee, args, kwargs)
        return self.refuse(f"it calls {getattr(callee, '__name__', type(callee).__name__)}")

    def call_library(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = FUNCTIONS.get(id(function), UNKNOWN)
        kind, takes_lists = self._kind_after(known, args), function is not operator.setitem
        return self.tape.record(function, args, kwargs, known, kind=kind, takes_lists=takes_lists)

    def call_method(self, value: Value, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = METHODS[name]
        return self.tape.record(Method(name), (value, *args), kwargs, known, kind=self._kind_after(known, (value,)))

    def _kind_after(self, known: Known, args: Sequence[Any]) -> type | None:
        """What fusion knows gives a sparse tensor for a sparse tensor."""
        if known.role is Role.CONVOLUTION:
            return known.kind
        kind = self.tape.kind_of(args[0]) if args and known is not UNKNOWN else None
        return kind if kind in APIS else None

    def _call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_simple = len(args) == 1 and not kwargs and type(args[0]) is not tuple
        known, is_unhooked = LAYERS.get(type(module)), self.objects.is_unhooked
        if is_simple and (known or type(module) in IDENTITIES) and is_unhooked(module, _is_plain):
            if known is None:
                return args[0]
            inner = self.objects.guarded(dict.get, module._modules, known.inner) if known.inner else module
            if not known.inner or (LAYERS.get(type(inner)) == Known(known.role) and is_unhooked(inner, _is_plain)):
                return self.tape.record(module, args, None, known, inner, self._kind_after(known, args))
        elif is_simple and is_unhooked(module, self._runs_own_forward):
            return self._follow(module, args[0])
        return self._call_unseen(module, args, kwargs)

    def _call_unseen(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.objects.lend(module)
        return self.tape.record(module, args, kwargs)

    def _follow(self, module: nn.Module, input: Any) -> Any:
        """Goes into a module that is only a part of a block, since a run may go on after it."""
        call = id(module), len(self.tape.steps)
        if call not in self._followed:
            self._followed[call] = _is_part(module) and self._can_follow(module, self.tape.kind_of(input))
        if not self._followed[call]:
            return self._call_unseen(module, (input,), {})
        if type(module) is not SparseSequential:
            return self.call(self.objects.method(module, "forward"), (input,), {})
        for child in self.objects.contents(module):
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

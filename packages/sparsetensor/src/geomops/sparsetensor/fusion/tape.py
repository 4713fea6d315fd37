"""The steps of a trace, and the values that pass between them.

A value goes by a number. Inputs have negative ones, a step's result has the step's own, and constants come after those.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from .program import ByName, Step
from .proxies import CONSTANTS, Held, Value, number_of, real
from .roles import FEATURES, UNKNOWN, Known, Role

if TYPE_CHECKING:
    from .tracing import Trace

_MOST_STEPS = 1000


class Probe(NamedTuple):
    """Puts something else in the place of one value: see `probing`."""

    number: int
    outcome: Callable[[Tape], Any]


class Tape:
    def __init__(self, trace: Trace, probe: Probe | None) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.kinds: dict[int, type] = {}  # of the values whose class is known
        self.matrix_inputs: set[int] = set()  # the inputs whose features were taken to have two axes
        self.values: MutableMapping[int, Value] = {} if probe else WeakValueDictionary()
        self.held_beside: dict[int, list[int]] = {}  # for each value, the earlier ones that the forward still had
        self.stand_in: Any = None  # what the probe gave
        self.is_unwinding = False  # whether it raised an error instead
        self._trace, self._probe = trace, probe
        self._matrices: dict[int, int] = {}  # the features of an input or of a convolution, with its number

    def value(self, number: int, kind: type | None) -> Any:
        if self._probe is None:
            self.held_beside[number] = list(self.values)
        elif self._probe.number == number:
            self.is_unwinding = True
            self.stand_in = self._probe.outcome(self)
            self.is_unwinding = False
            if type(self.stand_in) is not Value:
                return self.stand_in
            number = number_of(self.stand_in)
        if kind is not None:
            self.kinds[number] = kind
        return self.values.setdefault(number, Value(self._trace, number))

    def kind_of(self, value: Any) -> type | None:
        return self.kinds.get(number_of(value)) if type(value) is Value else None

    def constant(self, value: Any) -> int:
        number = _MOST_STEPS + len(self.constants)
        self.constants[number] = value
        return number

    def number(self, value: Any, takes_lists: bool) -> int:
        """A list is made anew for each use, so only a callee that leaves it alone `takes_lists`."""
        if type(value) is Value:
            return number_of(value)
        if type(value) is tuple or (takes_lists and type(value) in (list, dict)):
            parts = tuple(value.items() if type(value) is dict else value)
            return self.number(self.record(_Collect(type(value)), parts, takes_lists=takes_lists), takes_lists)
        if type(value) is slice:
            return self.number(self.record(slice, (value.start, value.stop, value.step)), takes_lists)
        if type(value) is Held:
            self._trace.objects.lend(value := real(value))
        elif not isinstance(value, CONSTANTS):
            self._trace.refuse(f"it passes on a {type(value).__name__}")
        return self.constant(value)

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
        inputs = tuple(self.number(each, takes_lists) for each in args)
        number = len(self.steps)
        if number == _MOST_STEPS:
            self._trace.refuse(f"it has over {_MOST_STEPS} steps")
        self.steps.append(Step(function, inputs, number, known, module))
        return self.value(number, kind)

    def attribute(self, value: Value, name: str) -> Any:
        if name not in FEATURES:
            return self.record(getattr, (value, name))
        if (kind := self.kind_of(value)) not in FEATURES[name]:
            return self.record(getattr, (value, name), known=Known(Role.FEATURES, object))
        features = self.record(getattr, (value, name), known=Known(Role.FEATURES, kind), kind=Tensor)
        number = number_of(value)
        if not self._trace.objects.is_volatile and (number < 0 or self.steps[number].known.role is Role.CONVOLUTION):
            self._matrices[number_of(features)] = number
        return features

    def is_matrix(self, value: Value) -> bool:
        source = self._matrices.get(number_of(value))
        if source is not None and source < 0:
            self.matrix_inputs.add(source)
        return source is not None


@dataclass(frozen=True)
class _Collect:
    kind: type

    def __call__(self, *parts: Any) -> Any:
        return self.kind(parts)

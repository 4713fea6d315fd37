"""A module's forward as a straight list of calls, and the conditions under which the two are the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .roles import UNKNOWN, Known

Guard = tuple[Callable[[], object], object]  # a question, and the very object that must be its answer


class Step(NamedTuple):
    """``values[output] = function(*values[inputs])``. A norm's `module` is torch's own, which it may only wrap."""

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    output: int
    known: Known = UNKNOWN
    module: Any = None


@dataclass(frozen=True)
class ByName:
    """Calls a function with its last arguments by name."""

    function: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, *args: Any) -> Any:
        first = len(args) - len(self.names)
        return self.function(*args[:first], **dict(zip(self.names, args[first:], strict=True)))


@dataclass(frozen=True)
class Method:
    name: str

    def __call__(self, owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


class Program:
    """Runs steps. A value is a number: the inputs' are given, and `constants` are there from the start. Each other
    value is let go of after its last use."""

    def __init__(self, inputs: Sequence[int], constants: dict[int, Any], steps: Sequence[Step], result: int) -> None:
        numbers = [*(each for step in steps for each in (*step.inputs, step.output)), result]
        numbers = [*inputs, *(each for each in dict.fromkeys(numbers) if each not in inputs)]
        places = {number: place for place, number in enumerate(numbers)}
        last = {number: index for index, step in enumerate(steps) for number in (*step.inputs, step.output)}
        last[result] = len(steps)
        self._rest = [constants.get(number) for number in numbers[len(inputs) :]]
        self._result = places[result]
        self._steps = [
            (
                step.function,
                [places[each] for each in step.inputs],
                places[step.output],
                [places[each] for each in {*step.inputs, step.output} if last[each] == index],
            )
            for index, step in enumerate(steps)
        ]

    def __call__(self, *inputs: Any) -> Any:
        values = [*inputs, *self._rest]
        read = values.__getitem__
        for function, sources, target, spent in self._steps:
            values[target] = function(*map(read, sources))
            for place in spent:
                values[place] = None
        return values[self._result]

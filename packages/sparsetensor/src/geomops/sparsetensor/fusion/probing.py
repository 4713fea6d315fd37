"""Python does not show a proxy its ``is`` tests, or a ``try`` around it. So a forward is traced again with one step's
outcome changed, for each step in turn, to see whether it goes another way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from .proxies import MISSING, Value
from .tracing import Probe, Trace


class _StepError(Exception):
    pass


def _fail(_: object) -> NoReturn:
    raise _StepError


def _nothing(_: object) -> None:
    return None


def _own_input(args: Sequence[Any]) -> Any:
    return next((each for each in args if type(each) is Value), None)


def hidden_branch(trace: Trace) -> str | None:
    """Why the trace does not hold for every call after all, if it does not."""
    for step in range(len(trace.steps)):
        other = trace.again(Probe(step, _fail))
        if type(other.error) is not _StepError or len(other.steps) > step + 1:
            return "it catches errors"
    for step in trace.uncertain:
        if not all(_goes_alike(trace, trace.again(Probe(step, outcome)), step) for outcome in (_nothing, _own_input)):
            return "it tests a result with `is`"
    return None


def _goes_alike(trace: Trace, other: Trace, changed: int) -> bool:
    def is_same(mine: Any, theirs: Any) -> bool:
        if mine == changed:
            return theirs == other.stand_in or other.constants.get(theirs, MISSING) is None
        if mine in trace.constants and theirs in other.constants:
            return (a := trace.constants[mine]) is (b := other.constants[theirs]) or bool(a == b)
        return bool(mine == theirs)

    if other.result is None:  # it stopped at a use of None, as the real forward would
        ends_alike = isinstance(other.error, AttributeError | TypeError) and len(other.steps) <= len(trace.steps)
    else:
        ends_alike = len(other.steps) == len(trace.steps) and is_same(trace.result, other.result)
    return ends_alike and all(
        a.function == b.function and len(a.inputs) == len(b.inputs) and all(map(is_same, a.inputs, b.inputs))
        for a, b in zip(trace.steps, other.steps, strict=False)
    )

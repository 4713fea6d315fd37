"""Python does not show a proxy its ``is`` tests, or a ``try`` around it. So a forward is traced again with one value
changed, to see whether it goes another way: its step fails, or it is something that it could be the same object as."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from .program import Step
from .proxies import MISSING, Value, number_of
from .roles import Role
from .tape import Probe, Tape
from .tracing import Trace

_GIVE_NEW_OBJECTS = Role.CONVOLUTION, Role.NORM, Role.ADD, Role.REPLACE
_MOST_PROBED_STEPS = 200_000  # a few seconds


class _StepError(Exception):
    pass


def _fail(_: Tape) -> NoReturn:
    raise _StepError


def _constant(value: Any, _: Tape) -> Any:
    return value


def _earlier(number: int, tape: Tape) -> Value:
    return tape.values[number]


def hidden_branch(trace: Trace) -> str | None:
    """Why the trace does not hold for every call after all, if it does not."""
    steps = len(trace.tape.steps)
    probes = [probe for number in (*trace.inputs, *range(steps)) for probe in _probes_of(trace, number)]
    if (len(probes) + steps) * steps > _MOST_PROBED_STEPS:
        return "it is too long to check"
    for step in range(steps):
        other = trace.again(Probe(step, _fail))
        if type(other.error) is not _StepError or len(other.tape.steps) > step + 1:
            return "it catches errors"
    if not all(_goes_alike(trace, trace.again(probe), probe.number) for probe in probes):
        return "it tests a result with `is`"
    return None


def _probes_of(trace: Trace, number: int) -> Iterator[Probe]:
    tape = trace.tape
    if number not in tape.held_beside or (number >= 0 and tape.steps[number].known.role in _GIVE_NEW_OBJECTS):
        return
    kind = tape.kinds.get(number)
    for other in tape.held_beside[number]:
        if kind is None or tape.kinds.get(other, kind) is kind:
            yield Probe(number, partial(_earlier, other))
    # Python itself would work out arithmetic on a constant, and that trace could not be compared.
    is_operand = any(number in step.inputs and _is_operator(step) for step in tape.steps)
    for singleton in (None,) if is_operand else (None, True, False, *trace.objects.singletons.values()):
        if kind in (None, type(singleton)):
            yield Probe(number, partial(_constant, singleton))


def _is_operator(step: Step) -> bool:
    return getattr(step.function, "__module__", None) == "_operator"


def _goes_alike(trace: Trace, other: Trace, changed: int) -> bool:
    mine, theirs, stand_in = trace.tape, other.tape, other.tape.stand_in

    def is_same(a: Any, b: Any) -> bool:
        if a == changed:
            return b == number_of(stand_in) if type(stand_in) is Value else theirs.constants.get(b, MISSING) is stand_in
        if a in mine.constants and b in theirs.constants:
            return mine.constants[a] is theirs.constants[b] or (mine.constants[a] == theirs.constants[b]) is True
        return bool(a == b)

    for a, b in zip(mine.steps, theirs.steps, strict=False):
        if not (len(a.inputs) == len(b.inputs) and all(map(is_same, a.inputs, b.inputs))):
            return False
        if a.function != b.function:
            # The real forward would stop at ``None += x``, but a proxy takes that for ``None + x``.
            return stand_in is None and _is_operator(a) and _is_operator(b) and a.inputs[0] == changed
    if other.result is None:  # it stopped at a use of the constant, as the real forward would
        has_stopped = type(stand_in) is not Value and isinstance(other.error, AttributeError | TypeError)
        return has_stopped and len(theirs.steps) <= len(mine.steps)
    return len(theirs.steps) == len(mine.steps) and is_same(trace.result, other.result)

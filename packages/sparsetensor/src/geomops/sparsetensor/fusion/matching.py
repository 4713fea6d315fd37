"""Finds the runs of convolution, norm, add and ReLU in a trace, and replaces each with one step.

A run takes the place of its last step. That is right if nothing else uses the values inside it, and if the steps that
it moves past cannot tell.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .._core.runs import Link, place
from ..minkowski.tensor import SparseTensor
from .program import Program, Step
from .roles import APIS, Role, depends_on_other_maps
from .tracing import Trace

_ADDS = Role.ADD, Role.ADD_IN_PLACE
_OPERATIONS = Role.CONVOLUTION, Role.NORM, Role.RELU, *_ADDS


@dataclass(frozen=True)
class Chain:
    """Steps that can be a run. Steps and values go by their numbers, which for a step is that of its result."""

    kind: type  # of its sparse tensors
    input: int
    start: int  # the step that reads the input
    steps: tuple[int, ...] = ()
    links: tuple[Link, ...] = ()
    sparse: frozenset[int] = frozenset()  # the values that hold the result so far, as sparse tensors
    dense: frozenset[int] = frozenset()  # and as their features
    carriers: frozenset[int] = frozenset()  # sparse tensors on the result's coordinates
    add: int | None = None
    residual: int | None = None
    adds_to_features: bool = False

    def forms(self, value: int) -> tuple[type, ...]:
        """The values of `Known.kind` that take this value as the result so far."""
        return (self.kind, object) if value in self.sparse else (Tensor, object) if value in self.dense else ()

    def after(self, step: Step, source: int, **changes: Any) -> Chain:
        """With one more operation, on the value `source`."""
        result, none = frozenset({step.output}), frozenset[int]()
        sparse, dense = (result, none) if source in self.sparse else (none, result)
        carriers = sparse if step.known.role is Role.CONVOLUTION else self.carriers | sparse
        steps = (*self.steps, step.output)
        return replace(self, steps=steps, sparse=sparse, dense=dense, carriers=carriers, **changes)


def _extended(chain: Chain, step: Step) -> Chain | None:
    """The chain with this step, if it can be the next."""
    (role, kind, _), inputs, result = step.known, step.inputs, frozenset({step.output})
    earlier, last, steps = chain.links[:-1], chain.links[-1], (*chain.steps, step.output)
    is_open = not last.relu and chain.add is None
    if role is Role.REPLACE and kind is chain.kind and len(inputs) == 2:
        if inputs[0] in chain.carriers and inputs[1] in chain.dense:
            return replace(chain, steps=steps, sparse=chain.sparse | result, carriers=chain.carriers | result)
    elif role in _ADDS and len(inputs) == 2 and is_open:
        for source, other in (inputs, inputs[::-1]):
            # A sum of spconv's tensors is on the left one's indices.
            may_be_right = role is Role.ADD and (chain.kind is SparseTensor or source in chain.dense)
            if kind in chain.forms(source) and other not in chain.steps and (source == inputs[0] or may_be_right):
                return chain.after(
                    step, source, add=step.output, residual=other, adds_to_features=source in chain.dense
                )
    elif inputs and role is Role.FEATURES and kind is chain.kind and inputs[0] in chain.sparse:
        return replace(chain, steps=steps, dense=chain.dense | result)
    elif inputs and kind in chain.forms(inputs[0]):
        if role is Role.RELU and not last.relu and not set(inputs[1:]) & set(chain.steps):
            return chain.after(step, inputs[0], links=(*earlier, last._replace(relu=True)))
        if role is Role.NORM and is_open and last.norm is None:
            return chain.after(step, inputs[0], links=(*earlier, last._replace(norm=step.module)))
        if role is Role.CONVOLUTION and chain.add is None and None not in last[:2]:
            return chain.after(step, inputs[0], links=(*chain.links, Link(step.module, None, False)))
    return None


class Matcher:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._steps = trace, trace.tape.steps
        self._users: dict[Any, set[int]] = defaultdict(set, {trace.result: {len(self._steps)}})
        for step in self._steps:
            for value in step.inputs:
                self._users[value].add(step.output)
        self.chains: list[Chain] = []
        self.obstacles: dict[int, str] = {}  # why a step did not join the run before it
        self._taken: set[int] = set()
        for step in self._steps:
            if step.output not in self._taken and (chain := self._longest_from(step)):
                self.chains.append(chain)
                self._taken.update(chain.steps)

    def operations(self, chain: Chain) -> list[Step]:
        return [self._steps[each] for each in chain.steps if self._steps[each].known.role in _OPERATIONS]

    def _longest_from(self, first: Step) -> Chain | None:
        best = None
        for chain in self._chains_from(first):
            operations = self.operations(chain)
            # In training, a stage without a norm cannot be fused, and must not take others with it.
            if len(operations) < 2 or (len(chain.links) > 1 and chain.links[-1].norm is None):
                continue
            if obstacle := self._obstacle(chain):
                self.obstacles.setdefault(operations[-1].output, obstacle)
            else:
                best = chain
                for step in operations:
                    self.obstacles.pop(step.output, None)
        return best

    def _chains_from(self, first: Step) -> Iterator[Chain]:
        role, kind, _ = first.known
        if role not in (Role.CONVOLUTION, Role.NORM):
            return
        source = first.inputs[0]
        link = Link(first.module, None, False) if role is Role.CONVOLUTION else Link(None, first.module, False)
        if kind is not Tensor:
            chain = Chain(kind, source, first.output, sparse=frozenset({source}))
        elif (read := self._step(source)) and read.known.role is Role.FEATURES and read.known.kind in APIS:
            chain = Chain(read.known.kind, read.inputs[0], source, carriers=frozenset(read.inputs[:1]))
        else:
            return
        chain = chain.after(first, source, links=(link,))
        for step in self._steps[first.output + 1 :]:
            if step.output not in self._taken and (longer := _extended(chain, step)):
                yield (chain := longer)

    def _step(self, value: int) -> Step | None:
        return self._steps[value] if 0 <= value < len(self._steps) else None

    def _obstacle(self, chain: Chain) -> str | None:
        outside = {value: self._users[value] - set(chain.steps) for value in chain.steps}
        for value, users in outside.items():
            is_result = value in chain.sparse | chain.dense
            if any(
                user < chain.steps[-1] or not (is_result or self._only_carries(chain, value, user)) for user in users
            ):
                return "a value before it is used twice"
        if sum(bool(outside[value]) for value in chain.sparse) > 1:
            return "its result is used as two tensors"
        between = (step for step in self._steps[chain.start + 1 : chain.steps[-1]] if step.output not in chain.steps)
        if not all(self._cannot_tell(chain, step) for step in between):
            return "a call before it might change its input"
        return None

    def _only_carries(self, chain: Chain, value: int, user: int) -> bool:
        step = self._step(user)
        if step is None or step.known.role is not Role.REPLACE:
            return False
        return value in chain.carriers and value not in step.inputs[1:] and not chain.sparse

    def _cannot_tell(self, chain: Chain, step: Step) -> bool:
        """Whether the step may run before those of the chain that precede it."""
        role = step.known.role
        if role is Role.CONVOLUTION:
            layers = step.module, *(link.convolution for link in chain.links)
            return not any(map(depends_on_other_maps, layers))
        if role is Role.NORM:
            return all(step.module is not link.norm for link in chain.links)
        if role in (Role.RELU, Role.ADD_IN_PLACE):
            return self._is_new(step.inputs[0], chain.start) and (chain.add is None or step.output < chain.add)
        return role is not Role.OTHER

    def _is_new(self, value: int, since: int) -> bool:
        """Whether its features were made after that step."""
        step = self._step(value) if value > since else None
        if step is None or step.known.role is Role.OTHER:
            return False
        role = step.known.role
        return role in (Role.CONVOLUTION, Role.NORM) or self._is_new(step.inputs[-(role is Role.REPLACE)], since)

    def program(self) -> Program:
        trace, ends = self._trace, {chain.steps[-1]: chain for chain in self.chains}
        steps: list[Step] = []
        for step in self._steps:
            if step.output in ends:
                steps += self._fused(ends[step.output])
            elif step.output not in self._taken:
                steps.append(step)
        assert trace.result is not None
        return Program(trace.inputs, trace.tape.constants, steps, trace.result)

    def _fused(self, chain: Chain) -> Iterator[Step]:
        """The run, and then its result under each number that later steps know it by."""
        own = [self._steps[each] for each in chain.steps]
        wanted = [value for value in chain.steps if self._users[value] - set(chain.steps)]
        first = [chain.input] + ([] if chain.residual is None else [chain.residual])
        inputs = (*first, *{value for step in own for value in step.inputs}.difference(chain.steps, first))
        is_dense = [value in chain.dense for value in wanted]
        if len(wanted) == 1:
            yield Step(_Run(chain, is_dense, Program(inputs, {}, own, wanted[0])), inputs, wanted[0])
            return
        together = -len(self._trace.inputs) - 1 - chain.steps[-1]  # a number that is not in use
        unfused = Program(inputs, {}, [*own, Step(lambda *each: each, tuple(wanted), together)], together)
        yield Step(_Run(chain, is_dense, unfused), inputs, together)
        yield from (Step(operator.itemgetter(at), (together,), value) for at, value in enumerate(wanted))


class _Run:
    """Calls the fused kernels or, where they cannot serve, the steps that they stand for."""

    def __init__(self, chain: Chain, is_dense: Sequence[bool], unfused: Program) -> None:
        self._api, self._links, self._is_dense, self._unfused = APIS[chain.kind], chain.links, is_dense, unfused
        self._adds = chain.add is not None
        # Features plus a sparse tensor would not be features.
        self._addends = (Tensor,) if chain.adds_to_features else (Tensor, chain.kind)

    def __call__(self, *inputs: Any) -> Any:
        run = place(self._api, inputs[0], self._links) if not self._adds or type(inputs[1]) in self._addends else None
        out = run(inputs[1] if self._adds else None) if run else None
        if out is None:
            return self._unfused(*inputs)
        if len(self._is_dense) == 1:
            return out._features if self._is_dense[0] else out
        return [out._features if is_dense else out for is_dense in self._is_dense]

"""Makes tensors and fields containers that torch can look into."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from .._runtime.watchers import register_pytree_node
from .base import Kind, TensorBase
from .keys import CoordinateMapKey
from .manager import CoordinateManager


def container(kind: type[Kind]) -> type[Kind]:
    """Lets torch find the features among a module's arguments and results, which it searches in two ways.

    As a dataclass, whose fields are the annotated names: `DistributedDataParallel`, to see which parameters were
    used. As a pytree: a static `DistributedDataParallel`, and checkpointing, to see whose random state to restore.
    Libraries rebuild a dataclass by passing its fields to the constructor, or by assigning each to a copy.
    """
    kind._KIND = kind
    register_pytree_node(
        kind,
        lambda value: ([value._features], _Empty(value)),
        lambda leaves, empty: copy.copy(empty.value)._holding(*leaves),
    )
    return dataclass(init=False, repr=False, eq=False)(kind)


class _Empty:
    """A tensor or field without its features. Two are equal if they are on the same coordinates."""

    def __init__(self, value: TensorBase) -> None:
        self.value = copy.copy(value)._holding(None)  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Empty) and self._names() == other._names()

    def __hash__(self) -> int:
        return hash(self._names())

    def _names(self) -> tuple[CoordinateMapKey, CoordinateManager]:
        return self.value._key, self.value._manager

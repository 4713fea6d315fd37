"""A table read one way, and what is built for it on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime.watchers import is_capturing, outside_tools
from .table_ops import plan_table, reverse_table, wanted_plan

_WIDE_LAYER = 256  # channels


class Layer(NamedTuple):
    """What decides the plan that a convolution gains from."""

    dtype: torch.dtype
    tf32: bool
    inputs: int
    outputs: int


class Direction:
    """The extension takes one of these as an argument, once it is `ready`, and picks the plan itself: see
    ``bind/table.h``. A direction and its opposite do not refer to each other.

    Unless it `keeps`, its tensors may be a trace's, and what is built from them would hold no values.
    """

    __slots__ = ("build", "input_rows", "is_cuda", "keeps", "neighbours", "order", "passes", "plans", "rows", "uses")

    def __init__(
        self, neighbours: Tensor | None, order: Tensor | None, rows: int, input_rows: int, is_cuda: bool, keeps: bool
    ) -> None:
        self.neighbours, self.order, self.rows, self.input_rows = neighbours, order, rows, input_rows
        self.is_cuda, self.keeps = is_cuda, keeps
        self.build: Callable[[], Tensor] | None = None  # makes the entries, if they are not the opposite's reversed
        self.passes = 0  # the times that they are yet to be made and not kept
        self.plans: dict[int, Tensor] = {}  # by their number of groups of taps
        self.uses = 0  # calls made without a plan that they would gain from

    def entries(self, opposite: Direction) -> Tensor:
        if self.neighbours is not None:
            return self.neighbours
        return self.build() if self.build else reverse_table(opposite.neighbours, opposite.order, self.rows, self.order)

    def ready(self, opposite: Direction) -> Direction:
        """This direction with its entries, or a copy if they are not to be kept."""
        if self.neighbours is not None:
            return self
        if self._may_keep():
            if self.passes <= 0:
                return self._keep_entries(opposite)
            self.passes -= 1
        return Direction(self.entries(opposite), self.order, self.rows, self.input_rows, self.is_cuda, False)

    def plan_for(self, groups: int, patience: int) -> Tensor | None:
        """The plan of so many groups. It is made and kept, if that may be, once `patience` calls have gone without."""
        if groups not in self.plans and self._may_keep():
            if self.uses < patience:
                self.uses += 1
            else:
                self._keep_plan(groups)
        return self.plans.get(groups)

    def plan_for_layer(self, layer: Layer) -> Tensor | None:
        """The plan that the extension would ask for, or a guess where nothing may be built."""
        if not self._may_keep():
            return self.plans.get(2 if layer.dtype is torch.float32 and 2 in self.plans else 1)
        groups, patience = self._wanted_plan(layer)
        return self.plan_for(groups, patience) if groups else None

    def prepare(self, opposite: Direction) -> None:
        """Builds now whatever a later call would build."""
        self.neighbours = self.entries(opposite)
        if 1 not in self.plans:
            self.plans[1] = plan_table(self.neighbours, self.order, 1)
        self.plan_for_layer(Layer(torch.float32, False, _WIDE_LAYER, _WIDE_LAYER))

    def _may_keep(self) -> bool:
        return self.keeps and not (is_compiling() or (self.is_cuda and is_capturing()))

    @outside_tools
    def _wanted_plan(self, layer: Layer) -> tuple[int, int]:
        assert self.neighbours is not None
        return wanted_plan(self.neighbours, layer.dtype, layer.tf32, int(layer.inputs), int(layer.outputs))

    @outside_tools
    def _keep_entries(self, opposite: Direction) -> Direction:
        self.neighbours = self.entries(opposite)
        return self

    @outside_tools
    def _keep_plan(self, groups: int) -> None:
        self.plans.setdefault(groups, plan_table(self.neighbours, self.order, groups))

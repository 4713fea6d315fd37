"""Rows that an index puts in groups: points in voxels, or voxels in samples. ``csrc/groups.h`` says what each op
computes. Sums run in a fixed order, forward and backward, so results repeat bit for bit."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.native import native
from .._runtime.ops import Gradients, op
from .._runtime.watchers import needs_gradient, outside_tools
from .maps import keeper


def _group_count(rows: Tensor, layout: Tensor) -> int:
    return layout.shape[0] - 2 * rows.shape[0] - 1


@op("sort_groups(Tensor index, SymInt size) -> Tensor", native.sort_groups)
def sort_groups(index: Tensor, size: int) -> Tensor:
    return index.new_empty(2 * index.shape[0] + size + 1, dtype=torch.int32)


@op("group_sum(Tensor rows, Tensor index, Tensor layout, bool mean) -> Tensor", native.group_sum)
def group_sum(rows: Tensor, index: Tensor, layout: Tensor, mean: bool) -> Tensor:
    return rows.new_empty(_group_count(rows, layout), rows.shape[1])


@op("group_gather(Tensor values, Tensor index, Tensor? layout, bool mean) -> Tensor", native.group_gather)
def group_gather(values: Tensor, index: Tensor, *_: object) -> Tensor:
    return values.new_empty(index.shape[0], values.shape[1])


@op("group_max(Tensor rows, Tensor index, Tensor layout) -> (Tensor, Tensor)", native.group_max)
def group_max(rows: Tensor, index: Tensor, layout: Tensor) -> tuple[Tensor, Tensor]:
    shape = _group_count(rows, layout), rows.shape[1]
    return rows.new_empty(shape), rows.new_empty(shape, dtype=torch.int32)


def _run_tied_max(rows: Tensor, index: Tensor, layout: Tensor) -> Tensor:
    return native.group_max(rows, index, layout)[0]


# A maximum whose whole gradient goes to every row that equals it.
@op("group_tied_max(Tensor rows, Tensor index, Tensor layout) -> Tensor", _run_tied_max)
def group_tied_max(rows: Tensor, index: Tensor, layout: Tensor) -> Tensor:
    return rows.new_empty(_group_count(rows, layout), rows.shape[1])


@op("route_to_winners(Tensor values, Tensor index, Tensor winners) -> Tensor", native.route_to_winners)
def route_to_winners(values: Tensor, index: Tensor, winners: Tensor) -> Tensor:
    return values.new_empty(index.shape[0], values.shape[1])


@group_sum.differentiate_with
class GroupSum:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, index, layout, mean = inputs
        ctx.save_for_backward(index, layout)
        ctx.mean = mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return group_gather(grad, *ctx.saved_tensors, ctx.mean), None, None, None


@group_gather.differentiate_with
class GroupGather:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, index, layout, mean = inputs
        ctx.save_for_backward(index, layout)
        ctx.size, ctx.mean = values.shape[0], mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        index, layout = ctx.saved_tensors
        layout = sort_groups(index, ctx.size) if layout is None else layout
        return group_sum(grad, index, layout, ctx.mean), None, None, None


@group_max.differentiate_with
class GroupMax:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, index, _ = inputs
        _, winners = output
        ctx.save_for_backward(index, winners)
        ctx.set_materialize_grads(False)  # or every backward would fill a gradient for the winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        return None if grad is None else route_to_winners(grad, *ctx.saved_tensors), None, None


@group_tied_max.differentiate_with
class GroupTiedMax:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        rows, index, layout = ctx.saved_tensors
        maxima = group_gather(group_tied_max(rows.detach(), index, layout), index, None, False)
        return group_gather(grad, index, layout, False).where((rows == maxima) | rows.isnan(), 0), None, None


@route_to_winners.differentiate_with
class RouteToWinners:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, winners = inputs
        ctx.save_for_backward(winners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (winners,) = ctx.saved_tensors
        return _with_zero_row(grad).gather(0, winners.long()), None, None


for _op, _name in ((group_sum, "rows"), (group_max, "rows"), (group_gather, "values")):
    _op.batch_along(1, _name)


def _with_zero_row(matrix: Tensor) -> Tensor:
    return torch.cat([matrix, matrix.new_zeros(1, matrix.shape[1])])


def as_floating(features: Tensor) -> Tensor:
    """Integers and bools in the default floating type, for results that may be fractions."""
    return features if features.is_floating_point() or features.is_complex() else features.to(torch.get_default_dtype())


class Groups:
    """`size` groups, and a constant index: the group of each row, or -1. It sorts the rows when first it must, and
    keeps the result.

    Features are matrices. Integers and bools are reduced by torch, since their sums are exact in any order.
    """

    def __init__(self, index: Tensor, size: int) -> None:
        self.index, self.size = index, size
        self._layout: Tensor | None = None

    def layout(self) -> Tensor:
        return keeper(self)._sort() if self._layout is None else self._layout

    @outside_tools
    def _sort(self) -> Tensor:
        self._layout = sort_groups(self.index, self.size)
        return self._layout

    def sum(self, rows: Tensor) -> Tensor:
        return group_sum(rows, self.index, self.layout(), False) if _is_inexact(rows) else self._exact(rows, "sum")

    def mean(self, rows: Tensor) -> Tensor:
        return group_sum(as_floating(rows), self.index, self.layout(), True)

    def max(self, rows: Tensor) -> Tensor:
        return group_max(rows, self.index, self.layout())[0] if _is_inexact(rows) else self._exact(rows, "amax")

    def tied_max(self, rows: Tensor) -> Tensor:
        """`max`, whose whole gradient goes to every row that equals it."""
        return group_tied_max(rows, self.index, self.layout()) if _is_inexact(rows) else self.max(rows)

    def first(self, rows: Tensor) -> Tensor:
        """Each group's first row, or zeros."""
        return self._first_rows().gather(rows)

    @outside_tools
    def _first_rows(self) -> Groups:
        numbers = torch.arange(1, len(self.index) + 1, device=self.index.device)
        return Groups(self._exact(numbers[:, None], "amin")[:, 0] - 1, len(self.index))

    @outside_tools
    def count_repeats(self) -> int:
        """The rows that are not the first of their group."""
        grouped = self.index[self.index >= 0]
        return len(grouped) - len(grouped.unique())

    def gather(self, values: Tensor) -> Tensor:
        """Each row's group's values, or zeros."""
        if not values.is_floating_point():
            return _with_zero_row(values)[self.index]
        layout = self.layout() if needs_gradient(values) else None
        return group_gather(values, self.index, layout, False)

    def _exact(self, rows: Tensor, reduce: str) -> Tensor:
        places = (self.index.long() + 1)[:, None].expand(rows.shape)  # rows in no group go to a spare first one
        out = rows.new_zeros(self.size + 1, rows.shape[1], dtype=torch.int64)
        return out.scatter_reduce(0, places, rows.long(), reduce, include_self=False)[1:].to(rows.dtype)


def _is_inexact(rows: Tensor) -> bool:
    return rows.is_floating_point() or rows.is_complex()

"""Channel-wise reductions over a neighbour table, and their gradients. ``csrc/windows.h`` says what each computes.

An op takes its table in both directions, since a gradient is the same kind of op the other way. Tap ``k`` of one
direction is tap ``K - 1 - k`` of the other. The way back may be left out of a call that needs no gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.native import native
from .._runtime.ops import Gradients, op


class PoolingTable(NamedTuple):
    neighbours: Any = None
    order: Tensor | None = None
    counts: Tensor | None = None  # what to divide each of its output rows by, for a mean


_TABLES = (
    "Tensor neighbours, Tensor? order, Tensor? counts, Tensor? back_neighbours, Tensor? back_order, Tensor? back_counts"
)
_NO_TABLE_GRADIENTS = (None,) * 6


class Tables(NamedTuple):
    """The arguments that follow an op's operands."""

    ahead: PoolingTable
    back: PoolingTable

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> Tables:
        return cls(PoolingTable(*arguments[:3]), PoolingTable(*arguments[3:]))


def _turned(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    ahead, back = Tables.of(arguments)
    return *back, *ahead


def _run_sum(rows: Tensor, weight: Tensor | None, bias: Tensor | None, *tables: Any) -> Tensor:
    neighbours, order, counts, _, _, back_counts = tables
    return native.window_sum(rows, neighbours, order, weight, bias, back_counts, counts)


@op(f"window_sum(Tensor rows, Tensor? weight, Tensor? bias, {_TABLES}) -> Tensor", _run_sum)
def window_sum(rows: Tensor, weight: Tensor | None, bias: Tensor | None, neighbours: Tensor, *_: object) -> Tensor:
    return rows.new_empty(neighbours.shape[1], rows.shape[1])


def _run_products(rows: Tensor, others: Tensor, neighbours: Tensor, order: Tensor | None, *_: object) -> Tensor:
    return native.window_products(rows, others, neighbours, order).sum(0).to(rows.dtype)


@op(f"window_products(Tensor rows, Tensor others, {_TABLES}) -> Tensor", _run_products)
def window_products(rows: Tensor, others: Tensor, neighbours: Tensor, *_: object) -> Tensor:
    return rows.new_empty(neighbours.shape[0], rows.shape[1])


def _run_max(rows: Tensor, neighbours: Tensor, order: Tensor | None, *tables: Any) -> tuple[Tensor, Tensor]:
    _, back_neighbours, _, _ = tables
    return native.window_max(rows, neighbours, order, back_neighbours is not None)


@op(f"window_max(Tensor rows, {_TABLES}) -> (Tensor, Tensor)", _run_max)
def window_max(rows: Tensor, *tables: Any) -> tuple[Tensor, Tensor]:
    ahead, back = Tables.of(tables)
    outputs, channels = ahead.neighbours.shape[1], rows.shape[1]
    winners = rows.new_empty(0 if back.neighbours is None else outputs, channels, dtype=torch.int32)
    return rows.new_empty(outputs, channels), winners


def _run_select(
    rows: Tensor, winners: Tensor, backwards: bool, neighbours: Tensor, order: Tensor | None, *_: object
) -> Tensor:
    return native.window_select(rows, winners, neighbours, order, backwards)


@op(f"window_select(Tensor rows, Tensor winners, bool backwards, {_TABLES}) -> Tensor", _run_select)
def window_select(rows: Tensor, winners: Tensor, backwards: bool, neighbours: Tensor, *_: object) -> Tensor:
    return rows.new_empty(neighbours.shape[1], rows.shape[1])


def _run_tied_max(rows: Tensor, neighbours: Tensor, order: Tensor | None, *_: object) -> Tensor:
    return native.window_max(rows, neighbours, order, False)[0]


# A maximum whose whole gradient goes to every row that equals it.
@op(f"window_tied_max(Tensor rows, {_TABLES}) -> Tensor", _run_tied_max)
def window_tied_max(rows: Tensor, neighbours: Tensor, *_: object) -> Tensor:
    return rows.new_empty(neighbours.shape[1], rows.shape[1])


def _run_ties(rows: Tensor, keys: Tensor, output_keys: Tensor, *tables: Any) -> Tensor:
    return native.window_ties(rows, keys, output_keys, *tables[:2])


@op(f"window_ties(Tensor rows, Tensor keys, Tensor output_keys, {_TABLES}) -> Tensor", _run_ties)
def window_ties(rows: Tensor, keys: Tensor, output_keys: Tensor, *_: object) -> Tensor:
    return rows.new_empty(output_keys.shape)


def _sum_back(grad: Tensor, weight: Tensor | None, tables: tuple[Any, ...]) -> Tensor:
    return window_sum(grad, None if weight is None else weight.flip(0), None, *_turned(tables))


@window_sum.differentiate_with
class WindowSum:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows, weight, _, *tables = inputs
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.tables = tables

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        rows, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        return (
            _sum_back(grad, weight, ctx.tables) if needs[0] else None,
            window_products(rows, grad, *ctx.tables) if needs[1] else None,
            grad.sum(0, keepdim=True) if needs[2] else None,
            *_NO_TABLE_GRADIENTS,
        )


@window_products.differentiate_with
class WindowProducts:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows, others, *tables = inputs
        ctx.save_for_backward(rows, others)
        ctx.tables = tables

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Gradients:
        rows, others = ctx.saved_tensors
        return (
            _sum_back(others, weight, ctx.tables) if ctx.needs_input_grad[0] else None,
            window_sum(rows, weight, None, *ctx.tables) if ctx.needs_input_grad[1] else None,
            *_NO_TABLE_GRADIENTS,
        )


@window_max.differentiate_with
class WindowMax:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, *tables = inputs
        _, winners = output
        ctx.save_for_backward(winners)
        ctx.tables = tables
        ctx.set_materialize_grads(False)  # or every backward would fill a gradient for the winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        routed = None if grad is None else window_select(grad, *ctx.saved_tensors, True, *_turned(ctx.tables))
        return routed, *_NO_TABLE_GRADIENTS


@window_select.differentiate_with
class WindowSelect:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, winners, backwards, *tables = inputs
        ctx.save_for_backward(winners)
        ctx.backwards, ctx.tables = backwards, tables

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        routed = window_select(grad, *ctx.saved_tensors, not ctx.backwards, *_turned(ctx.tables))
        return routed, None, None, *_NO_TABLE_GRADIENTS


@window_tied_max.differentiate_with
class WindowTiedMax:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.tables = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        # The maxima are found again, so that a layer after this one may work in place.
        rows = ctx.saved_tensors[0].detach()
        maxima = window_tied_max(rows, *ctx.tables)
        return window_ties(grad, maxima, rows, *_turned(ctx.tables)), *_NO_TABLE_GRADIENTS


@window_ties.differentiate_with
class WindowTies:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.tables = inputs[3:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        keys, output_keys = ctx.saved_tensors
        return window_ties(grad, output_keys, keys, *_turned(ctx.tables)), None, None, *_NO_TABLE_GRADIENTS

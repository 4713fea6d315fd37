"""From rows to a dense grid, which is written once. ``csrc/grids.h`` says what each op computes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import FLOATING, require_count
from .._runtime.native import native
from .._runtime.ops import Gradients, op

_PLACES = "Tensor row_of_cell, Tensor cell_of_row, bool channels_first"


@op("place_rows(Tensor coordinates, int[] shape) -> (Tensor, Tensor)", native.place_rows)
def place_rows(coordinates: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    cell_of_row = coordinates.new_empty(coordinates.shape[0], dtype=torch.int64)
    return coordinates.new_empty(shape[0], math.prod(shape[1:])), cell_of_row


def _run_to_cells(rows: Tensor, row_of_cell: Tensor, _: Tensor, channels_first: bool) -> Tensor:
    if channels_first:
        return native.to_planes(rows, row_of_cell)
    return native.group_gather(rows, row_of_cell.view(-1), None, False).resize_(*row_of_cell.shape, rows.shape[1])


@op(f"to_cells(Tensor rows, {_PLACES}) -> Tensor", _run_to_cells)
def to_cells(rows: Tensor, row_of_cell: Tensor, _: Tensor, channels_first: bool) -> Tensor:
    (batch, cells), channels = row_of_cell.shape, rows.shape[1]
    return rows.new_empty((batch, channels, cells) if channels_first else (batch, cells, channels))


def _run_from_cells(cells: Tensor, row_of_cell: Tensor, cell_of_row: Tensor, channels_first: bool) -> Tensor:
    return native.from_planes(cells if channels_first else cells.mT, row_of_cell, cell_of_row)


@op(f"from_cells(Tensor cells, {_PLACES}) -> Tensor", _run_from_cells)
def from_cells(cells: Tensor, _: Tensor, cell_of_row: Tensor, channels_first: bool) -> Tensor:
    return cells.new_empty(cell_of_row.shape[0], cells.shape[1 if channels_first else 2])


class _Placed:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.channels_first = inputs[3]


@to_cells.differentiate_with
class ToCells(_Placed):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return from_cells(grad, *ctx.saved_tensors, ctx.channels_first), None, None, None


@from_cells.differentiate_with
class FromCells(_Placed):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return to_cells(grad, *ctx.saved_tensors, ctx.channels_first), None, None, None


def densify(features: Tensor, coordinates: Tensor, batch: int, shape: Sequence[int], channels_first: bool) -> Tensor:
    """Contiguous ``[batch, channels, *shape]`` or ``[batch, *shape, channels]``. A cell takes its first row."""
    channels = features.shape[1]
    if not channels_first:
        require_count(batch * math.prod(shape), "cells in a dense result with its channels last")
    row_of_cell, cell_of_row = place_rows(coordinates, [batch, *shape])
    if features.dtype in FLOATING:
        cells = to_cells(features, row_of_cell, cell_of_row, channels_first)
    else:
        cells = torch.cat([features, features.new_zeros(1, channels)])[row_of_cell]
        cells = cells.mT.contiguous() if channels_first else cells
    return cells.view(batch, channels, *shape) if channels_first else cells.view(batch, *shape, channels)

"""The ops that build and search coordinate maps. ``csrc/maps.h`` and ``csrc/grids.h`` say what each computes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.native import native
from .._runtime.ops import op, op_for_values, unknown_size

_INDEX = "Tensor slots, Tensor bricks, Tensor? order, int[] stride"

insert_coordinates = op_for_values(
    "insert_coordinates(Tensor coordinates, int[] stride, bool any_batch=False)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    native.insert_coordinates,
)
stride_coordinates = op_for_values(
    "stride_coordinates(Tensor coordinates, int[] stride) -> (Tensor, Tensor, Tensor)", native.stride_coordinates
)
count_halvings = op_for_values("count_halvings(Tensor bricks, int[] stride) -> int[]", native.count_halvings)
halve_coordinates = op_for_values(
    "halve_coordinates(Tensor bricks, int[] stride, int rows, int families) -> (Tensor, Tensor, Tensor)",
    native.halve_coordinates,
)
expand_coordinates = op_for_values(
    "expand_coordinates(Tensor coordinates, int[] stride, int[] offsets, bool on_grid) -> (Tensor, Tensor, Tensor)",
    native.expand_coordinates,
)
slide_window = op_for_values(
    "slide_window(Tensor coordinates, int[] shape, int[] size, int[] stride, int[] padding, int[] dilation,"
    " bool transposed) -> (Tensor, Tensor)",
    native.slide_window,
)
search_neighbours = op_for_values(
    "search_neighbours(Tensor coordinates, int[] size, int[] dilation) -> Tensor", native.search_neighbours
)


@op("distinct_rows(Tensor rows) -> (Tensor, Tensor)", native.distinct_rows)
def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(unknown_size(), dtype=torch.int64), rows.new_empty(rows.shape[0], dtype=torch.int64)


@op(f"find_rows({_INDEX}, Tensor queries, bool to_cells) -> Tensor", native.find_rows)
def find_rows(slots: Tensor, bricks: Tensor, order: object, stride: object, queries: Tensor, to_cells: bool) -> Tensor:
    return queries.new_empty(queries.shape[0])


@op(f"find_neighbours({_INDEX}, Tensor centres, Tensor? centre_order, int[] offsets) -> Tensor", native.find_neighbours)
def find_neighbours(
    slots: Tensor,
    bricks: Tensor,
    order: object,
    stride: Sequence[int],
    centres: Tensor,
    _: object,
    offsets: Sequence[int],
) -> Tensor:
    return centres.new_empty(len(offsets) // len(stride), centres.shape[0])


find_rows.examine_only("queries")
find_neighbours.examine_only("centres")

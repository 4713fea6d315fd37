"""From coordinates and features to torch's dense and COO tensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.watchers import host_values, outside_tools
from .errors import AssertedValueError


class Grid:
    """Where the rows of a map go in an array."""

    @outside_tools
    def __init__(self, coordinates: Tensor, stride: list[int], contract: bool) -> None:
        self.coordinates, self.stride = coordinates.long(), stride
        self.steps = [max(step, 1) if contract else 1 for step in stride]
        self.least = self.coordinates.amin(0)[1:].tolist() if len(coordinates) else [0] * len(stride)

    def corner(self, value: Any, name: str) -> list[int]:
        """A coordinate that the user gave, checked."""
        if isinstance(value, numbers.Integral):
            value = [value] * len(self.stride)
        given = np.asarray(host_values(value, name) if isinstance(value, Tensor) else value)
        if given.dtype.kind not in "iub" or given.size != len(self.stride):
            raise AssertedValueError(f"{name} is {given.tolist()}, expected {len(self.stride)} ints")
        corner: list[int] = given.flatten().tolist()
        if any(each % max(step, 1) for each, step in zip(corner, self.stride, strict=True)):
            raise AssertedValueError(f"{name} is {corner}, expected multiples of the tensor stride, {self.stride}")
        return corner

    @outside_tools
    def place(self, origin: list[int]) -> tuple[Tensor, list[int]]:
        """Each row's index, batch first, and the least sizes that hold them all."""
        offset, steps = self.coordinates.new_tensor([[0, *origin], [1, *self.steps]])
        index = (self.coordinates - offset).div(steps, rounding_mode="floor")
        if not len(index):
            return index, [0] * index.shape[1]
        least, largest = torch.stack(index.aminmax(dim=0)).tolist()
        if least[0] < 0:
            raise AssertedValueError(f"a batch index is {least[0]}, expected none below 0")
        if min(least) < 0:
            raise AssertedValueError(
                f"the coordinates go down to {self.least}, below the origin {origin}: give a lower minimum coordinate"
            )
        # Only coordinates that are not multiples of the stride can meet.
        if max(self.steps) > 1 and (self.coordinates % steps).any() and len(index.unique(dim=0)) < len(index):
            raise AssertedValueError(
                f"several rows share a cell of the tensor stride, {self.stride}, so it cannot contract"
            )
        return index, [each + 1 for each in largest]

    def results(self, array: Tensor, least: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        stride = torch.tensor(self.stride, dtype=torch.int32, device="cpu")
        return array, self.coordinates.new_tensor([least], dtype=torch.int32), stride


def _require_inside(needed: list[int], sizes: list[int]) -> None:
    if any(need > size for need, size in zip(needed, sizes, strict=True)):
        raise AssertedValueError(
            f"rows lie outside the result: its batch and spatial sizes are {sizes}, and {needed} are needed"
        )


def to_dense(
    features: Tensor, grid: Grid, shape: Sequence[int] | None, min_coordinate: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dimension = len(grid.stride)
    origin = grid.corner(0 if min_coordinate is None else min_coordinate, "min_coordinate")
    index, sizes = grid.place(origin)
    if shape is not None:
        if len(shape) != dimension + 2:
            raise AssertedValueError(
                f"shape is {list(shape)}, expected a batch size, channels and {dimension} more sizes"
            )
        needed, sizes = (
            sizes,
            [int(host_values(size, "shape") if isinstance(size, Tensor) else size) for size in (shape[0], *shape[2:])],
        )
        _require_inside(needed, sizes)
    batch, *spatial = sizes
    array = features.new_zeros(batch, features.shape[1], math.prod(spatial))
    spans = index.new_tensor([math.prod(spatial[axis + 1 :]) for axis in range(dimension)])
    array.transpose(1, 2).index_put_((index[:, 0], (index[:, 1:] * spans).sum(1)), features)
    return grid.results(
        array.view(batch, features.shape[1], *spatial), grid.least if min_coordinate is None else origin
    )


def to_coo(features: Tensor, grid: Grid, min_coords: Any, max_coords: Any) -> tuple[Tensor, Tensor, Tensor]:
    origin = grid.least if min_coords is None else grid.corner(min_coords, "min_coords")
    index, sizes = grid.place(origin)
    if max_coords is not None:
        bounds = zip(origin, grid.corner(max_coords, "max_coords"), grid.steps, strict=True)
        needed, sizes = sizes, [sizes[0], *((high - low) // step + 1 for low, high, step in bounds)]
        _require_inside(needed, sizes)
    array = torch.sparse_coo_tensor(index.t(), features, [*sizes, features.shape[1]], check_invariants=False)
    return grid.results(array, [low // step for low, step in zip(origin, grid.steps, strict=True)])

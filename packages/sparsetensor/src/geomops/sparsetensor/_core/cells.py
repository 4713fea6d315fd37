"""From positions to integer coordinates: the cell that holds a position, and the corners around it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.checks import require_count
from .._runtime.native import native
from .._runtime.ops import op
from .._runtime.watchers import constant, eager
from .groups import as_floating
from .maps import CoordinateMap
from .products import sparse_product

_INT32 = torch.iinfo(torch.int32)


def _floor(values: Tensor, name: str) -> Tensor:
    values = values.detach().floor() if values.is_floating_point() else values.long()
    if values.numel():
        for value in torch.stack(values.aminmax()).tolist():
            if not _INT32.min <= value <= _INT32.max:
                raise ValueError(f"{name} has the value {value}, expected finite values that int32 can hold")
    return values.to(torch.int32, memory_format=torch.contiguous_format)


# As an op, the check stays in a trace.
@op("floor_to_int32(Tensor values, str name) -> Tensor", _floor)
def _floor_to_int32(values: Tensor, name: str) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int32)


@op("cell_corners(Tensor points, int[] stride, bool wide) -> (Tensor, Tensor, Tensor)", native.cell_corners)
def _cell_corners(points: Tensor, stride: Sequence[int], wide: bool) -> tuple[Tensor, Tensor, Tensor]:
    shape = points.shape[0], 2 ** len(stride)
    return (
        points.new_empty(shape[0] * shape[1], 1 + len(stride), dtype=torch.int32),
        points.new_empty(shape, dtype=torch.float64 if wide else torch.float32),
        points.new_empty(shape, dtype=torch.bool),
    )


def floor_to_int32(values: Tensor, name: str) -> Tensor:
    """The floor of every value. One that int32 cannot hold is refused, which takes a wait on CUDA."""
    if values.dtype == torch.int32:
        return values
    if values.is_complex():
        raise ValueError(f"{name} is {values.dtype}, expected real numbers")
    require_count(values.shape[0] if values.dim() else 0, f"rows of {name}")
    return _floor_to_int32(values, name)


def cells_at(coordinates: Tensor, stride: Sequence[int]) -> Tensor:
    """``floor(c / t) * t`` for int32 coordinates. At stride 0, that of global pooling, a sample is one cell."""
    if set(stride) <= {1}:
        return coordinates
    steps = torch.tensor([1, *stride], device=coordinates.device)
    return floor_to_int32(coordinates.div(steps.clamp(min=1), rounding_mode="floor") * steps, "a cell")


def corners_around(points: Tensor, stride: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The ``2^D`` corners of each point's cell, their weights for such features, and which of them int32 can hold."""
    require_count(points.shape[0] if points.dim() else 0, "points")
    points = points.detach() if points.is_floating_point() else points.double()
    return _cell_corners(points, stride, dtype == torch.float64)


def interpolate(
    features: Tensor, sites: CoordinateMap, stride: Sequence[int], query: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The features at each query, and the ``[M, 2^D]`` rows (-1 if absent) and weights that they came from."""
    features = as_floating(features)
    corners, weights, fits = corners_around(query, stride, features.dtype)
    rows = sites.find(corners).view(weights.shape).where(fits, -1)
    return sparse_product(features, None, rows, weights, rows.shape[0]), rows, weights


@eager
def present_corners(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From interpolation's ``[M, 2^D]`` rows and weights: the row, query and weight of each corner that is present."""
    query, corner = (constant(rows, "tfield") >= 0).nonzero().unbind(1)
    return rows[query, corner].long(), query, weights[query, corner]

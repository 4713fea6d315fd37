"""The coordinates that a user gives, and the tensor strides that layers lead to."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from .._core.arguments import INT32_MAX
from .._core.cells import floor_to_int32
from .._runtime.watchers import constant, outside_tools
from .errors import BATCH_COLUMN_ADVICE, AssertedValueError, require_tensor
from .warning import warn_caller

_floor_to_int32 = outside_tools(floor_to_int32)


def as_coordinates(coordinates: Tensor, features: Tensor | None = None) -> Tensor:
    """As an int32 constant. Another dtype is floored and cast, with a warning, and a value beyond int32 refused."""
    coordinates = constant(coordinates, "coordinates")
    if coordinates.dtype is torch.int32:
        return coordinates
    floored = _floor_to_int32(coordinates, "coordinates")
    advice = "" if features is None else order_advice(features, coordinates)
    warn_caller(f"coordinates of {coordinates.dtype} are floored and cast to int32{advice}")
    return floored


def order_advice(features: Tensor, coordinates: Tensor) -> str:
    """For a message, if the two look swapped."""
    swapped = coordinates.is_floating_point() and features.dtype in (torch.int32, torch.int64)
    return ". The features are integers: are the two swapped? Features come first" if swapped else ""


def require_columns(positions: Tensor, name: str, dimension: int, rows: str = "N") -> None:
    require_tensor(positions, name)
    if positions.dim() != 2 or positions.shape[1] != 1 + dimension:
        advice = f". {BATCH_COLUMN_ADVICE}" if positions.shape[1:] == (dimension,) else ""
        raise AssertedValueError(
            f"{name} has shape {list(positions.shape)}, expected [{rows}, {1 + dimension}]{advice}"
        )


def coarser(tensor_stride: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    product = tuple(map(operator.mul, tensor_stride, stride))
    if max(product) > INT32_MAX:
        raise AssertedValueError(f"the tensor stride would be {list(product)}, expected at most {INT32_MAX}")
    return product


def finer(tensor_stride: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    if any(map(operator.mod, tensor_stride, stride)):
        raise AssertedValueError(
            f"the tensor stride is {list(tensor_stride)}, expected a multiple of the layer's stride, {list(stride)}"
        )
    return tuple(map(operator.floordiv, tensor_stride, stride))

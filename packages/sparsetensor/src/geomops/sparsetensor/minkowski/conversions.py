"""Between sparse tensors and plain ones: dense arrays, bare features, and values at positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import plain_integer, require_count, require_integer, require_tensor
from .._runtime.watchers import constant, eager, outside_tools
from .base import TensorBase, require_tensor_or_field
from .field import TensorField
from .network import MinkowskiModuleBase
from .tensor import SparseTensor, require_sparse_tensor


def _require_spatial(shape: Sequence[int], name: str) -> None:
    if len(shape) < 3:
        raise ValueError(f"{name} is {list(shape)}, expected a batch size, channels and at least one more size")


def _all_sites(sizes: Sequence[int], device: torch.device | None) -> Tensor:
    sizes = [plain_integer(size, "a size") for size in sizes]
    require_count(math.prod(sizes), "sites")
    return _list_sites(sizes, torch.get_default_device() if device is None else device)


@outside_tools
def _list_sites(sizes: list[int], device: torch.device | None) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32, device=device) for size in sizes))


def _channels_last(x: Tensor, format: str | None) -> Tensor:
    require_tensor(x, "x")
    _require_spatial(x.shape, "the shape of x")
    if format is None:
        return x.movedim(1, -1)
    if len(format) != x.dim() or format.rfind("B") != 0 or format.count("C") != 1:
        raise ValueError(f"format is {format!r}, expected {x.dim()} letters: B, then one C among X's")
    return x.movedim(format.index("C"), -1)


def _given_sites(coordinates: Tensor, sites: Tensor) -> Tensor:
    require_tensor(coordinates, "coordinates")
    count = sites.shape[:-1].numel()
    if coordinates.dim() != 2 or len(coordinates) != count:
        raise ValueError(f"coordinates has shape {list(coordinates.shape)}, expected a row for each of {count} sites")
    return coordinates.to(sites.device)


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """The coordinates of every site of a ``[B, C, ...]`` array, in C order."""
    _require_spatial(shape, "shape")
    for size in shape:
        require_integer(size, "a size in shape")
        if size < 0:
            raise ValueError(f"shape is {list(shape)}, expected no size below 0")
    return _all_sites([shape[0], *shape[2:]], None)


@eager
def to_sparse(
    x: Tensor,
    format: str | None = None,
    coordinates: Tensor | None = None,
    device: torch.device | str | int | None = None,
) -> SparseTensor:
    """The sites of ``[B, C, ...]`` that have a non-zero channel, in C order. A `format` such as ``"BXXC"`` moves the
    channel axis. `coordinates`, if given, are those of all the sites."""
    sites = _channels_last(x, format)
    occupied = constant((sites != 0).any(-1), "x")
    index = occupied.nonzero()
    kept = index.int() if coordinates is None else _given_sites(coordinates, sites)[occupied.flatten()]
    return SparseTensor(sites[index.unbind(1)], kept, device=device)


@eager
def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every site of ``[B, C, ...]``, in C order. `coordinates`, from `dense_coordinates`, saves listing them."""
    sites = _channels_last(dense_tensor, None)
    listed = _all_sites(sites.shape[:-1], sites.device) if coordinates is None else _given_sites(coordinates, sites)
    return SparseTensor(sites.flatten(0, -2).contiguous(), listed)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """`TensorField.sparse` for a field, and `to_sparse_all` for a dense tensor, whatever `remove_zeros` says."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if not isinstance(input, Tensor):
            raise TypeError(f"input is a {type(input).__name__}, expected a TensorField or a torch.Tensor")
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """Gives ``input.dense(shape)[0]``, a plain ``[B, C, *sizes]`` tensor."""

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        require_sparse_tensor(input)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """Gives ``input.F``, a plain ``[N, C]`` tensor."""

    def forward(self, x: TensorBase) -> Tensor:
        require_tensor_or_field(x, "x")
        return x._features


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`SparseTensor.features_at_coordinates`. For the corners that are present, the flags append the pair
    ``(rows of input, rows of query)`` and the weights."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        """Features ``[N, C]`` and float positions `tfield` ``[M, 1 + D]`` to a plain ``[M, C]`` tensor."""
        require_sparse_tensor(input)
        features, rows, weights = input._interpolate(tfield)
        if not (self.return_kernel_map or self.return_weights):
            return features
        query, corner = (constant(rows, "tfield") >= 0).nonzero().unbind(1)
        results: list[Any] = [features]
        if self.return_kernel_map:
            results.append((rows[query, corner].long(), query))
        if self.return_weights:
            results.append(weights[query, corner])
        return tuple(results)

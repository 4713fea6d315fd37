"""Between sparse tensors and plain ones: dense arrays, bare features, and values at positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.cells import present_corners
from .._runtime.checks import plain_integer, require_count, require_integer
from .._runtime.watchers import constant, eager, outside_tools
from .base import TensorBase, require_tensor_or_field
from .errors import AssertedTypeError, AssertedValueError, require_tensor
from .field import TensorField
from .network import MinkowskiModuleBase
from .tensor import SparseTensor, require_sparse_tensor


def _require_spatial(shape: Sequence[int], name: str) -> None:
    if len(shape) < 3:
        raise AssertedValueError(f"{name} is {list(shape)}, expected a batch size, channels and at least one more size")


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
        raise AssertedValueError(f"format is {format!r}, expected {x.dim()} letters: B, then one C among X's")
    return x.movedim(format.index("C"), -1)


def _given_sites(coordinates: Tensor, sites: Tensor) -> Tensor:
    require_tensor(coordinates, "coordinates")
    count = sites.shape[:-1].numel()
    if coordinates.dim() != 2 or len(coordinates) != count:
        raise AssertedValueError(
            f"coordinates has shape {list(coordinates.shape)}, expected a row for each of {count} sites"
        )
    return coordinates.to(sites.device)


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """int32 ``[sites, 1 + D]``: the coordinates of every site, in C order, of an array of `shape` ``[B, C, ...]``."""
    _require_spatial(shape, "shape")
    for size in shape:
        require_integer(size, "a size in shape")
        if size < 0:
            raise AssertedValueError(f"shape is {list(shape)}, expected no size below 0")
    return _all_sites([shape[0], *shape[2:]], None)


@eager
def to_sparse(
    x: Tensor,
    format: str | None = None,
    coordinates: Tensor | None = None,
    device: torch.device | str | int | None = None,
) -> SparseTensor:
    """The sites of a dense array that have a non-zero channel, in C order, as a `SparseTensor` of ``[N, C]``.

    Args:
        x: ``[B, C, *sizes]``.
        format: a letter for each axis of `x`, such as ``"BXXC"``, if its channels are not on the second.
        coordinates: int32 ``[sites, 1 + D]`` for all the sites, in place of their indices.
        device: where to move the result.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> x = ME.to_sparse(torch.tensor([[[0.0, 5.0, 0.0, 7.0]]]))
        >>> x.C.tolist(), x.F.tolist()
        ([[0, 1], [0, 3]], [[5.0], [7.0]])
    """
    sites = _channels_last(x, format)
    occupied = constant((sites != 0).any(-1), "x")
    index = occupied.nonzero()
    kept = index.int() if coordinates is None else _given_sites(coordinates, sites)[occupied.flatten()]
    return SparseTensor(sites[index.unbind(1)], kept, device=device)


@eager
def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every site of a dense array, in C order, as a `SparseTensor` of ``[sites, C]``.

    Args:
        dense_tensor: ``[B, C, *sizes]``.
        coordinates: int32 ``[sites, 1 + D]``, as from `dense_coordinates`, which saves listing them.
    """
    sites = _channels_last(dense_tensor, None)
    listed = _all_sites(sites.shape[:-1], sites.device) if coordinates is None else _given_sites(coordinates, sites)
    return SparseTensor(sites.flatten(0, -2).contiguous(), listed)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Makes a `SparseTensor`: of a field by its `sparse`, and of a dense ``[B, C, *sizes]`` by `to_sparse_all`.

    Args:
        remove_zeros: ignored, so that every site is kept. `to_sparse` drops those that are 0.
        coordinates: int32 ``[sites, 1 + D]`` for a dense input, as from `dense_coordinates`.
    """

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if not isinstance(input, Tensor):
            raise AssertedTypeError(f"input is a {type(input).__name__}, expected a TensorField or a torch.Tensor")
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """Gives ``input.dense(shape)[0]``: features ``[N, C]`` to a plain ``[B, C, *sizes]`` tensor.

    Args:
        shape: the result's shape. By default, the least that holds every row.
    """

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
    """Multilinear interpolation: features ``[N, C]`` and float positions ``[M, 1 + D]`` to a plain ``[M, C]`` tensor.

    Each position takes from the ``2^D`` corners of its cell, at the input's tensor stride. An absent corner adds 0, and
    the others are not weighted up. Only the features get a gradient.

    Args:
        return_kernel_map: whether to append a pair of int64 ``[T]``: for each of the T corners that are present, its
            row of the input and the row of its position.
        return_weights: whether to append those corners' weights ``[T]``.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.MinkowskiInterpolation()(x, torch.tensor([[0, 0.5], [0, 2.5]])).tolist()
        [[1.5], [2.0]]
    """

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        """Features ``[N, C]`` and float positions `tfield` ``[M, 1 + D]`` to a plain ``[M, C]`` tensor."""
        require_sparse_tensor(input)
        features, rows, weights = input._interpolate(tfield)
        if not (self.return_kernel_map or self.return_weights):
            return features
        sources, queries, weights = present_corners(rows, weights)
        results: list[Any] = [features]
        if self.return_kernel_map:
            results.append((sources, queries))
        if self.return_weights:
            results.append(weights)
        return tuple(results)

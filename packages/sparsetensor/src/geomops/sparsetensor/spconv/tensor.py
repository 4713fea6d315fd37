"""The sparse tensor: features, and the cell of a bounded grid that each row lies in."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._core.dense import densify
from .._core.grids import Sites
from .._runtime.checks import require_dtype, require_same_device, require_tensor
from .._runtime.storage import require_format
from .._runtime.watchers import host_values, register_pytree_node
from .constants import ConvAlgo
from .containers import Fields, flatten, unflatten
from .indices import IndiceData, Indices

__all__ = ["SparseConvTensor"]

_FORMAT_VERSION = 1


def _whole_number(value: Any, name: str, least: int) -> int:
    """Drops a fraction, as spconv does: programs divide a range by a voxel's size, which rarely comes out whole."""
    if type(value) is not int:
        if math.prod(shape := getattr(value, "shape", ())) != 1:
            raise ValueError(f"{name} has shape {list(shape)}, expected one number")
        value = host_values(value.reshape(()), name) if isinstance(value, Tensor) else value
        if not hasattr(value, "__int__"):
            raise TypeError(f"{name} is a {type(value).__name__}, expected an int")
    if not least <= value < math.inf:
        raise ValueError(f"{name} is {value}, expected a finite number, at least {least}")
    return int(value)


class SparseConvTensor(Fields):
    """Rows of features at integer cells of a batch of grids.

    The features and indices are kept as given. They and the other attributes may be assigned, and `indices` may be
    edited in place: only a layer or `dense` checks that they agree. Rows may repeat a cell.

    Args:
        features: ``[N, C]``.
        indices: int32 ``[N, 1 + D]``: the sample, then a position on each axis of `spatial_shape`.
        spatial_shape: the grid's D sizes. Fractions are dropped.
        batch_size: the number of samples.
        grid, voxel_num, benchmark, force_algo: are only carried along.
        indice_dict: the entries of earlier layers, by their `indice_key`.
        permanent_thrust_allocator, enable_timer: have no effect.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor.spconv as sp
        >>> x = sp.SparseConvTensor(torch.ones(2, 3), torch.IntTensor([[0, 1, 2], [1, 0, 4]]), [4, 5], 2)
        >>> x.dense().shape
        torch.Size([2, 3, 4, 5])
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[Any],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        require_tensor(features, "features")
        require_dtype(indices, "indices", (torch.int32,))
        self._features, self._indices = features, Indices(indices)
        self.spatial_shape, self.batch_size = spatial_shape, batch_size
        if features.dim() != 2 or indices.shape[1:] != (1 + len(self._spatial_shape),):
            self._refuse_shapes()
        self._kept: Sites | None = None  # the sites that a layer found, which `Indices` may hold only weakly
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark, self.force_algo = grid, voxel_num, benchmark, force_algo
        self.benchmark_record: dict[Any, Any] = {}
        self.thrust_allocator = self._timer = self.int8_scale = None

    @property
    def features(self) -> Tensor:
        """``[N, C]``."""
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def indices(self) -> Tensor:
        """int32 ``[N, 1 + D]``."""
        return self._indices.handed_out()

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        require_tensor(indices, "indices")
        if indices is not self._indices.current:
            self._indices = Indices(indices)

    @property
    def spatial_shape(self) -> list[int]:
        """The grid's size on each axis."""
        return self._spatial_shape

    @spatial_shape.setter
    def spatial_shape(self, sizes: Iterable[Any]) -> None:
        sizes = host_values(sizes, "spatial_shape") if isinstance(sizes, Tensor) else sizes
        if not isinstance(sizes, Iterable):
            raise TypeError(f"spatial_shape is {sizes!r}, expected a size for each axis")
        self._spatial_shape = [_whole_number(size, "a size in spatial_shape", 0) for size in sizes]

    @property
    def batch_size(self) -> int:
        """The number of samples."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, count: int) -> None:
        self._batch_size = _whole_number(count, "batch_size", 1)

    @property
    def spatial_size(self) -> int:
        """The number of cells in one sample's grid."""
        return math.prod(self._spatial_shape)

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The cells of ``[B, *shape, C]`` that have any channel other than 0, in ascending order."""
        require_tensor(x, "x")
        if x.dim() < 3:
            raise ValueError(f"x has shape {list(x.shape)}, expected [batch, *spatial_shape, channels]")
        cells = x.ne(0).any(-1).nonzero()
        return cls(x[cells.unbind(1)], cells.int().contiguous(), x.shape[1:-1], x.shape[0])

    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous ``[B, C, *shape]``, or else ``[B, *shape, C]``, with 0 in empty cells. A cell that repeats takes
        its first row. An index outside the grid is an `IndexError` on the CPU, and an assertion on a GPU."""
        features, indices = self._checked_features(), self._indices.current
        require_same_device(indices, "indices", features, "features")
        return densify(features, indices, self._batch_size, self._spatial_shape, bool(channels_first))

    def shadow_copy(self) -> SparseConvTensor:
        """A new tensor that shares this one's features, indices, `indice_dict` and the rest, with a `spatial_shape`
        list of its own. Attributes that a program has added stay behind, since they may describe only these rows."""
        other = object.__new__(SparseConvTensor)
        other._features, other._indices, other._kept = self._features, self._indices, self._kept
        other._spatial_shape, other._batch_size = self._spatial_shape[:], self._batch_size
        other.indice_dict, other.grid, other.voxel_num = self.indice_dict, self.grid, self.voxel_num
        other.benchmark, other.force_algo = self.benchmark, self.force_algo
        other.benchmark_record, other.thrust_allocator = self.benchmark_record, self.thrust_allocator
        other._timer, other.int8_scale = self._timer, self.int8_scale
        return other

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        """A `shadow_copy` with these ``[N, C]`` features."""
        other = self.shadow_copy()
        other._features = feature
        return other

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        """The rows that an index or a mask picks, with an empty `indice_dict`."""
        other = self.replace_feature(self._features[valid_indices])
        indices = self._indices.current[valid_indices].clone()  # or a slice would lead into the private copy
        other._indices, other._kept, other.indice_dict = Indices(indices), None, {}
        return other

    def minus(self) -> SparseConvTensor:
        """The tensor with its features negated."""
        return self.replace_feature(-self._features)

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        """The entry of `indice_dict` under `key`, or None."""
        return None if key is None else self.indice_dict.get(key)

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        """Adds features row by row, whatever their indices."""
        return self.replace_feature(self._features + _features_of(other))

    __radd__ = __add__

    def __iadd__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        self._features += _features_of(other)
        return self

    def __repr__(self) -> str:
        grid = f"spatial_shape={self._spatial_shape}, batch_size={self._batch_size}"
        return f"SparseConvTensor(features={list(self._features.shape)}, {grid})"

    def __copy__(self) -> SparseConvTensor:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _spatial_shape=self._spatial_shape[:])
        return other

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in ("_indices", "_kept")}
        return {"version": _FORMAT_VERSION, "indices": self.indices, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state.get("version"), _FORMAT_VERSION)
        vars(self).update(state["attributes"], _indices=Indices(state["indices"]), _kept=None)

    def _checked_features(self) -> Tensor:
        """The features, if they and the indices agree now."""
        features = self._features
        shape: Any = getattr(features, "shape", ())
        if len(shape) != 2 or self._indices.current.shape != (shape[0], 1 + len(self._spatial_shape)):
            self._refuse_shapes()
        return features

    def _refuse_shapes(self) -> None:
        features, indices, columns = self._features, self._indices.current, 1 + len(self._spatial_shape)
        require_tensor(features, "features")
        if features.dim() != 2:
            raise ValueError(f"features has shape {list(features.shape)}, expected [rows, channels]")
        raise ValueError(
            f"indices has shape {list(indices.shape)}, expected [{features.shape[0]}, {columns}]: a row for each of "
            f"the features', with the sample and a position in spatial_shape, {self._spatial_shape}"
        )


register_pytree_node(SparseConvTensor, flatten, unflatten)


def _features_of(value: SparseConvTensor | Tensor) -> Tensor:
    return value._features if isinstance(value, SparseConvTensor) else value


def checked_features(input: Any, ndim: int | None = None) -> Tensor:
    """The features of a layer's input, which has `ndim` axes if that is given."""
    if not isinstance(input, SparseConvTensor):
        hint = ". In a SparseSequential, only a SparseModule is given one" if isinstance(input, Tensor) else ""
        raise TypeError(f"input is a {type(input).__name__}, expected a SparseConvTensor{hint}")
    if ndim is not None and len(input._spatial_shape) != ndim:
        raise ValueError(f"input has the spatial_shape {input._spatial_shape}, expected {ndim} axes")
    return input._checked_features()

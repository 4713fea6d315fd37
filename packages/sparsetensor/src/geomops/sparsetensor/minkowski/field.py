"""Features on points with float coordinates, which are never merged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.cells import corners_around
from .._core.groups import Groups, as_floating
from .._core.maps import cached
from .._core.products import sparse_product
from .._runtime.storage import rebuild
from .._runtime.watchers import constant, eager, outside_tools, running_backward_pass
from . import construction, tensor
from .base import TensorBase
from .containers import container
from .enums import GPUMemoryAllocatorType, MinkowskiAlgorithm, SparseTensorQuantizationMode
from .errors import AssertedValueError, per_axis
from .keys import CoordinateMapKey
from .left_out import keywords
from .manager import CoordinateManager
from .merging import copy_distinct, merge, merging_mode
from .points import Points
from .settings import manager_for


@outside_tools
def _unmerged(x: tensor.SparseTensor) -> tuple[Groups, Points]:
    sites = x._sites()
    rows = torch.arange(sites.rows, device=sites.coordinates.device) if x._merged is None else x._merged[1]
    return Groups(rows, sites.rows), Points(sites.coordinates[rows])


@container
class TensorField(TensorBase):
    """Features on points with float coordinates, which are never merged.

    Layers that act on each row take a field, as do global pooling and broadcasts. For the others, `sparse` makes a
    `SparseTensor`, whose `slice` or `interpolate` brings results back to the points. Attributes, per-sample lists and
    arithmetic are those of a `SparseTensor`.

    Args:
        features: ``[N, C]``, of any dtype.
        coordinates: float ``[N, 1 + D]``, batch index first, in units of the finest cell. Give either these, or the
            next key with its manager. Only this field's own `C` passes a gradient to them.
        tensor_stride: only a part of the key: an int, or one for each axis.
        coordinate_field_map_key: the key of another field, whose points this one shares.
        coordinate_manager: the manager to keep the points in. By default, a new one or the global one.
        quantization_mode: how `sparse` merges the points of a cell.
        allocator_type: a hint that changes nothing.
        minkowski_algorithm: a hint that changes nothing.
        requires_grad: whether the features need a gradient. By default, as `features` has it.
        device: where to move the features and coordinates first.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> points = torch.tensor([[0, 0.2], [0, 0.9], [0, 3.5]])
        >>> field = ME.TensorField(torch.tensor([[1.0], [3.0], [8.0]]), points)
        >>> x = field.sparse()
        >>> x.C.tolist(), x.F.tolist()
        ([[0, 0], [0, 3]], [[2.0], [8.0]])
        >>> x.slice(field).F.tolist()
        [[2.0], [2.0], [8.0]]
    """

    if TYPE_CHECKING:
        _points: Points
    else:  # for `container`
        features: Tensor
        coordinate_field_map_key: CoordinateMapKey
        coordinate_manager: CoordinateManager
        quantization_mode: SparseTensorQuantizationMode

    @eager
    @keywords()
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: int | Sequence[int] | Tensor = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        features = construction.checked_features(features, device)
        self.quantization_mode = SparseTensorQuantizationMode(quantization_mode)
        if coordinates is None:
            self._key, self._manager = construction.checked_key(coordinate_field_map_key, coordinate_manager)
            self._points = self._manager._field(self._key)
            construction.require_row_each(features, self._points)
        else:
            coordinates = construction.checked_coordinates(coordinates, coordinate_field_map_key, features, device)
            dimension = int(coordinates.shape[1]) - 1
            stride = per_axis(tensor_stride, dimension, "tensor_stride", least=0)
            self._manager = manager_for(dimension, coordinate_manager, minkowski_algorithm)
            self._points = Points(constant(coordinates, "coordinates"))
            self._key = self._manager._add_field(self._points, stride)
            features = features.clone()
            # Models make features of `C`, such as each point's place in its cell.
            if coordinates.requires_grad and torch.is_grad_enabled():
                self._coordinates = coordinates.to(self._points.coordinates.dtype, copy=True)
        self._features = features if requires_grad is None else construction.with_requires_grad(features, requires_grad)

    @staticmethod
    def _of_rows(x: tensor.SparseTensor) -> TensorField:
        """The rows that `x` was built from, as points with the features that they were merged into."""
        groups, points = _unmerged(x)
        self = object.__new__(TensorField)
        self._features, self._manager = groups.gather(x._features), x._manager
        self._points = points
        self._key = x._manager._add_field(points, x._key._stride)
        self.quantization_mode = SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE
        self._points.cache[x._key] = groups
        return self

    def _like(self, features: Tensor) -> TensorField:
        other = TensorBase._like(self, features)
        other._points, other.quantization_mode = self._points, self.quantization_mode
        return other

    def _sites(self) -> Points:
        return self._points

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        """The name of the points in their manager."""
        return self._key

    @coordinate_field_map_key.setter
    def coordinate_field_map_key(self, key: CoordinateMapKey) -> None:
        self._move_to(key, self._manager)

    @eager
    def _cells_in(self, key: CoordinateMapKey) -> Groups:
        """The points, grouped by their rows in a map that has a cell for each."""

        def find() -> Groups:
            groups = self._points.groups_in(self._manager._maps[key])
            missing = int((groups.index < 0).sum())
            if missing:
                raise AssertedValueError(f"{missing} points of the field lie in no cell of the map {key}")
            return groups

        return cached(self._points.cache, key, find)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """int64 ``[N]``: each point's row in a map, that of the cell that holds it at the map's stride."""
        key = self._manager._get_coordinate_map_key(sparse_tensor_map_key)
        return self._cells_in(key).index.to(torch.int64, copy=True)

    def _new_map(
        self, name: str, coordinates: Tensor, stride: tuple[int, ...]
    ) -> tuple[CoordinateMapKey, Tensor | None, Tensor | None]:
        """Inserts a map of these points. A checkpointed function that runs again in backward gets the map of its
        first run, or its transposed layers would land on one map and its skips on another."""
        earlier = self._points.cache.setdefault((name, stride), [])
        if len(earlier) == 1 and running_backward_pass() >= 0:
            return earlier[0]
        made = self._manager._maps.insert(coordinates, stride)
        earlier.append(made)
        return made

    @eager
    def sparse(
        self,
        tensor_stride: int | Sequence[int] | Tensor = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> tensor.SparseTensor:
        """Merges the points of each cell: features ``[N, C]`` to a `SparseTensor` of ``[M, C]``.

        Args:
            tensor_stride: the cells' width, an int or one for each axis. They make a new map, in order of first point.
            coordinate_map_key: a map of this manager to use instead. There, a cell without points is 0, and points
                without a cell are left out.
            quantization_mode: how to merge. By default, the field's own mode.
        """
        mode = merging_mode(self.quantization_mode if quantization_mode is None else quantization_mode)
        if coordinate_map_key is not None:
            key, manager = construction.checked_key(coordinate_map_key, self._manager)
            groups = self._points.groups_in(manager._maps[key])
            self._points.maps.setdefault(key, False)
            return tensor.SparseTensor._on(merge(self._features, mode, groups), key, manager)
        stride = per_axis(tensor_stride, self._manager.D, "tensor_stride")
        key, first_rows, inverse = self._new_map("cells", self._points.cells(stride), stride)
        self._points.maps[key] = True
        if first_rows is None or inverse is None:
            return tensor.SparseTensor._on(copy_distinct(self._features, mode), key, self._manager)
        groups = self._points.cache[key] = Groups(inverse, first_rows.shape[0])
        return tensor.SparseTensor._on(merge(self._features, mode, groups, first_rows), key, self._manager)

    @eager
    def splat(self) -> tensor.SparseTensor:
        """Spreads each point's features over the ``2^D`` corners of its cell at stride 1: interpolation's transpose."""
        features = as_floating(self._features)
        key, rows, weights = self._corners(features.dtype)
        features = sparse_product(features, rows, None, weights, self._manager._maps[key].rows)
        return tensor.SparseTensor._on(features, key, self._manager)

    @outside_tools
    def _corners(self, dtype: torch.dtype) -> tuple[CoordinateMapKey, Tensor, Tensor]:
        """A new map of the corners, and each point's ``[N, 2^D]`` rows there and weights."""
        stride = (1,) * self.D
        corners, weights, fits = corners_around(self._points.exact, stride, dtype)
        if not fits.all():
            raise AssertedValueError(
                "the field has coordinates that are not finite, or whose corners int32 cannot hold"
            )
        key, _, rows = self._new_map("corners", corners, stride)
        rows = torch.arange(len(corners), device=corners.device) if rows is None else rows
        return key, rows.view(weights.shape), weights

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "points": self._points.exact}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        fields = self._manager._fields
        if self._key not in fields:
            fields[self._key] = object.__new__(Points)
            rebuild(fields[self._key], Points.__init__, state["points"])
        self._points = fields[self._key]

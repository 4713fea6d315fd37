"""Features on the distinct integer coordinates of a map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.cells import interpolate
from .._core.groups import Groups
from .._runtime.watchers import eager
from . import construction, field
from .base import TensorBase, require_tensor_or_field
from .containers import container
from .coordinates import as_coordinates, require_columns
from .dense import Grid, to_coo, to_dense
from .enums import GPUMemoryAllocatorType, MinkowskiAlgorithm, SparseTensorQuantizationMode
from .errors import AssertedTypeError, AssertedValueError, per_axis, require_same_device
from .keys import CoordinateMapKey
from .left_out import keywords
from .manager import CoordinateManager
from .merging import copy_distinct, merge, merging_mode
from .operators import Operator, broadcasts
from .settings import manager_for


@container
class SparseTensor(TensorBase):
    """Features on distinct integer coordinates, for a batch of samples.

    Give either `coordinates`, or the key of a map with its manager. With coordinates, both tensors are copied and the
    rows keep their order of first appearance. With a key, `features` is kept as it is.

    ``+ - * / **`` take a number, a torch tensor that broadcasts against the features, or a sparse tensor of the same
    manager. With different keys the result is on their union, where a row that only the left operand has keeps its
    value.

    Args:
        features: ``[N, C]``, of any dtype.
        coordinates: int32 ``[N, 1 + D]``. The first column is the batch index, and the others may be negative.
        tensor_stride: the distance between neighbouring cells: an int, or one for each axis.
        coordinate_map_key: the key of a map with N rows, such as another tensor's.
        coordinate_manager: the manager that has that map, or is to keep the new one. By default, a new manager or the
            global one.
        quantization_mode: how the rows of equal coordinates are merged. By default, the first is kept.
        allocator_type: a hint that changes nothing.
        minkowski_algorithm: a hint that changes nothing.
        requires_grad: whether the features need a gradient. By default, as `features` has it.
        device: where to move the features and coordinates first.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 2, 3], [1, 0, 0], [0, 2, 3], [0, 1, 1]])
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [3.0], [4.0]]), coordinates)
        >>> x.C.tolist()
        [[0, 2, 3], [1, 0, 0], [0, 1, 1]]
        >>> [each.tolist() for each in x.decomposed_features]
        [[[1.0], [4.0]], [[2.0]]]
        >>> key, manager = x.coordinate_map_key, x.coordinate_manager
        >>> y = ME.SparseTensor(x.F * 10, coordinate_map_key=key, coordinate_manager=manager)
        >>> (x + y).F.tolist()
        [[11.0], [22.0], [44.0]]
    """

    if not TYPE_CHECKING:  # for `container`
        features: Tensor
        coordinate_map_key: CoordinateMapKey
        coordinate_manager: CoordinateManager

    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE
    _merged = None  # unique_index and inverse_mapping, if any row repeated

    @eager
    @keywords()
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: int | Sequence[int] | Tensor = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        features = construction.checked_features(features, device)
        if quantization_mode is not self.quantization_mode:
            checked = SparseTensorQuantizationMode if coordinates is None else merging_mode
            self.quantization_mode = checked(quantization_mode)
        if coordinates is None:
            self._key, self._manager = construction.checked_key(coordinate_map_key, coordinate_manager)
            construction.require_row_each(features, self._manager._maps[self._key])
        else:
            coordinates = construction.checked_coordinates(coordinates, coordinate_map_key, features, device)
            coordinates, dimension = as_coordinates(coordinates, features), int(coordinates.shape[1]) - 1
            stride = per_axis(tensor_stride, dimension, "tensor_stride", least=0)
            self._manager = manager_for(dimension, coordinate_manager, minkowski_algorithm)
            self._key, features, merged = self._insert(coordinates, features, stride, "")
            if merged:
                self._merged = merged
        self._features = features if requires_grad is None else construction.with_requires_grad(features, requires_grad)

    def _insert(
        self, coordinates: Tensor, features: Tensor, stride: tuple[int, ...], string_id: str
    ) -> tuple[CoordinateMapKey, Tensor, tuple[Tensor, Tensor] | None]:
        """A new map's key, the features merged on it, and the two index maps if any row repeated."""
        mode = self.quantization_mode
        key, unique_index, inverse = self._manager._maps.insert(coordinates, stride, string_id)
        if unique_index is None or inverse is None:
            return key, copy_distinct(features, mode), None
        return key, merge(features, mode, Groups(inverse, len(unique_index)), unique_index), (unique_index, inverse)

    @eager
    def initialize_coordinates(
        self, coordinates: Tensor, features: Tensor, coordinate_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor, CoordinateMapKey]:
        """Inserts ``[N, 1 + D]`` coordinates in this tensor's manager, under the given key if that is free, and merges
        ``[N, C]`` features as the constructor does. Returns the distinct coordinates, their features and their key."""
        wanted, manager = construction.checked_key(coordinate_map_key, self._manager)
        features = construction.checked_features(features, None)
        require_columns(construction.checked_coordinates(coordinates, None, features, None), "coordinates", self.D)
        merging_mode(self.quantization_mode)
        stride, string_id = wanted.get_key()
        key, features, _ = self._insert(
            as_coordinates(coordinates), features, per_axis(stride, self.D, "tensor_stride", least=0), string_id
        )
        return manager.get_coordinates(key), features, key

    @staticmethod
    def _on(features: Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> SparseTensor:
        """The constructor from a key, unchecked."""
        self = object.__new__(SparseTensor)
        self._features, self._key, self._manager = features, key, manager
        return self

    @property
    def unique_index(self) -> Tensor:
        """int64: for each row, the first row of the constructor's input that fell on it."""
        return torch.arange(len(self), device=self.device) if self._merged is None else self._merged[0].clone()

    @property
    def inverse_mapping(self) -> Tensor:
        """int64: for each row of the constructor's input, the row that it fell on."""
        return torch.arange(len(self), device=self.device) if self._merged is None else self._merged[1].clone()

    def _combine(self, op: Operator, other: Any) -> SparseTensor:
        if isinstance(other, SparseTensor) and other._key is not self._key and other._key != self._key:
            return self._combine_on_union(op, other)
        return TensorBase._combine(self, op, other)

    @eager
    def _combine_on_union(self, op: Operator, other: SparseTensor) -> SparseTensor:
        """A row that only this tensor has keeps its value, and one that only the other has gives ``0 op other``."""
        self._require_same_manager(other)
        if not broadcasts(self.shape[1], other.shape[1]):
            raise AssertedValueError(
                f"the tensors have {self.shape[1]} and {other.shape[1]} channels, expected equal numbers"
            )
        key, rows = self._manager._maps.union([self._key, other._key])
        other_rows = rows[self._sites().rows :]
        padded = torch.nn.functional.pad(self._features, (0, 0, 0, self._manager._maps[key].rows - len(self)))
        combined = op(padded.index_select(0, other_rows), other._features)
        features = padded.to(combined.dtype).expand(-1, combined.shape[1]).index_copy(0, other_rows, combined)
        return self._on(features, key, self._manager)

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Multilinear interpolation at float ``[M, 1 + D]`` positions, giving ``[M, C]``. Absent corners add 0."""
        return self._interpolate(query_coordinates)[0]

    @eager
    def _interpolate(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        require_columns(query, "query", self.D, "M")
        require_same_device(query, "query", self._features, "the features")
        return interpolate(self._features, self._manager._maps[self._key], self.tensor_stride, query)

    def interpolate(self, X: field.TensorField) -> field.TensorField:
        """The field `X` with the features that are interpolated at its points."""
        if not isinstance(X, field.TensorField):
            raise AssertedTypeError(f"X is a {type(X).__name__}, expected a TensorField")
        self._require_same_manager(X)
        return X._like(self._interpolate(X._points.exact)[0])

    def slice(self, X: field.TensorField | SparseTensor) -> field.TensorField:
        """A field that gives each point of `X` the features of its cell. The points of a sparse tensor, which must
        have this one's key, are the rows that it was built from."""
        points = self._points_of(X)
        return points._like(points._cells_in(self._key).gather(self._features))

    def cat_slice(self, X: field.TensorField | SparseTensor) -> field.TensorField:
        """As `slice`, followed by the channels of `X`."""
        points = self._points_of(X)
        return points._like(torch.cat([points._cells_in(self._key).gather(self._features), points._features], 1))

    @eager
    def _points_of(self, X: field.TensorField | SparseTensor) -> field.TensorField:
        require_tensor_or_field(X, "X")
        if isinstance(X, field.TensorField):
            self._require_same_manager(X)
            return X
        self._require_same_sites(X)
        return field.TensorField._of_rows(X)

    @eager
    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Tensor | int | None = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The features in a dense array, which is 0 elsewhere.

        Args:
            shape: the array's ``[B, C, *sizes]``, of which C is ignored. By default, the least that holds every row.
            min_coordinate: D multiples of the tensor stride, to subtract from the coordinates. Without them nothing is
                subtracted, and a negative coordinate is an error.
            contract_stride: whether to divide the coordinates by the tensor stride.

        Returns:
            The array ``[B, C, *sizes]``, the least coordinate int32 ``[1, D]``, and the tensor stride int32 ``[D]``.
        """
        grid = Grid(self._sites().coordinates, self.tensor_stride, contract_stride)
        return to_dense(self._features, grid, shape, min_coordinate)

    @eager
    def sparse(
        self, min_coords: Tensor | None = None, max_coords: Tensor | None = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The features as one of torch's COO tensors.

        Args:
            min_coords: D multiples of the tensor stride, to subtract from the coordinates. By default, the least ones.
            max_coords: D multiples of the tensor stride, the last that the result holds. By default, the largest ones.
            contract_coords: whether to divide the coordinates, and the origin, by the tensor stride.

        Returns:
            The COO tensor ``[B, *sizes, C]``, its origin int32 ``[1, D]``, and the tensor stride int32 ``[D]``.
        """
        grid = Grid(self._sites().coordinates, self.tensor_stride, contract_coords)
        return to_coo(self._features, grid, min_coords, max_coords)


def get_coords_map(x: SparseTensor, y: SparseTensor) -> tuple[Tensor, Tensor]:
    """int64 ``[n]`` and ``[n]``: the rows of `x` that have a cell in the coarser tensor `y`, and those cells' rows."""
    require_sparse_tensor(x, "x")
    require_sparse_tensor(y, "y")
    x._require_same_manager(y)
    return x._manager.stride_map(x._key, y._key)


def require_sparse_tensor(value: object, name: str = "input") -> None:
    if not isinstance(value, SparseTensor):
        advice = ": a field's sparse() makes one" if isinstance(value, field.TensorField) else ""
        raise AssertedTypeError(f"{name} is a {type(value).__name__}, expected a SparseTensor{advice}")

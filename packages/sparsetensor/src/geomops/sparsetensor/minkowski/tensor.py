"""Features on the distinct integer coordinates of a map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from .._core.arguments import per_axis
from .._core.cells import interpolate
from .._core.groups import Groups
from .._runtime.watchers import eager
from . import construction, field
from .base import Operator, TensorBase, broadcasts, require_tensor_or_field
from .containers import container
from .dense import Grid, to_coo, to_dense
from .enums import GPUMemoryAllocatorType, MinkowskiAlgorithm, SparseTensorQuantizationMode
from .errors import AssertedTypeError
from .keys import CoordinateMapKey
from .left_out import advice_on
from .manager import CoordinateManager, as_coordinates
from .merging import copy_distinct, merge, merging_mode


@container
class SparseTensor(TensorBase):
    """`features` ``[N, C]`` at integer `coordinates` ``[N, 1 + D]``, whose first column is the batch index.

    Give either `coordinates`, whose repeats are merged by `quantization_mode`, or the key of a map with its manager.
    With coordinates both tensors are copied; with a key, `features` is kept as it is.
    """

    if not TYPE_CHECKING:  # for `container`
        features: Tensor
        coordinate_map_key: CoordinateMapKey
        coordinate_manager: CoordinateManager

    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE
    _merged = None  # unique_index and inverse_mapping, if any row repeated

    @eager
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
            self.quantization_mode = SparseTensorQuantizationMode(quantization_mode)
        if coordinates is None:
            self._key, self._manager = construction.checked_key(coordinate_map_key, coordinate_manager)
            construction.require_row_each(features, self._sites())
        else:
            mode = merging_mode(quantization_mode)
            coordinates = construction.checked_coordinates(coordinates, coordinate_map_key, features, device)
            coordinates = as_coordinates(coordinates)
            stride = per_axis(tensor_stride, int(coordinates.shape[1]) - 1, "tensor_stride", least=0)
            self._manager = construction.manager_for(
                coordinates, coordinate_manager, allocator_type, minkowski_algorithm
            )
            self._key, unique_index, inverse = self._manager._insert(coordinates, stride)
            if unique_index is None or inverse is None:
                features = copy_distinct(features, mode)
            else:
                self._merged = unique_index, inverse
                features = merge(features, mode, Groups(inverse, len(unique_index)), unique_index)
        self._features = construction.with_requires_grad(features, requires_grad)

    @staticmethod
    def _on(features: Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> SparseTensor:
        """The constructor from a key, unchecked."""
        self = object.__new__(SparseTensor)
        self._features, self._key, self._manager = features, key, manager
        return self

    @property
    def coords_key(self) -> NoReturn:
        """Raises an error that names this attribute's successor, `coordinate_map_key`."""
        raise AttributeError(advice_on("coords_key"))

    @property
    def unique_index(self) -> Tensor:
        """For each row, the first row of the constructor's input that fell on it."""
        return torch.arange(len(self), device=self.device) if self._merged is None else self._merged[0].clone()

    @property
    def inverse_mapping(self) -> Tensor:
        """For each row of the constructor's input, the row that it fell on."""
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
            raise ValueError(f"the tensors have {self.shape[1]} and {other.shape[1]} channels, expected equal numbers")
        key, rows = self._manager._union([self._key, other._key])
        other_rows = rows[self._sites().rows :]
        padded = torch.nn.functional.pad(self._features, (0, 0, 0, self._manager._map(key).rows - len(self)))
        combined = op(padded.index_select(0, other_rows), other._features)
        features = padded.to(combined.dtype).expand(-1, combined.shape[1]).index_copy(0, other_rows, combined)
        return self._on(features, key, self._manager)

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Multilinear interpolation at float ``[M, 1 + D]`` positions, giving ``[M, C]``. Absent corners add 0."""
        return self._interpolate(query_coordinates)[0]

    @eager
    def _interpolate(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return interpolate(self._features, self._manager._map(self._key), self.tensor_stride, query)

    def interpolate(self, X: field.TensorField) -> field.TensorField:
        """The field `X` with the features that are interpolated at its points."""
        if not isinstance(X, field.TensorField):
            raise TypeError(f"X is a {type(X).__name__}, expected a TensorField")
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
        """The features as ``[B, C, *sizes]``, the least coordinate ``[1, D]`` and the stride ``[D]``.

        A row goes to ``coordinate - min_coordinate``, over the stride if `contract_stride`. Without `min_coordinate`
        nothing is subtracted. ``shape[1]`` is ignored.
        """
        grid = Grid(self._sites().coordinates, self.tensor_stride, contract_stride)
        return to_dense(self._features, grid, shape, min_coordinate)

    @eager
    def sparse(
        self, min_coords: Tensor | None = None, max_coords: Tensor | None = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The features as a torch COO tensor ``[B, *sizes, C]``, its origin ``[1, D]`` and the stride ``[D]``.

        `min_coords`, by default the least coordinate, is subtracted. `max_coords` is inclusive.
        """
        grid = Grid(self._sites().coordinates, self.tensor_stride, contract_coords)
        return to_coo(self._features, grid, min_coords, max_coords)


def require_sparse_tensor(value: object, name: str = "input") -> None:
    if not isinstance(value, SparseTensor):
        advice = ": a field's sparse() makes one" if isinstance(value, field.TensorField) else ""
        raise AssertedTypeError(f"{name} is a {type(value).__name__}, expected a SparseTensor{advice}")

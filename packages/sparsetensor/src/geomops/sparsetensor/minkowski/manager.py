"""`CoordinateManager`: what a user can ask of the maps and points that tensors and fields are on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import PerAxis
from .._core.cells import interpolate, present_corners
from .._core.groups import as_floating
from .._core.kernel_maps import KernelMap, KernelMapCache
from .._core.maps import CoordinateMap
from .._runtime.storage import require_format
from .._runtime.watchers import constant, eager, outside_tools
from .coordinates import as_coordinates, coarser, require_columns
from .enums import CoordinateMapType, GPUMemoryAllocatorType, MinkowskiAlgorithm, RegionType
from .errors import AssertedTypeError, AssertedValueError, checked_dimension, per_axis, require_same_device
from .kernel import KernelGenerator, offsets_of
from .keys import CoordinateMapKey
from .left_out import keywords
from .points import Points
from .store import MapStore

_FORMAT = 1

KeyOrStride = CoordinateMapKey | PerAxis


def _found(index: Tensor) -> tuple[Tensor, Tensor]:
    """int64: the places where an index is not -1, and its values there."""
    places = (index >= 0).nonzero()[:, 0]
    return places, index[places].long()


class CoordinateManager:
    """Holds maps: fixed, ordered int32 ``[N, 1 + D]`` lists of distinct coordinates, with the batch index first.

    Each map, and each neighbour table between two of them, is built once and lives as long as the manager. A copy or a
    pickle has the maps, and builds tables again as it needs them. The manager holds the points of fields too.

    Wherever a method takes a key, a tensor stride (an int, or one for each axis) stands for the first map at it.

    Args:
        D: the number of spatial axes.
        num_threads: a hint that changes nothing, as are the rest.
        coordinate_map_type: a `CoordinateMapType`.
        allocator_type: a `GPUMemoryAllocatorType`.
        minkowski_algorithm: a `MinkowskiAlgorithm`.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> manager = ME.CoordinateManager(D=1)
        >>> key, (unique_index, inverse) = manager.insert_and_map(torch.IntTensor([[0, 5], [0, 4], [0, 5]]))
        >>> unique_index.tolist(), inverse.tolist()
        ([0, 1], [0, 1, 0])
        >>> coarse = manager.stride(key, 2)
        >>> manager.get_coordinates(coarse).tolist()
        [[0, 4]]
        >>> {tap: pairs.tolist() for tap, pairs in manager.kernel_map(key, coarse, 2, kernel_size=2).items()}
        {0: [[1], [0]], 1: [[0], [0]]}
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: CoordinateMapType | None = None,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        self.D = checked_dimension(D, "D")
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._fields: dict[CoordinateMapKey, Points] = {}  # not saved: each field saves its own points
        self._maps = MapStore()
        self._kernel_maps = KernelMapCache()
        self._routes: dict[Any, Any] = {}  # for the layers: from an input's key and a kernel to where they lead

    @eager
    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Makes a map of the distinct rows, in order of first appearance.

        Args:
            coordinates: int32 ``[N, 1 + D]``, batch index first.
            tensor_stride: the map's tensor stride: an int, or one for each axis.
            string_id: the map's id, if that is free at this stride. Otherwise it gets a fresh one.

        Returns:
            ``(key, (unique_index, inverse_mapping))``. The two are int64: each of the map's M rows' first row in
            `coordinates` ``[M]``, and each of those N rows' row in the map ``[N]``.
        """
        wanted = CoordinateMapKey(per_axis(tensor_stride, self.D, "tensor_stride", least=0), string_id)
        require_columns(coordinates, "coordinates", self.D)
        key, unique_index, inverse = self._maps.insert(as_coordinates(coordinates), wanted._stride, wanted._id)
        if unique_index is None or inverse is None:
            unique_index = torch.arange(len(coordinates), device=coordinates.device)
            inverse = unique_index.clone()
        return key, (unique_index, inverse)

    @keywords(coords_key_or_tensor_strides="key")
    def get_coordinates(self, key: KeyOrStride) -> Tensor:
        """A copy of the map's int32 ``[N, 1 + D]`` rows."""
        return self._map(key).coordinates.clone()

    @keywords(coordinate_map_key="key")
    def size(self, key: KeyOrStride) -> int:
        """The number of the map's rows."""
        return self._map(key).rows

    def get_coordinate_map_keys(self, tensor_stride: PerAxis) -> list[CoordinateMapKey]:
        """The keys of the maps at a tensor stride: that with the id ``""``, then the others from the oldest."""
        return self._keys_at(tensor_stride, self._maps)

    def get_unique_coordinate_map_key(self, tensor_stride: PerAxis) -> tuple[list[int], str]:
        """A tensor stride and an id that no map has, as a pair for `insert_and_map` or `CoordinateMapKey`."""
        return list(per_axis(tensor_stride, self.D, "tensor_stride", least=0)), self._maps.fresh_id()

    @outside_tools
    @keywords(coordinate_map_key="key")
    def stride(self, key: KeyOrStride, stride: PerAxis, string_id: str = "") -> CoordinateMapKey:
        """The key with `stride` times the tensor stride, and `string_id` or else the same id. Unless the manager has
        that map already, it is made from the rows rounded down to the new tensor stride, ascending by batch index."""
        key, factors = self._get_coordinate_map_key(key), per_axis(stride, self.D, "stride")
        strided = CoordinateMapKey(coarser(key._stride, factors), string_id or key._id)
        self._maps.rounded(self._maps[key], strided)
        return key if strided == key else strided

    @eager
    def origin(self) -> CoordinateMapKey:
        """The key of the map that has a row ``(b, 0, ...)`` for each batch index in any of the maps, ascending."""
        return self._origin_of_all([each.batch_indices for each in self._maps.values() if not each.ancestors], "map")

    def number_of_unique_batch_indices(self) -> int:
        """The number of samples in the maps or, before there is a map, in the fields."""
        return self.size(self.origin() if self._maps else self.origin_field()) if self._maps or self._fields else 0

    @eager
    def origin_map(self, key: KeyOrStride) -> tuple[Tensor, list[Tensor]]:
        """The inserted batch indices that the map descends from, and the rows of each index from 0 to the largest."""
        found = self._map(key)
        return found.batch_indices.clone(), found.samples.copies()

    @outside_tools
    @keywords(stride_key="strided_key")
    def stride_map(self, in_key: KeyOrStride, strided_key: KeyOrStride) -> tuple[Tensor, Tensor]:
        """int64 ``[n]`` and ``[n]``: the rows of the first map that have a cell in the second, and those cells."""
        return _found(self._map(strided_key).find(self._map(in_key).coordinates, to_cells=True))

    @outside_tools
    def union_map(self, in_keys: Sequence[KeyOrStride], out_key: CoordinateMapKey) -> list[Tensor]:
        """Makes the union of some maps: the first one's rows, then the others' new rows.

        Args:
            in_keys: the maps.
            out_key: an unset key, ``CoordinateMapKey(1 + D)``, which is set to the union's.

        Returns:
            For each map, int64 ``[2, N]``: its rows, and where they are in the union.
        """
        if out_key != CoordinateMapKey(1 + self.D):
            raise AssertedValueError(f"out_key is {out_key!r}, expected an unset key, CoordinateMapKey({1 + self.D})")
        if not (keys := [self._get_coordinate_map_key(each) for each in in_keys]):
            raise AssertedValueError("in_keys is empty, expected at least one key")
        key, rows = self._maps.union(keys)
        out_key.set_key(*key.get_key())
        parts = rows.split([self._map(each).rows for each in keys])
        return [torch.stack([torch.arange(len(part), device=part.device), part]) for part in parts]

    @eager
    def interpolation_map_weight(self, key: KeyOrStride, samples: Tensor) -> list[Tensor]:
        """The terms of interpolation at the float ``[M, 1 + D]`` positions `samples`. For each of the T corners that
        the map has, they are its int64 row there, its int64 row of `samples`, and its weight: three of ``[T]``."""
        sites = self._map(key)
        require_columns(samples, "samples", self.D, "M")
        require_same_device(samples, "samples", sites.coordinates, "the map")
        no_features = as_floating(sites.coordinates.new_empty(sites.rows, 0, dtype=samples.dtype))
        _, rows, weights = interpolate(no_features, sites, sites.stride, samples)
        return list(present_corners(rows, weights.to(no_features.dtype)))

    @eager
    def kernel_map(
        self,
        in_key: KeyOrStride,
        out_key: KeyOrStride,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """The rows that each tap of a kernel joins, between two maps.

        Args:
            in_key: the input's map.
            out_key: the output's map.
            stride: the layer's stride. It, and the next four, are as in `KernelGenerator`.
            kernel_size: the kernel's extent.
            dilation: the distance between taps.
            region_type: the kernel's shape.
            region_offset: the ``[K, D]`` steps of a `CUSTOM` region.
            is_transpose: whether the layer is transposed, so that the kernel sits on the input's rows.
            is_pool: whether the layer pools. If so, and `kernel_size` is `stride`, tap 0 joins each row to its cell.

        Returns:
            For each tap that joins any rows, int32 ``[2, n]``: the input rows, and the output rows that they reach.
        """
        kernel = KernelGenerator(
            kernel_size, stride, dilation, region_type=region_type, region_offsets=region_offset, dimension=self.D
        )
        fine, coarse = map(self._map, (out_key, in_key) if is_transpose else (in_key, out_key))
        offsets = None if is_pool and kernel._pools_cells() else offsets_of(kernel._region, fine.stride)
        return KernelMap(fine, coarse, offsets).pairs(is_transpose)  # not kept, since no layer may ever need it

    get_kernel_map = kernel_map

    # Fields. Their keys are apart from those of maps, and may be equal to them.

    @eager
    def insert_field(self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = "") -> CoordinateMapKey:
        """Keeps a copy of float ``[N, 1 + D]`` points, for a `TensorField` to be built on. The key has `string_id` if
        that is free at this stride, and otherwise a fresh id."""
        wanted = CoordinateMapKey(per_axis(tensor_stride, self.D, "tensor_stride", least=0), string_id)
        require_columns(coordinates, "coordinates", self.D)
        return self._add_field(Points(constant(coordinates, "coordinates")), wanted._stride, wanted._id)

    @keywords(coords_key_or_tensor_strides="key")
    def get_coordinate_field(self, key: KeyOrStride) -> Tensor:
        """A copy of the field's float ``[N, 1 + D]`` points."""
        return self._field(key).coordinates.clone()

    @eager
    def origin_field(self) -> CoordinateMapKey:
        """As `origin`, for the batch indices in any of the fields."""
        return self._origin_of_all([each.batch for each in self._fields.values()], "field")

    def origin_field_map(self, key: KeyOrStride) -> tuple[Tensor, list[Tensor]]:
        """The field's batch indices, ascending, and the rows of each index from 0 to the largest."""
        points = self._field(key)
        return points.batch.unique(), points.samples.copies()

    @outside_tools
    def field_to_sparse_insert_and_map(
        self, field_map_key: KeyOrStride, sparse_tensor_stride: PerAxis, sparse_tensor_string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """`insert_and_map` for the cells that hold a field's points, at a tensor stride."""
        points, stride = self._field(field_map_key), per_axis(sparse_tensor_stride, self.D, "sparse_tensor_stride")
        key, maps = self.insert_and_map(points.cells(stride), stride, sparse_tensor_string_id)
        points.maps[key] = True
        return key, maps

    @outside_tools
    def field_to_sparse_map(self, field_map_key: KeyOrStride, sparse_map_key: KeyOrStride) -> tuple[Tensor, Tensor]:
        """For the n points of a field that lie in a cell of a map, int64 ``[n]`` and ``[n]``: those cells' rows, and
        the points' own, ascending."""
        points, key = self._field(field_map_key), self._get_coordinate_map_key(sparse_map_key)
        places, cells = _found(points.groups_in(self._map(key)).index)
        points.maps.setdefault(key, False)
        return cells, places

    def field_to_sparse_keys(self, field_map_key: KeyOrStride) -> list[CoordinateMapKey]:
        """The maps that a field has been put in, by `TensorField.sparse` or either of the two methods above."""
        return list(self._field(field_map_key).maps)

    def exists_field_to_sparse(self, field_map_key: KeyOrStride, sparse_map_key: KeyOrStride) -> bool:
        """Whether the map is one of `field_to_sparse_keys`."""
        return self._get_coordinate_map_key(sparse_map_key) in self._field(field_map_key).maps

    @outside_tools
    def get_field_to_sparse_map(self, field_map_key: KeyOrStride, sparse_map_key: KeyOrStride) -> tuple[Tensor, Tensor]:
        """For a map that was made from the field, ``(unique_index, inverse_mapping)``: each cell's first point ``[M]``
        and each point's cell ``[N]``. For any other map, `field_to_sparse_map`."""
        points, key = self._field(field_map_key), self._get_coordinate_map_key(sparse_map_key)
        if not points.maps.get(key):
            return self.field_to_sparse_map(field_map_key, key)
        groups = points.groups_in(self._map(key))
        return groups.first(torch.arange(points.rows, device=groups.index.device)[:, None])[:, 0], groups.index.long()

    def _field(self, key: KeyOrStride) -> Points:
        key = self._key_among(key, self._fields, "field")
        if key not in self._fields:
            raise AssertedValueError(f"the manager has no field with the key {key}")
        return self._fields[key]

    def _add_field(self, points: Points, stride: tuple[int, ...], string_id: str = "") -> CoordinateMapKey:
        ids = itertools.chain([string_id], (f"field-{number}" for number in itertools.count(len(self._fields))))
        keys = (CoordinateMapKey._of(stride, each) for each in ids)
        return next(key for key in keys if self._fields.setdefault(key, points) is points)

    # The rest

    @property
    def _manager(self) -> CoordinateManager:
        """Code for MinkowskiEngine reaches through this for `get_coordinate_map_keys`."""
        return self

    def _get_coordinate_map_key(self, key_or_tensor_strides: KeyOrStride) -> CoordinateMapKey:
        return self._key_among(key_or_tensor_strides, self._maps, "map")

    def _key_among(self, key: KeyOrStride, keys: Iterable[CoordinateMapKey], kind: str) -> CoordinateMapKey:
        """The key itself or, for a tensor stride, the first of `keys` that has it."""
        if isinstance(key, CoordinateMapKey):
            return key
        try:
            found = self._keys_at(key, keys)
        except TypeError:
            raise AssertedTypeError(
                f"the key is a {type(key).__name__}, expected a CoordinateMapKey or a tensor stride"
            ) from None
        if not found:
            strides = [list(each) for each in sorted({each._stride for each in keys})]
            raise AssertedValueError(
                f"this coordinate manager has no {kind} at the tensor stride {key}, only at {strides}"
            )
        return found[0]

    def _keys_at(self, tensor_stride: PerAxis, keys: Iterable[CoordinateMapKey]) -> list[CoordinateMapKey]:
        stride = per_axis(tensor_stride, self.D, "tensor_stride", least=0)
        return sorted((key for key in list(keys) if key._stride == stride), key=lambda key: key._id != "")

    def __repr__(self) -> str:
        maps = "".join(f"\n  {key}: {each.rows} rows" for key, each in self._maps.items())
        return f"CoordinateManager(D={self.D}{maps})"

    def _map(self, key: KeyOrStride) -> CoordinateMap:
        return self._maps[self._get_coordinate_map_key(key)]

    def _origin_of_all(self, batch_columns: list[Tensor], kind: str) -> CoordinateMapKey:
        if not batch_columns:
            raise AssertedValueError(f"this coordinate manager has no {kind} yet, so it knows no batch index")
        return self._maps.origin(batch_columns, self.D)

    def _to(self, device: torch.device) -> CoordinateManager:
        """A copy on another device, with the same keys."""
        other = object.__new__(type(self))
        CoordinateManager.__init__(other, self.D)
        other._maps.restore(self._maps.saved(), device)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "D": self.D, **self._maps.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state["format"], _FORMAT)
        CoordinateManager.__init__(self, state["D"])
        self._maps.restore(state)

"""The owner of coordinate maps and of the tables between them, and the global one that tensors may share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import INT32_MAX, PerAxis
from .._core.cells import floor_to_int32, interpolate
from .._core.groups import as_floating
from .._core.kernel_maps import KernelMapCache
from .._core.maps import CoordinateMap
from .._runtime.storage import require_format
from .._runtime.watchers import constant, eager, outside_tools
from .enums import CoordinateMapType, GPUMemoryAllocatorType, MinkowskiAlgorithm, RegionType, SparseTensorOperationMode
from .errors import (
    BATCH_COLUMN_ADVICE,
    AssertedTypeError,
    AssertedValueError,
    checked_dimension,
    per_axis,
    require_tensor,
)
from .kernel import KernelGenerator, offsets_of
from .keys import CoordinateMapKey
from .left_out import keywords
from .points import Points
from .warning import warn_caller

_FORMAT = 1
_floor_to_int32 = outside_tools(floor_to_int32)

KeyOrStride = CoordinateMapKey | PerAxis


def as_coordinates(coordinates: Tensor, advice: str = "") -> Tensor:
    """As an int32 constant. Another dtype is floored and cast, with a warning, and a value beyond int32 refused."""
    if not isinstance(coordinates, Tensor):
        require_tensor(coordinates, "coordinates")
    coordinates = constant(coordinates, "coordinates")
    if coordinates.dtype == torch.int32:
        return coordinates
    floored = _floor_to_int32(coordinates, "coordinates")
    warn_caller(f"coordinates of {coordinates.dtype} are floored and cast to int32{advice}")
    return floored


def require_columns(positions: Tensor, name: str, dimension: int, rows: str = "N") -> None:
    require_tensor(positions, name)
    if positions.dim() != 2 or positions.shape[1] != 1 + dimension:
        advice = f". {BATCH_COLUMN_ADVICE}" if positions.shape[1:] == (dimension,) else ""
        raise AssertedValueError(
            f"{name} has shape {list(positions.shape)}, expected [{rows}, {1 + dimension}]{advice}"
        )


@eager
def present_corners(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From interpolation's ``[M, 2^D]`` rows and weights: the row, query and weight of each corner that is present."""
    query, corner = (constant(rows, "tfield") >= 0).nonzero().unbind(1)
    return rows[query, corner].long(), query, weights[query, corner]


def _found(index: Tensor) -> tuple[Tensor, Tensor]:
    """int64: the places where an index is not -1, and its values there."""
    places = (index >= 0).nonzero()[:, 0]
    return places, index[places].long()


def _index_maps(unique_index: Tensor | None, inverse: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The two maps of an insertion, spelt out if no row repeated."""
    if unique_index is None or inverse is None:
        unique_index = torch.arange(len(rows), device=rows.device)
        inverse = unique_index.clone()
    return unique_index, inverse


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
        self._maps: dict[CoordinateMapKey, CoordinateMap] = {}
        self._ids: set[str] = set()
        self._origins: dict[tuple[torch.device, tuple[int, ...]], CoordinateMapKey] = {}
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
        key, unique_index, inverse = self._insert(as_coordinates(coordinates), wanted._stride, string_id=wanted._id)
        return key, _index_maps(unique_index, inverse, coordinates)

    @keywords(coords_key_or_tensor_strides="key")
    def get_coordinates(self, key: KeyOrStride) -> Tensor:
        """A copy of the map's int32 ``[N, 1 + D]`` rows."""
        return self._map(self._get_coordinate_map_key(key)).coordinates.clone()

    @keywords(coordinate_map_key="key")
    def size(self, key: KeyOrStride) -> int:
        """The number of the map's rows."""
        return self._map(self._get_coordinate_map_key(key)).rows

    def get_coordinate_map_keys(self, tensor_stride: PerAxis) -> list[CoordinateMapKey]:
        """The keys of the maps at a tensor stride: that with the id ``""``, then the others from the oldest."""
        return self._keys_at(tensor_stride, self._maps)

    def get_unique_coordinate_map_key(self, tensor_stride: PerAxis) -> tuple[list[int], str]:
        """A tensor stride and an id that no map has, as a pair for `insert_and_map` or `CoordinateMapKey`."""
        stride = per_axis(tensor_stride, self.D, "tensor_stride", least=0)
        self._ids.add(string_id := next(self._unused_ids()))
        return list(stride), string_id

    @eager
    @keywords(coordinate_map_key="key")
    def stride(self, key: KeyOrStride, stride: PerAxis, string_id: str = "") -> CoordinateMapKey:
        """The key with `stride` times the tensor stride, and `string_id` or else the same id. Unless the manager has
        that map already, it is made from the rows rounded down to the new tensor stride, ascending by batch index."""
        key, factors = self._get_coordinate_map_key(key), per_axis(stride, self.D, "stride")
        if string_id in ("", key._id):
            return self._strided(key, factors)
        return self._rounded(key, CoordinateMapKey(coarser(key._stride, factors), string_id))

    @eager
    def origin(self) -> CoordinateMapKey:
        """The key of the map that has a row ``(b, 0, ...)`` for each batch index in any of the maps, ascending."""
        return self._origin_of_all([each.batch_indices for each in self._maps.values() if not each.ancestors], "map")

    def number_of_unique_batch_indices(self) -> int:
        """The number of samples in the maps or, before there is a map, in the fields."""
        return self.size(self.origin() if self._maps else self.origin_field()) if self._maps or self._fields else 0

    def origin_map(self, key: KeyOrStride) -> tuple[Tensor, list[Tensor]]:
        """The inserted batch indices that the map descends from, and the rows of each index from 0 to the largest."""
        found = self._map(self._get_coordinate_map_key(key))
        return found.batch_indices.clone(), found.samples.copies()

    @outside_tools
    @keywords(stride_key="strided_key")
    def stride_map(self, in_key: KeyOrStride, strided_key: KeyOrStride) -> tuple[Tensor, Tensor]:
        """int64 ``[n]`` and ``[n]``: the rows of the first map that have a cell in the second, and those cells."""
        fine, coarse = (self._map(self._get_coordinate_map_key(each)) for each in (in_key, strided_key))
        return _found(coarse.find(fine.coordinates, to_cells=True))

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
        key, rows = self._union(keys)
        out_key.set_key(*key.get_key())
        parts = rows.split([self._map(each).rows for each in keys])
        return [torch.stack([torch.arange(len(part), device=part.device), part]) for part in parts]

    @eager
    def interpolation_map_weight(self, key: KeyOrStride, samples: Tensor) -> list[Tensor]:
        """The terms of interpolation at the float ``[M, 1 + D]`` positions `samples`. For each of the T corners that
        the map has, they are its int64 row there, its int64 row of `samples`, and its weight: three of ``[T]``."""
        sites = self._map(self._get_coordinate_map_key(key))
        require_columns(samples, "samples", self.D, "M")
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
        in_key, out_key = map(self._get_coordinate_map_key, (in_key, out_key))
        return self._pairs(in_key, out_key, kernel, is_transpose, is_pool)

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

    @outside_tools
    def _pairs(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        kernel: KernelGenerator,
        is_transpose: bool,
        is_pool: bool,
    ) -> dict[int, Tensor]:
        fine_key, coarse_key = (out_key, in_key) if is_transpose else (in_key, out_key)
        if is_pool and kernel._pools_cells():
            fine_rows, coarse_rows = self.stride_map(fine_key, coarse_key)
            counts = [len(fine_rows)]
        else:
            fine, coarse = self._map(fine_key), self._map(coarse_key)
            neighbours = fine.neighbours_of(coarse, offsets_of(kernel._region, fine.stride).flat)
            taps, columns = (neighbours >= 0).nonzero(as_tuple=True)
            fine_rows, counts = neighbours[taps, columns], (neighbours >= 0).sum(1).tolist()
            coarse_rows = columns if coarse.order is None else coarse.order[columns]
        pairs = torch.stack([coarse_rows, fine_rows] if is_transpose else [fine_rows, coarse_rows]).int()
        # Contiguous, since projects hand them to kernels of their own.
        return {tap: part.contiguous() for tap, part in enumerate(pairs.split(counts, dim=1)) if counts[tap]}

    def __repr__(self) -> str:
        maps = "".join(f"\n  {key}: {each.rows} rows" for key, each in self._maps.items())
        return f"CoordinateManager(D={self.D}{maps})"

    def _map(self, key: CoordinateMapKey) -> CoordinateMap:
        if not isinstance(key, CoordinateMapKey):
            raise AssertedTypeError(f"the key is a {type(key).__name__}, expected a CoordinateMapKey")
        found = self._maps.get(key)
        if found is None:
            raise AssertedValueError(f"this coordinate manager has no map with the key {key}")
        return found

    def _add(self, new: CoordinateMap, string_id: str | None) -> CoordinateMapKey:
        """Keeps a map under `string_id` or, if that is None or taken at its stride, under an id that no map has."""
        key = None if string_id is None else CoordinateMapKey._of(new.stride, string_id)
        unused = self._unused_ids()
        # setdefault looks and stores in one step, so two threads cannot both take a key.
        while key is None or self._maps.setdefault(key, new) is not new:
            key = CoordinateMapKey._of(new.stride, next(unused))
        self._ids.add(key._id)
        return key

    def _unused_ids(self) -> Iterator[str]:
        for number in itertools.count(len(self._ids)):
            if f"map{number}" not in self._ids:
                yield f"map{number}"

    def _insert(
        self,
        coordinates: Tensor,
        stride: tuple[int, ...],
        *,
        string_id: str = "",
        fresh: bool = False,
        parents: Iterable[CoordinateMapKey] = (),
    ) -> tuple[CoordinateMapKey, Tensor | None, Tensor | None]:
        """Makes a map of int32 rows, which inherits the batch indices of its `parents`, if it has any. Returns
        `(key, unique_index, inverse_mapping)`, the last two being None if no row repeats."""
        new, unique_index, inverse = CoordinateMap.inserted(coordinates, stride, map(self._map, parents))
        return self._add(new, None if fresh else string_id), unique_index, inverse

    def _strided(self, key: CoordinateMapKey, stride: tuple[int, ...]) -> CoordinateMapKey:
        if max(stride) == 1 and key in self._maps:
            return key
        return self._rounded(key, CoordinateMapKey._of(coarser(key._stride, stride), key._id))

    def _rounded(self, key: CoordinateMapKey, strided: CoordinateMapKey) -> CoordinateMapKey:
        """Returns `strided`, after making its map from the rows of `key` if need be."""
        parent = self._map(key)
        if strided not in self._maps:
            self._maps.setdefault(strided, parent.strided(strided._stride))  # another thread may have been first
            self._ids.add(strided._id)
        return strided

    @outside_tools
    def _subset(self, key: CoordinateMapKey, rows: Tensor) -> CoordinateMapKey:
        """Makes a map of some of another's rows, none of them twice."""
        parent = self._map(key)
        return self._add(CoordinateMap(parent.coordinates.index_select(0, rows), parent.stride, (parent,)), None)

    @outside_tools
    def _union(self, keys: Sequence[CoordinateMapKey]) -> tuple[CoordinateMapKey, Tensor]:
        """Makes the union of some maps, and returns its key and where their rows, map after map, are in it."""
        parts = [self._map(key) for key in keys]
        stride = tuple(map(min, zip(*(part.stride for part in parts), strict=True)))
        joined = torch.cat([part.coordinates for part in parts])
        key, _, inverse = self._insert(joined, stride, fresh=True, parents=keys)
        return key, torch.arange(len(joined), device=joined.device) if inverse is None else inverse

    def _origin(self, key: CoordinateMapKey) -> CoordinateMapKey:
        """The map that global pooling takes this one to."""
        return self._origin_of(self._map(key).batch_indices)

    @outside_tools
    def _origin_of_all(self, batch_columns: list[Tensor], kind: str) -> CoordinateMapKey:
        if not batch_columns:
            raise AssertedValueError(f"this coordinate manager has no {kind} yet, so it knows no batch index")
        return self._origin_of(torch.cat(batch_columns))

    @outside_tools
    def _origin_of(self, batch_column: Tensor) -> CoordinateMapKey:
        """The map with tensor stride 0 and a row `(b, 0, ...)` for each batch index present, ascending."""
        batch = batch_column.int().unique()
        name = batch.device, tuple(batch.tolist())
        if name not in self._origins:
            coordinates = torch.nn.functional.pad(batch[:, None], (0, self.D))
            self._origins.setdefault(name, self._insert(coordinates, (0,) * self.D)[0])
        return self._origins[name]

    @outside_tools
    def _to(self, device: torch.device) -> CoordinateManager:
        """A copy on another device, with the same keys."""
        state = self.__getstate__()
        state["maps"] = [(*key, coordinates.to(device), ancestors) for *key, coordinates, ancestors in state["maps"]]
        other = object.__new__(type(self))
        other.__setstate__(state)
        return other

    def __getstate__(self) -> dict[str, Any]:
        numbers = {each: number for number, each in enumerate(self._maps.values())}
        maps = [
            (*key.get_key(), each.coordinates, [numbers[ancestor] for ancestor in each.ancestors])
            for key, each in self._maps.items()
        ]
        origins = [(list(batch), numbers[self._maps[key]]) for (_, batch), key in self._origins.items()]
        return {"format": _FORMAT, "D": self.D, "maps": maps, "origins": origins}

    @outside_tools
    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state["format"], _FORMAT)
        CoordinateManager.__init__(self, state["D"])
        keys: list[CoordinateMapKey] = []
        for stride, string_id, coordinates, ancestors in state["maps"]:
            parents = [self._maps[keys[number]] for number in ancestors]
            coordinates = coordinates.clone() if coordinates.is_inference() else coordinates
            keys.append(self._add(CoordinateMap(coordinates, tuple(stride), parents), string_id))
        for batch, number in state["origins"]:
            self._origins[self._maps[keys[number]].coordinates.device, tuple(batch)] = keys[number]


def coarser(tensor_stride: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    product = tuple(each * factor for each, factor in zip(tensor_stride, stride, strict=True))
    if max(product) > INT32_MAX:
        raise AssertedValueError(f"the tensor stride would be {list(product)}, expected at most {INT32_MAX}")
    return product


def finer(tensor_stride: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    if any(each % factor for each, factor in zip(tensor_stride, stride, strict=True)):
        raise AssertedValueError(
            f"the tensor stride is {list(tensor_stride)}, expected a multiple of the layer's stride, {list(stride)}"
        )
    return tuple(each // factor for each, factor in zip(tensor_stride, stride, strict=True))


_operation_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_global_manager: CoordinateManager | None = None


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """Whether a tensor built without a manager gets a new one, or the global one."""
    return _operation_mode


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Chooses, by `operation_mode`, whether a tensor that is built without a manager gets a new one or the global one.

    The global one keeps every map until `clear_global_coordinate_manager` is called.
    """
    global _operation_mode
    _operation_mode = SparseTensorOperationMode(operation_mode)


def global_coordinate_manager() -> CoordinateManager | None:
    """The manager that tensors share under `SHARE_COORDINATE_MANAGER`, or None before its first use."""
    return _global_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    """Makes `coordinate_manager` the one that tensors share under `SHARE_COORDINATE_MANAGER`."""
    global _global_manager
    if coordinate_manager is not None and not isinstance(coordinate_manager, CoordinateManager):
        raise AssertedTypeError(
            f"coordinate_manager is a {type(coordinate_manager).__name__}, expected a CoordinateManager"
        )
    _global_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Lets go of the global manager and its maps. The next tensor that needs one makes another."""
    set_global_coordinate_manager(None)


def set_coordinate_map_type(coordinate_map_type: CoordinateMapType) -> None:
    """Checks the hint `coordinate_map_type` and changes nothing: a map is on the device of its coordinates."""
    CoordinateMapType(coordinate_map_type)


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """Checks the hint `backend` and changes nothing: all memory comes from torch's allocator."""
    GPUMemoryAllocatorType(backend)

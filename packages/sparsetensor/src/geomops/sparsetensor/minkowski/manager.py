"""The owner of coordinate maps and of the tables between them, and the global one that tensors may share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import INT32_MAX, PerAxis, checked_dimension, per_axis
from .._core.cells import floor_to_int32
from .._core.kernel_maps import KernelMapCache
from .._core.maps import CoordinateMap
from .._runtime.checks import require_tensor
from .._runtime.storage import require_format
from .._runtime.watchers import constant, eager, outside_tools
from .enums import CoordinateMapType, GPUMemoryAllocatorType, MinkowskiAlgorithm, RegionType, SparseTensorOperationMode
from .kernel import KernelGenerator, offsets_of
from .keys import CoordinateMapKey
from .warning import warn_caller

_FORMAT = 1
_floor_to_int32 = outside_tools(floor_to_int32)


def as_coordinates(coordinates: Tensor) -> Tensor:
    """As an int32 constant. Another dtype is floored and cast, with a warning, and a value beyond int32 refused."""
    require_tensor(coordinates, "coordinates")
    coordinates = constant(coordinates, "coordinates")
    if coordinates.dtype == torch.int32:
        return coordinates
    floored = _floor_to_int32(coordinates, "coordinates")
    warn_caller(f"coordinates of {coordinates.dtype} are floored and cast to int32")
    return floored


class CoordinateManager:
    """Holds maps: fixed, ordered int32 ``[N, 1 + D]`` lists of distinct coordinates, with the batch index first.

    Each map, and each neighbour table between two of them, is built once and lives as long as the manager. The other
    arguments are hints that change nothing. A copy or a pickle has the maps, and builds tables again as it needs them.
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
        self._maps: dict[CoordinateMapKey, CoordinateMap] = {}
        self._ids: set[str] = set()
        self._origins: dict[tuple[torch.device, tuple[int, ...]], CoordinateMapKey] = {}
        self._kernel_maps = KernelMapCache()
        self._routes: dict[Any, Any] = {}  # for the layers: from an input's key and a kernel to where they lead

    @eager
    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Makes a map of the distinct rows, in order of first appearance. It gets `string_id` if that is free at this
        stride, and otherwise a fresh id. Returns `(key, (unique_index, inverse_mapping))`."""
        wanted = CoordinateMapKey(per_axis(tensor_stride, self.D, "tensor_stride", least=0), string_id)
        key, unique_index, inverse = self._insert(as_coordinates(coordinates), wanted._stride, string_id=string_id)
        if unique_index is None or inverse is None:
            unique_index = torch.arange(len(coordinates), device=coordinates.device)
            inverse = unique_index.clone()
        return key, (unique_index, inverse)

    def get_coordinates(self, key: CoordinateMapKey) -> Tensor:
        """A copy of the map's int32 rows."""
        return self._map(key).coordinates.clone()

    def size(self, key: CoordinateMapKey) -> int:
        """The number of the map's rows."""
        return self._map(key).rows

    @eager
    def stride(self, key: CoordinateMapKey, stride: PerAxis) -> CoordinateMapKey:
        """The key with `stride` times the tensor stride, and the same id. Unless the manager has that map already, it
        is made from the rows rounded down to the new tensor stride."""
        return self._strided(key, per_axis(stride, self.D, "stride"))

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The inserted batch indices that the map descends from, and the rows of each index from 0 to the largest."""
        found = self._map(key)
        return found.batch_indices.clone(), found.samples.copies()

    @outside_tools
    def stride_map(self, in_key: CoordinateMapKey, strided_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """int64: the rows of the first map that have a cell in the second, and those cells."""
        cells = self._map(strided_key).find(self._map(in_key).coordinates, to_cells=True)
        rows = (cells >= 0).nonzero()[:, 0]
        return rows, cells[rows].long()

    @eager
    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that joins any rows, int32 `[2, n]`: the input rows, and the output rows that they reach."""
        kernel = KernelGenerator(
            kernel_size, stride, dilation, region_type=region_type, region_offsets=region_offset, dimension=self.D
        )
        return self._pairs(in_key, out_key, kernel, is_transpose, is_pool)

    get_kernel_map = kernel_map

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
        return {tap: part for tap, part in enumerate(pairs.split(counts, dim=1)) if counts[tap]}

    def __repr__(self) -> str:
        maps = "".join(f"\n  {key}: {each.rows} rows" for key, each in self._maps.items())
        return f"CoordinateManager(D={self.D}{maps})"

    def _map(self, key: CoordinateMapKey) -> CoordinateMap:
        if not isinstance(key, CoordinateMapKey):
            raise TypeError(f"the key is a {type(key).__name__}, expected a CoordinateMapKey")
        found = self._maps.get(key)
        if found is None:
            raise ValueError(f"this coordinate manager has no map with the key {key}")
        return found

    def _add(self, new: CoordinateMap, string_id: str | None) -> CoordinateMapKey:
        """Keeps a map under `string_id` or, if that is None or taken at its stride, under an id that no map has."""
        key = None if string_id is None else CoordinateMapKey._of(new.stride, string_id)
        number = len(self._ids)
        # setdefault looks and stores in one step, so two threads cannot both take a key.
        while key is None or self._maps.setdefault(key, new) is not new:
            while f"map{number}" in self._ids:
                number += 1
            key, number = CoordinateMapKey._of(new.stride, f"map{number}"), number + 1
        self._ids.add(key._id)
        return key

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
        parent = self._map(key)
        if max(stride) == 1:
            return key
        strided = CoordinateMapKey._of(coarser(key._stride, stride), key._id)
        if strided not in self._maps:
            self._maps.setdefault(strided, parent.strided(strided._stride))  # another thread may have been first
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
        raise ValueError(f"the tensor stride would be {list(product)}, expected at most {INT32_MAX}")
    return product


def finer(tensor_stride: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    if any(each % factor for each, factor in zip(tensor_stride, stride, strict=True)):
        raise ValueError(
            f"the tensor stride is {list(tensor_stride)}, expected a multiple of the layer's stride, {list(stride)}"
        )
    return tuple(each // factor for each, factor in zip(tensor_stride, stride, strict=True))


_operation_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_global_manager: CoordinateManager | None = None


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """Whether a tensor built without a manager gets a new one, or the global one."""
    return _operation_mode


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Chooses whether a tensor built without a manager gets a new one, or the global one. That one keeps every map
    until `clear_global_coordinate_manager` is called."""
    global _operation_mode
    _operation_mode = SparseTensorOperationMode(operation_mode)


def global_coordinate_manager() -> CoordinateManager | None:
    """The manager that tensors share under `SHARE_COORDINATE_MANAGER`, or None before its first use."""
    return _global_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    """Chooses the manager that tensors share under `SHARE_COORDINATE_MANAGER`."""
    global _global_manager
    if coordinate_manager is not None and not isinstance(coordinate_manager, CoordinateManager):
        raise TypeError(f"coordinate_manager is a {type(coordinate_manager).__name__}, expected a CoordinateManager")
    _global_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Lets go of the global manager and its maps. The next tensor that needs one makes another."""
    set_global_coordinate_manager(None)


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """Checks the hint and changes nothing: all memory comes from torch's allocator."""
    GPUMemoryAllocatorType(backend)

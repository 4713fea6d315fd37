"""Coordinate maps: fixed lists of distinct coordinates, and searches of them. ``csrc/bricks.h`` describes the index."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._runtime.watchers import is_capturing, outside_tools
from . import map_ops

_Result = TypeVar("_Result")


def cached(cache: dict[Any, Any], name: Any, build: Callable[[], _Result]) -> _Result:
    """What `cache` has under this name, after building it if need be."""
    return cache[name] if name in cache else _fill(cache, name, build)


@outside_tools
def _fill(cache: dict[Any, Any], name: Any, build: Callable[[], _Result]) -> _Result:
    return keep(cache, name, build())


def keep(cache: dict[Any, Any], name: Any, built: _Result) -> _Result:
    """Puts what was just built in a cache, if it may be kept. Of two threads, both get the first one's."""
    return built if is_capturing() else cache.setdefault(name, built)


def keeper(owner: _Result) -> _Result:
    """For an object that is about to build and keep something: itself or, if nothing may be kept, a copy."""
    return copy.copy(owner) if is_capturing() else owner


class Samples(NamedTuple):
    """The int64 rows in order of their batch index, and how many each index has, from 0 up, and where they start."""

    rows: Tensor
    sizes: list[int]
    starts: list[int]

    @classmethod
    def of(cls, batch: Tensor, count: int = 0) -> Samples:
        """From each row's batch index, with at least `count` samples."""
        sizes = batch.bincount(minlength=count).tolist()
        return cls(batch.argsort(stable=True), sizes, list(itertools.accumulate(sizes, initial=0))[:-1])

    def copies(self) -> list[Tensor]:
        """Each sample's rows, for a user to keep or change."""
        return self.split(self.rows.clone())

    def split(self, ordered: Tensor) -> list[Tensor]:
        """Nobody else holds `ordered`, so its pieces may pass for tensors of their own and be written in place."""
        return list(ordered.unsafe_split_with_sizes(self.sizes)) if self.sizes else []


class Index(NamedTuple):
    slots: Tensor
    bricks: Tensor
    order: Tensor | None


class CoordinateMap:
    """`ancestors` are the inserted maps that this one descends from: none, if it was inserted itself. They are always
    older maps, so there is no cycle. Without an `index`, one is built for the first search.

    `inserted`, `strided`, `expanded` and `neighbours_of` make what their callers keep, so those must be
    `outside_tools`. A layer's first call uses several of them, and steps outside only once.
    """

    def __init__(
        self,
        coordinates: Tensor,
        stride: tuple[int, ...],
        parents: Iterable[CoordinateMap] = (),
        index: Index | None = None,
    ) -> None:
        self.coordinates, self.stride, self.rows = coordinates, stride, coordinates.shape[0]
        self.ancestors: tuple[CoordinateMap, ...] = ()
        for parent in parents:
            self.ancestors = tuple(dict.fromkeys(self.ancestors + (parent.ancestors or (parent,))))
        self.cache: dict[Any, Any] = {}
        self._index = index
        self._halvings: list[int] = []  # the sizes of coarser maps, if a finer one has counted them
        self._batch_indices: Tensor | None = None
        self._samples: Samples | None = None

    @classmethod
    def inserted(
        cls, coordinates: Tensor, stride: tuple[int, ...], parents: Iterable[CoordinateMap], any_batch: bool = False
    ) -> tuple[CoordinateMap, Tensor | None, Tensor | None]:
        """The map of the distinct rows and, if any repeats, their `distinct_rows`. `any_batch` allows negative
        batch indices, in a map that nothing will be derived from."""
        distinct, slots, bricks, order, unique_index, inverse = map_ops.insert_coordinates(
            coordinates, stride, any_batch
        )
        return cls(distinct, stride, parents, Index(slots, bricks, order)), unique_index, inverse

    def strided(self, stride: tuple[int, ...]) -> CoordinateMap:
        """The map of the rows rounded down to multiples of `stride`."""
        sizes: list[int] = []
        if self._index and stride == (2 * self.stride[0],) * len(stride):
            sizes = self._halvings or map_ops.count_halvings(self._index.bricks, self.stride)
        if self._index and sizes:
            coordinates, slots, bricks = map_ops.halve_coordinates(self._index.bricks, self.stride, *sizes[:2])
        else:
            coordinates, slots, bricks = map_ops.stride_coordinates(self.coordinates, stride)
        coarse = CoordinateMap(coordinates, stride, (self,), Index(slots, bricks, None))
        coarse._halvings = sizes[2:]
        return coarse

    def expanded(self, stride: tuple[int, ...], offsets: Sequence[int], on_grid: bool) -> CoordinateMap:
        """The map of every row plus every offset or, if `on_grid`, of the sums that are multiples of `stride`."""
        coordinates, slots, bricks = map_ops.expand_coordinates(self.coordinates, stride, offsets, on_grid)
        return CoordinateMap(coordinates, stride, (self,), Index(slots, bricks, None))

    @property
    def order(self) -> Tensor | None:
        """The rows in spatial order, as int32, or None if they are in it already."""
        return (self._index or self._build_index()).order

    def find(self, queries: Tensor, to_cells: bool = False) -> Tensor:
        """The int32 row equal to each query, or -1. `to_cells` first rounds the queries down to this map's stride."""
        return map_ops.find_rows(*(self._index or self._build_index()), self.stride, queries, to_cells)

    def neighbours_of(self, centres: CoordinateMap, offsets: Sequence[int]) -> Tensor:
        """int32 [taps, centres]: this map's row at each offset from each of the centres, in their `order`, or -1."""
        index, order = self._index or self._build_index(), (centres._index or centres._build_index()).order
        return map_ops.find_neighbours(*index, self.stride, centres.coordinates, order, offsets)

    @property
    def batch_indices(self) -> Tensor:
        """Those of the inserted coordinates that this map descends from: int32, ascending."""
        return self._find_batch_indices() if self._batch_indices is None else self._batch_indices

    @property
    def samples(self) -> Samples:
        """The rows of each batch index, from 0 to the largest of `batch_indices`."""
        return self._find_samples() if self._samples is None else self._samples

    @outside_tools
    def _build_index(self) -> Index:
        _, slots, bricks, order, repeats, _ = map_ops.insert_coordinates(self.coordinates, self.stride, False)
        if repeats is not None:
            raise ValueError("a coordinate map has repeated rows, so its manager was changed or badly saved")
        self._index = Index(slots, bricks, order)
        return self._index

    @outside_tools
    def _find_batch_indices(self) -> Tensor:
        if len(self.ancestors) == 1:
            self._batch_indices = self.ancestors[0].batch_indices
        elif self.ancestors:
            self._batch_indices = torch.cat([ancestor.batch_indices for ancestor in self.ancestors]).unique()
        else:
            self._batch_indices = self.coordinates[:, 0].unique()
        return self._batch_indices

    @outside_tools
    def _find_samples(self) -> Samples:
        count = int(self.batch_indices[-1]) + 1 if len(self.batch_indices) else 0
        self._samples = Samples.of(self.coordinates[:, 0], count)
        return self._samples

"""Coordinate maps: fixed lists of distinct coordinates, and searches of them. ``csrc/bricks.h`` describes the index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import _native
from ._eager import eager

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def lasting(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a function that makes tensors for a manager to keep. A later training step may save them for backward,
    so they must not be inference tensors."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False):
            return function(*args, **kwargs)

    return call


@eager
def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For an int32 matrix: the first of each distinct row, ascending, and each row's number among those. int64."""
    return _native.distinct_rows(rows)


class Index(NamedTuple):
    slots: Tensor
    bricks: Tensor
    order: Tensor | None


class CoordinateMap:
    """`ancestors` are the inserted maps that this one descends from: none, if it was inserted itself. They are always
    older maps, so there is no cycle. Without an `index`, one is built for the first search."""

    def __init__(
        self,
        coordinates: Tensor,
        stride: tuple[int, ...],
        parents: Iterable[CoordinateMap] = (),
        index: Index | None = None,
    ) -> None:
        self.coordinates, self.stride, self.rows = coordinates, stride, coordinates.shape[0]
        self.ancestors: tuple[CoordinateMap, ...] = tuple(
            {ancestor: None for parent in parents for ancestor in parent.ancestors or (parent,)}
        )
        self.cache: dict[Any, Any] = {}
        self._index = index
        self._batch_indices: Tensor | None = None
        self._sample_rows: list[Tensor] | None = None

    @classmethod
    @lasting
    def inserted(
        cls, coordinates: Tensor, stride: tuple[int, ...], parents: Iterable[CoordinateMap]
    ) -> tuple[CoordinateMap, Tensor | None, Tensor | None]:
        """The map of the distinct rows and, if any repeats, their `distinct_rows`."""
        distinct, slots, bricks, order, unique_index, inverse = _native.insert_coordinates(coordinates, stride)
        return cls(distinct, stride, parents, Index(slots, bricks, order)), unique_index, inverse

    @lasting
    def strided(self, stride: tuple[int, ...]) -> CoordinateMap:
        """The map of the rows rounded down to multiples of `stride`."""
        coordinates, slots, bricks = _native.stride_coordinates(self.coordinates, stride)
        return CoordinateMap(coordinates, stride, (self,), Index(slots, bricks, None))

    @lasting
    def expanded(self, stride: tuple[int, ...], offsets: Sequence[int], on_grid: bool) -> CoordinateMap:
        """The map of every row plus every offset or, if `on_grid`, of the sums that are multiples of `stride`."""
        coordinates, slots, bricks = _native.expand_coordinates(self.coordinates, stride, offsets, on_grid)
        return CoordinateMap(coordinates, stride, (self,), Index(slots, bricks, None))

    @property
    def order(self) -> Tensor | None:
        """The rows in spatial order, as int32, or None if they are in it already."""
        return self._indexed().order

    @eager
    @lasting
    def find(self, queries: Tensor, to_cells: bool = False) -> Tensor:
        """The int32 row equal to each query, or -1. `to_cells` first rounds the queries down to this map's stride."""
        return _native.find_rows(*self._indexed(), self.stride, queries, to_cells)

    @lasting
    def neighbours_of(self, centres: CoordinateMap, offsets: Sequence[int]) -> Tensor:
        """int32 [taps, centres]: this map's row at each offset from each of the centres, in their `order`, or -1."""
        return _native.find_neighbours(*self._indexed(), self.stride, centres.coordinates, centres.order, offsets)

    @property
    def batch_indices(self) -> Tensor:
        """Those of the inserted coordinates that this map descends from: int32, ascending."""
        return self._find_batch_indices() if self._batch_indices is None else self._batch_indices

    @property
    def sample_rows(self) -> list[Tensor]:
        """The int64 rows of each batch index, from 0 to the largest of `batch_indices`."""
        return self._find_sample_rows() if self._sample_rows is None else self._sample_rows

    def _indexed(self) -> Index:
        return self._index or self._build_index()

    @eager
    @lasting
    def _build_index(self) -> Index:
        _, slots, bricks, order, repeats, _ = _native.insert_coordinates(self.coordinates, self.stride)
        if repeats is not None:
            raise ValueError("a coordinate map has repeated rows, so its manager was changed or badly saved")
        self._index = Index(slots, bricks, order)
        return self._index

    @eager
    @lasting
    def _find_batch_indices(self) -> Tensor:
        if len(self.ancestors) == 1:
            self._batch_indices = self.ancestors[0].batch_indices
        elif self.ancestors:
            self._batch_indices = torch.cat([ancestor.batch_indices for ancestor in self.ancestors]).unique()
        else:
            self._batch_indices = self.coordinates[:, 0].unique()
        return self._batch_indices

    @eager
    @lasting
    def _find_sample_rows(self) -> list[Tensor]:
        count = int(self.batch_indices[-1]) + 1 if len(self.batch_indices) else 0
        batch, rows = self.coordinates[:, 0].contiguous().sort(stable=True)
        starts = torch.searchsorted(batch, torch.arange(1, max(count, 1), dtype=batch.dtype, device=batch.device))
        self._sample_rows = list(rows.tensor_split(starts.tolist()))[:count]
        return self._sample_rows

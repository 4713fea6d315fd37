"""Kernel maps: which rows of one coordinate map a kernel covers from each row of another."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.watchers import outside_tools
from ..engine.table import NeighbourTable, table_of
from .groups import Groups
from .maps import CoordinateMap
from .offsets import Offsets
from .pooling_ops import PoolingTable


class KernelMap:
    """A kernel that sits on each row of `coarse` and covers rows of `fine`. An ordinary layer goes from `fine` to
    `coarse`, and a transposed one back, so the two share a kernel map. Each form is built when first asked for."""

    __slots__ = ("_back", "_cells", "_counts", "_neighbours", "_offsets", "_tables", "coarse", "fine")

    def __init__(self, fine: CoordinateMap, coarse: CoordinateMap, offsets: Offsets | None) -> None:
        """Without `offsets`, it has only `cells`."""
        self.fine, self.coarse, self._offsets = fine, coarse, offsets
        self._neighbours: Tensor | None = None
        self._tables: tuple[NeighbourTable, NeighbourTable] | None = None
        self._back: Tensor | None = None
        self._counts: Tensor | None = None
        self._cells: Groups | None = None

    def table(self, transposed: bool = False) -> NeighbourTable:
        """For the convolution engine."""
        return (self._tables or self._make_tables())[transposed]

    def ahead(self, mean: bool = False) -> PoolingTable:
        """For a channel-wise op from `fine` to `coarse`."""
        if mean and self._counts is None:
            self._counts = self._count_neighbours()
        return PoolingTable(self._entries(), self.coarse.order, self._counts if mean else None)

    def back(self) -> PoolingTable:
        """For a channel-wise op from `coarse` to `fine`."""
        if self._back is None:
            opposite = self._taps().opposite
            self._back = self._entries() if self._is_mirrored() else self.coarse.neighbours_of(self.fine, opposite)
        return PoolingTable(self._back, self.fine.order)

    def cells(self) -> Groups:
        """The rows of `fine`, grouped by the row of `coarse` that each rounds down to."""
        if self._cells is None:
            self._cells = self._find_cells()
        return self._cells

    def _taps(self) -> Offsets:
        assert self._offsets is not None
        return self._offsets

    def _is_mirrored(self) -> bool:
        """Whether the table is its own way back."""
        return self.fine is self.coarse and self._taps().symmetric

    def _entries(self) -> Tensor:
        if self._neighbours is None:
            self._neighbours = self.fine.neighbours_of(self.coarse, self._taps().flat)
        return self._neighbours

    @outside_tools
    def _make_tables(self) -> tuple[NeighbourTable, NeighbourTable]:
        fine, order = self.fine, self.coarse.order
        table = table_of(self._entries(), fine.rows, order, input_order=fine.order, mirrored=self._is_mirrored())
        self._tables = table, table.reversed()
        return self._tables

    @outside_tools
    def _find_cells(self) -> Groups:
        return Groups(self.coarse.find(self.fine.coordinates, to_cells=True), self.coarse.rows)

    @outside_tools
    def _count_neighbours(self) -> Tensor:
        counts, order = (self._entries() >= 0).sum(0, dtype=torch.int32), self.coarse.order
        return counts if order is None else torch.empty_like(counts).index_copy_(0, order.long(), counts)


class KernelMapCache(dict[tuple[CoordinateMap, CoordinateMap, Offsets | None], KernelMap]):
    """A kernel map for each (fine, coarse, offsets), made on first need. The coordinate maps do not refer to it, so
    reference counting frees them all."""

    def __missing__(self, key: tuple[CoordinateMap, CoordinateMap, Offsets | None]) -> KernelMap:
        return self.setdefault(key, KernelMap(*key))

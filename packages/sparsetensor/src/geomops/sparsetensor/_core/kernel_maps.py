"""Kernel maps: which rows of one coordinate map a kernel covers from each row of another."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .._runtime.watchers import outside_tools
from ..engine.table import NeighbourTable, passing_table, table_of
from .groups import Groups
from .maps import CoordinateMap, keeper
from .offsets import Offsets
from .pooling_ops import PoolingTable

# A kernel of more taps than this starts a network, and is alone on its table. With so many entries, that table would
# add several percent to a training step's memory, and making it twice adds less than 1% to its time.
_MANY_TAPS, _MANY_ENTRIES = 64, 1 << 24
_find_neighbours = outside_tools(CoordinateMap.neighbours_of)


class KernelMap:
    """A kernel that sits on each row of `coarse` and covers rows of `fine`. An ordinary layer goes from `fine` to
    `coarse`, and a transposed one back, so the two share a kernel map. Each form is built when first asked for."""

    __slots__ = ("_back", "_cells", "_counts", "_is_mirrored", "_neighbours", "_offsets", "_table", "coarse", "fine")

    def __init__(self, fine: CoordinateMap, coarse: CoordinateMap, offsets: Offsets | None) -> None:
        """Without `offsets`, it has only `cells` and `pairs`."""
        self.fine, self.coarse, self._offsets = fine, coarse, offsets
        self._is_mirrored = fine is coarse and offsets is not None and offsets.symmetric  # its own way back
        self._neighbours: Tensor | None = None
        self._table: NeighbourTable | None = None
        self._back: Tensor | None = None
        self._counts: Tensor | None = None
        self._cells: Groups | None = None

    def table(self, transposed: bool = False) -> NeighbourTable:
        """For the convolution engine. Call it `outside_tools`."""
        table = self._table or keeper(self)._make_table()
        return table.reversed() if transposed else table

    def ahead(self, mean: bool = False) -> PoolingTable:
        """For a channel-wise op from `fine` to `coarse`."""
        is_ready = self._neighbours is not None and not (mean and self._counts is None)
        own = self if is_ready else keeper(self)._find_ahead(mean)
        return PoolingTable(own._neighbours, self.coarse.order, own._counts if mean else None)

    def back(self) -> PoolingTable:
        """For a channel-wise op from `coarse` to `fine`."""
        return PoolingTable(keeper(self)._find_back() if self._back is None else self._back, self.fine.order)

    def cells(self) -> Groups:
        """The rows of `fine`, grouped by the row of `coarse` that each rounds down to."""
        return self._cells or keeper(self)._find_cells()

    @outside_tools
    def pairs(self, transposed: bool) -> dict[int, Tensor]:
        """For each tap that joins any rows, int32 ``[2, n]``: input rows and output rows. Cells count as tap 0."""
        if self._offsets is None:
            cells = self.cells().index
            fine_rows = (cells >= 0).nonzero()[:, 0]
            coarse_rows, counts = cells[fine_rows].long(), [len(fine_rows)]
        else:
            neighbours, order = self._entries(), self.coarse.order
            taps, columns = (neighbours >= 0).nonzero(as_tuple=True)
            fine_rows, counts = neighbours[taps, columns], (neighbours >= 0).sum(1).tolist()
            coarse_rows = columns if order is None else order[columns]
        pairs = torch.stack([coarse_rows, fine_rows] if transposed else [fine_rows, coarse_rows]).int()
        # Contiguous, since projects hand them to kernels of their own.
        return {tap: part.contiguous() for tap, part in enumerate(pairs.split(counts, dim=1)) if counts[tap]}

    def _make_table(self) -> NeighbourTable:
        assert self._offsets is not None
        fine, order, offsets = self.fine, self.coarse.order, self._offsets.flat
        taps = len(offsets) // len(fine.stride)
        if self._is_mirrored and self._neighbours is None and taps > _MANY_TAPS and taps * fine.rows > _MANY_ENTRIES:
            build = partial(_find_neighbours, fine, fine, offsets)
            self._table = passing_table(build, taps, fine.rows, order, fine.coordinates.device)
        else:
            input_order = order if fine is self.coarse else fine.order
            self._table = table_of(
                self._entries(), fine.rows, order, input_order=input_order, mirrored=self._is_mirrored, ordinary=True
            )
        return self._table

    def _entries(self) -> Tensor:
        if self._neighbours is None:
            assert self._offsets is not None
            self._neighbours = self.fine.neighbours_of(self.coarse, self._offsets.flat)
        return self._neighbours

    @outside_tools
    def _find_ahead(self, with_counts: bool) -> KernelMap:
        neighbours, order = self._entries(), self.coarse.order
        if with_counts:
            counts = (neighbours >= 0).sum(0, dtype=torch.int32)
            self._counts = counts if order is None else torch.empty_like(counts).index_copy_(0, order.long(), counts)
        return self

    @outside_tools
    def _find_back(self) -> Tensor:
        assert self._offsets is not None
        opposite = self._offsets.opposite
        self._back = self._entries() if self._is_mirrored else self.coarse.neighbours_of(self.fine, opposite)
        return self._back

    @outside_tools
    def _find_cells(self) -> Groups:
        self._cells = Groups(self.coarse.find(self.fine.coordinates, to_cells=True), self.coarse.rows)
        return self._cells


class KernelMapCache(dict[tuple[CoordinateMap, CoordinateMap, str | None], KernelMap]):
    """The coordinate maps do not refer to it, so reference counting frees them all."""

    def between(self, fine: CoordinateMap, coarse: CoordinateMap, offsets: Offsets | None) -> KernelMap:
        """The kernel map of these three, which is made on first need."""
        name = fine, coarse, None if offsets is None else offsets.name
        return self.get(name) or self.setdefault(name, KernelMap(fine, coarse, offsets))

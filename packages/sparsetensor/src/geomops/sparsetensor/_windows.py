"""Which rows of one map a kernel covers from each row of another. A manager keeps one `Window` for each case."""

from __future__ import annotations

import torch
from torch import Tensor

from ._engine import NeighbourTable, table_of
from ._groups import Groups
from ._kernels import Offsets, Region, offsets_of
from ._maps import CoordinateMap, lasting
from ._window_ops import Direction


class Window:
    """A kernel that sits on each row of `coarse` and covers rows of `fine`. An ordinary layer goes from `fine` to
    `coarse`, and a transposed one back, so the two share a window. Each form of it is built when first asked for."""

    __slots__ = ("_back", "_cells", "_counts", "_neighbours", "_region", "_table", "coarse", "fine")

    def __init__(self, fine: CoordinateMap, coarse: CoordinateMap, region: Region) -> None:
        self.fine, self.coarse, self._region = fine, coarse, region
        self._neighbours: Tensor | None = None
        self._table: NeighbourTable | None = None
        self._back: Tensor | None = None
        self._counts: Tensor | None = None
        self._cells: Groups | None = None

    def table(self) -> NeighbourTable:
        """For the convolution engine."""
        if self._table is None:
            self._table = table_of(
                self._entries(),
                self.fine.rows,
                self.coarse.order,
                input_order=self.fine.order,
                mirrored=self._is_mirrored(),
            )
        return self._table

    def ahead(self, mean: bool = False) -> Direction:
        """For a channel-wise op from `fine` to `coarse`."""
        if mean and self._counts is None:
            self._counts = self._count_neighbours()
        return Direction(self._entries(), self.coarse.order, self._counts if mean else None)

    def back(self) -> Direction:
        """For a channel-wise op from `coarse` to `fine`."""
        if self._back is None:
            opposite = self._offsets().opposite
            self._back = self._entries() if self._is_mirrored() else self.coarse.neighbours_of(self.fine, opposite)
        return Direction(self._back, self.fine.order)

    def cells(self) -> Groups:
        """The rows of `fine`, grouped by the row of `coarse` that each rounds down to."""
        if self._cells is None:
            self._cells = Groups(self.coarse.find(self.fine.coordinates, to_cells=True), self.coarse.rows)
        return self._cells

    def _offsets(self) -> Offsets:
        return offsets_of(self._region, self.fine.stride)

    def _is_mirrored(self) -> bool:
        """Whether the table is its own way back."""
        return self.fine is self.coarse and self._offsets().symmetric

    def _entries(self) -> Tensor:
        if self._neighbours is None:
            self._neighbours = self.fine.neighbours_of(self.coarse, self._offsets().flat)
        return self._neighbours

    @lasting
    def _count_neighbours(self) -> Tensor:
        counts, order = (self._entries() >= 0).sum(0, dtype=torch.int32), self.coarse.order
        return counts if order is None else torch.empty_like(counts).index_copy_(0, order.long(), counts)

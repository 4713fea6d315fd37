"""Rows on a bounded grid, which may repeat, and the tables of the kernels that sit on them or slide over them.

Tables know only distinct sites. Where rows repeat, the first row of a site stands for it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.watchers import outside_tools
from ..engine.table import NeighbourTable, table_of
from ..engine.table_ops import reverse_table
from . import map_ops
from .convolution import Convolution, convolve
from .groups import Groups
from .maps import CoordinateMap, keep, keeper
from .offsets import centred_box, require_taps
from .pooling_ops import PoolingTable

Sizes = tuple[int, ...]


class Window(NamedTuple):
    """A sliding kernel. `slide_window` in ``csrc/grids.h`` gives its rule."""

    size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool = False


class Sites:
    """Fixed int32 `indices`, ``[rows, 1 + axes]``, which nobody may write to. Without a `coordinate_map` of their
    distinct rows, they are distinct and ascending. Sites refer only to newer ones, so there is no cycle."""

    __slots__ = ("__weakref__", "_map", "_slides", "_tables", "indices", "merge", "spread")

    def __init__(self, indices: Tensor, coordinate_map: CoordinateMap | None = None) -> None:
        self.indices, self._map = indices, coordinate_map
        # If rows repeat: what gathers each site's first row, and what gathers each row's site.
        self.merge: Groups | None = None
        self.spread: Groups | None = None
        self._tables: dict[tuple[Sizes, Sizes], NeighbourTable] = {}
        self._slides: dict[tuple[Window, Sizes], Slide] = {}

    @classmethod
    @outside_tools
    def inserted(cls, indices: Tensor) -> Sites:
        """Of a copy of any rows."""
        distinct, firsts, site_of_row = CoordinateMap.inserted(indices, (1,) * (indices.shape[1] - 1), (), True)
        if firsts is None or site_of_row is None:
            return cls(distinct.coordinates, distinct)
        sites = cls(indices.clone(), distinct)
        sites.merge, sites.spread = Groups(firsts, len(indices)), Groups(site_of_row, distinct.rows)
        return sites

    @classmethod
    @outside_tools
    def union(cls, lists: list[Tensor]) -> tuple[Sites, Groups]:
        """The distinct rows of these lists, and the site of each of their rows in turn."""
        rows = torch.cat(lists)
        firsts, distinct_of_row = map_ops.distinct_rows(rows)
        distinct, order = rows[firsts], torch.arange(len(firsts), device=rows.device)
        for column in reversed(distinct.unbind(1)):
            order = order[column[order].argsort(stable=True)]
        return cls(distinct[order].contiguous()), Groups(order.argsort()[distinct_of_row], len(order))

    @outside_tools
    def equal(self, indices: Tensor) -> bool:
        """It waits for the device."""
        own = self.indices
        return indices.device == own.device and indices.dtype is own.dtype and torch.equal(indices, own)

    def centred(self, size: Sizes, dilation: Sizes) -> NeighbourTable:
        """The table of a kernel of odd sizes that sits on each site. If rows repeat, it leaves out the middle tap."""
        return self._tables.get((size, dilation)) or self._make_centred(size, dilation)

    def slide(self, window: Window, shape: Sizes) -> Slide:
        """A window over the sites, onto a grid whose `shape` starts with the batch size."""
        return self._slides.get((window, shape)) or self._make_slide(window, shape)

    @outside_tools
    def _make_centred(self, size: Sizes, dilation: Sizes) -> NeighbourTable:
        distinct = self._map
        if distinct is None:
            require_taps(math.prod(size), size)
            neighbours, order = map_ops.search_neighbours(self.indices, size, dilation), None
        else:
            neighbours, order = distinct.neighbours_of(distinct, centred_box(size, dilation).flat), distinct.order
        if self.merge is not None:
            neighbours[len(neighbours) // 2] = -1
        table = table_of(neighbours, neighbours.shape[1], order, input_order=order, mirrored=True)
        return keep(self._tables, (size, dilation), table)

    @outside_tools
    def _make_slide(self, window: Window, shape: Sizes) -> Slide:
        require_taps(math.prod(window.size), window.size)
        inputs, order = (self.indices, None) if self._map is None else (self._map.coordinates, self._map.order)
        outputs, neighbours = map_ops.slide_window(inputs, shape, *window)
        return self._slides.setdefault((window, shape), Slide(Sites(outputs), neighbours, inputs.shape[0], order))


class Slide:
    """The `outputs` of a window, and the `table` that leads to them. For pooling it reads like a `KernelMap`."""

    __slots__ = ("_back", "_counts", "_input_order", "_neighbours", "outputs", "table")

    def __init__(self, outputs: Sites, neighbours: Tensor, inputs: int, input_order: Tensor | None) -> None:
        self.outputs, self.table = outputs, table_of(neighbours, inputs, input_order=input_order)
        self._neighbours, self._input_order = neighbours, input_order
        self._back: Tensor | None = None
        self._counts: Tensor | None = None

    def ahead(self, mean: bool = False) -> PoolingTable:
        counts = keeper(self)._count_neighbours() if mean and self._counts is None else self._counts
        return PoolingTable(self._neighbours, None, counts if mean else None)

    def back(self) -> PoolingTable:
        return PoolingTable(keeper(self)._reverse() if self._back is None else self._back, self._input_order)

    @outside_tools
    def _count_neighbours(self) -> Tensor:
        self._counts = (self._neighbours >= 0).sum(0, dtype=torch.int32)
        return self._counts

    @outside_tools
    def _reverse(self) -> Tensor:
        self._back = reverse_table(self._neighbours, None, self.table.num_inputs, self._input_order).flip(0)
        return self._back


def convolve_rows(features: Tensor, layer: Convolution, merge: Groups | None, spread: Groups | None) -> Tensor:
    """`convolve`, with the `Sites.merge` of its inputs and the `Sites.spread` of its outputs. A layer with both has a
    `Sites.centred` table and weights with outputs first, and its middle tap reads each row itself."""
    sites = features if merge is None else merge.gather(features)
    if spread is None:
        return convolve(sites, layer)
    if merge is None:
        return spread.gather(convolve(sites, layer))
    taps = layer.weight.flatten(1, -2)
    own = nn.functional.linear(features, taps[:, taps.shape[1] // 2], layer.bias)
    return own + spread.gather(convolve(sites, layer._replace(bias=None)))

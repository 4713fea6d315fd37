"""The float coordinates of a field, and the cells that they lie in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.cells import cells_at, floor_to_int32
from .._core.groups import Groups
from .._core.maps import CoordinateMap, Samples, cached
from .._runtime.watchers import outside_tools
from .errors import BATCH_COLUMN_ADVICE, AssertedValueError
from .keys import CoordinateMapKey


class Points:
    """The coordinates of a field. `exact` has them as they were given, since float32 does not hold every int32."""

    @outside_tools
    def __init__(self, given: Tensor) -> None:
        self.exact = exact = given.detach().clone()
        self.rows = exact.shape[0]
        self.coordinates = exact if exact.dtype == torch.float64 else exact.float()
        self._unit_cells: Tensor | None = None
        self.cache: dict[Any, Any] = {}
        # The maps that the points have been put in, and whether each was made from them.
        self.maps: dict[CoordinateMapKey, bool] = {}

    @outside_tools
    def cells(self, stride: Sequence[int]) -> Tensor:
        if self._unit_cells is None:
            points = self.exact
            if points.is_floating_point():  # a batch index that is slightly off is still that sample's
                points = torch.cat([points[:, :1].round(), points[:, 1:]], 1)
            self._unit_cells = floor_to_int32(points, "coordinates")
        return cells_at(self._unit_cells, stride)

    @outside_tools
    def groups_in(self, sites: CoordinateMap) -> Groups:
        """The points, grouped by the row of a map that holds each, if any does."""
        return Groups(sites.find(self.cells(sites.stride)), sites.rows)

    @property
    def batch(self) -> Tensor:
        return cached(self.cache, "batch", lambda: self.cells(())[:, 0])

    @property
    def samples(self) -> Samples:
        return cached(self.cache, "samples", self._find_samples)

    def _find_samples(self) -> Samples:
        if self.rows and (least := int(self.batch.min())) < 0:
            raise AssertedValueError(f"a batch index is {least}, expected none below 0. {BATCH_COLUMN_ADVICE}")
        return Samples.of(self.batch)

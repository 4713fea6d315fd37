"""Local pooling.

A window holds the neighbours that are present, and an empty one gives 0. When `kernel_size == stride` on every axis,
the window is instead the cell of the inputs that round down to the output, whatever the dilation or region.
"""

from __future__ import annotations

from typing import ClassVar

from .._core.arguments import PerAxis
from .._core.pooling import Reduction, pool, unpool
from .._runtime.checks import FLOATING, require_dtype
from .._runtime.watchers import eager
from .construction import require_row_each
from .kernel import KernelGenerator
from .sliding import SlidingLayer, Target
from .tensor import SparseTensor


class _LocalPooling(SlidingLayer):
    _reduction: ClassVar[Reduction] = "sum"

    @eager
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Features ``[N, C]`` to ``[M, C]``. `coordinates` chooses the output's map: a key or a tensor of the input's
        manager, or int32 ``[M, 1 + D]`` rows to insert."""
        self._require_input(input)
        require_dtype(input._features, "features", FLOATING)
        features, (key, kernel_map) = input._features, self._route(input, coordinates)
        require_row_each(features, kernel_map.coarse if self.is_transpose else kernel_map.fine)
        if not self._has_taps():
            out = getattr(kernel_map.cells(), "gather" if self.is_transpose else self._reduction)(features)
        else:
            out = unpool(features, kernel_map) if self.is_transpose else pool(features, kernel_map, self._reduction)
        return SparseTensor._on(out, key, input._manager)

    def _has_taps(self) -> bool:
        return not self.kernel_generator._pools_cells()


class _Pooling(_LocalPooling):
    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)


class MinkowskiSumPooling(_Pooling):
    """The sum of the rows in each window."""


class MinkowskiAvgPooling(_Pooling):
    """The mean of the rows that are present in each window."""

    _reduction = "mean"


class MinkowskiMaxPooling(_Pooling):
    """The channel-wise maximum of the rows in each window. Its gradient goes to one winner."""

    _reduction = "max"


class MinkowskiPoolingTranspose(_LocalPooling):
    """Adds each row to every output in its window: a transposed convolution whose taps are the identity."""

    is_transpose = True

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, expand_coordinates, dimension)

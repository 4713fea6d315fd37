"""Local pooling.

A window holds the neighbours that are present, and an empty one gives 0. When `kernel_size == stride` on every axis,
the window is instead the cell of the inputs that round down to the output, whatever the dilation or region.
"""

from __future__ import annotations

from typing import ClassVar, Literal

import torch
from torch import Tensor

from ._construction import require_row_each
from ._eager import eager
from ._kernels import KernelGenerator
from ._keys import PerAxis
from ._runtime import FLOATING, require_dtype
from ._sliding import SlidingLayer, Target
from ._sparse_tensor import SparseTensor
from ._window_ops import Direction, window_max, window_sum
from ._windows import Window


class _LocalPooling(SlidingLayer):
    _reduction: ClassVar[Literal["sum", "mean", "max"]] = "sum"

    @eager
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Features ``[N, C]`` to ``[M, C]``. `coordinates` chooses the output's map: a key or a tensor of the input's
        manager, or int32 ``[M, 1 + D]`` rows to insert."""
        self._require_input(input)
        require_dtype(input._features, "features", FLOATING)
        key, window = self._route(input, coordinates)
        require_row_each(input._features, window.coarse if self.is_transpose else window.fine)
        pool = self._pool_cells if self.kernel_generator._pools_cells() else self._pool_taps
        return SparseTensor._on(pool(input._features, window), key, input._manager)

    def _pool_cells(self, features: Tensor, window: Window) -> Tensor:
        return getattr(window.cells(), "gather" if self.is_transpose else self._reduction)(features)

    def _pool_taps(self, features: Tensor, window: Window) -> Tensor:
        trains = features.requires_grad and torch.is_grad_enabled()
        if self.is_transpose:
            tables = *window.back(), *(window.ahead() if trains else Direction())
        else:
            tables = *window.ahead(mean=self._reduction == "mean"), *(window.back() if trains else Direction())
        if self._reduction == "max":
            return window_max(features, *tables)[0]
        return window_sum(features, None, None, *tables)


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

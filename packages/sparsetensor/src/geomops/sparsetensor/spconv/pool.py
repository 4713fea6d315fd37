"""Pooling over a sliding window, and over each sample."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._core.arguments import PerAxis
from .._core.groups import Groups
from .._core.pooling import Reduction, pool
from .._runtime.checks import FLOATING, require_dtype, require_same_device
from .._runtime.watchers import constant, eager, outside_tools
from .base import KernelLayer, SparseModule
from .constants import ConvAlgo
from .tensor import SparseConvTensor, checked_features

__all__ = [
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(KernelLayer):
    _NDIM: ClassVar[int]
    _HOW: ClassVar[Reduction]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(self._NDIM, indice_key, algo, record_voxel_count, name)
        self.kernel_size = self._sizes(kernel_size, "kernel_size")
        self.stride = self._sizes(kernel_size if stride is None else stride, "stride")
        self.padding, self.dilation = self._sizes(padding, "padding", 0), self._sizes(dilation, "dilation")
        self.subm = False

    @eager
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        features = checked_features(input, self.ndim)
        require_dtype(features, "features", FLOATING)
        output, entry = self._slide(input, self._window())
        merge = entry._sites.merge
        output._features = pool(features if merge is None else merge.gather(features), entry._slide, self._HOW)
        return output


@outside_tools
def _group_by_sample(indices: Tensor, batch_size: int) -> Groups:
    batch = indices[:, 0]
    return Groups(batch.where((batch >= 0) & (batch < batch_size), -1), batch_size)


def _samples(input: SparseConvTensor) -> Groups:
    features, indices = checked_features(input), input._indices.current
    require_dtype(indices, "indices", (torch.int32,))
    require_same_device(indices, "indices", features, "features")
    return _group_by_sample(constant(indices, "indices"), input._batch_size)


class SparseGlobalMaxPool(SparseModule):
    """The maximum of each sample's rows, as a plain ``[batch_size, C]`` tensor. An empty sample gives 0."""

    @eager
    def forward(self, input: SparseConvTensor) -> Tensor:
        return _samples(input).tied_max(input._features)


class SparseGlobalAvgPool(SparseModule):
    """The mean of each sample's rows, as a plain ``[batch_size, C]`` tensor. An empty sample gives 0."""

    @eager
    def forward(self, input: SparseConvTensor) -> Tensor:
        return _samples(input).mean(input._features)


class SparseMaxPool3d(_Pool):
    """The maximum of the rows in each window: ``[N, C]`` to ``[M, C]``, on the rows that `SparseConv3d` would give.

    Empty cells do not count. Every row that equals a maximum gets its whole gradient. `stride` is `kernel_size` unless
    given, and `SparseConvolution` describes the other arguments.
    """

    _NDIM = 3
    _HOW = "tied max"


class SparseMaxPool1d(_Pool):
    """`SparseMaxPool3d` on one axis."""

    _NDIM = 1
    _HOW = "tied max"


class SparseMaxPool2d(_Pool):
    """`SparseMaxPool3d` on two axes."""

    _NDIM = 2
    _HOW = "tied max"


class SparseMaxPool4d(_Pool):
    """`SparseMaxPool3d` on four axes."""

    _NDIM = 4
    _HOW = "tied max"


class SparseAvgPool3d(_Pool):
    """The mean of the rows in each window, not counting empty cells. The rest is as in `SparseMaxPool3d`."""

    _NDIM = 3
    _HOW = "mean"


class SparseAvgPool1d(_Pool):
    """`SparseAvgPool3d` on one axis."""

    _NDIM = 1
    _HOW = "mean"


class SparseAvgPool2d(_Pool):
    """`SparseAvgPool3d` on two axes."""

    _NDIM = 2
    _HOW = "mean"

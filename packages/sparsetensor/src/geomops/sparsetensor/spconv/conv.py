"""The four kinds of convolution, each for one to four axes."""

from __future__ import annotations

from typing import Any, ClassVar

from .._core.arguments import PerAxis
from .constants import ConvAlgo
from .convolution import SparseConvolution

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


class _SubMConv(SparseConvolution):
    _NDIM: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self._NDIM, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            *sizes,
            subm=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            large_kernel_fast_algo=large_kernel_fast_algo,
            name=name,
        )


class _SlidingConv(SparseConvolution):
    _NDIM: ClassVar[int]
    _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self._NDIM, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            *sizes,
            transposed=self._TRANSPOSED,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            large_kernel_fast_algo=large_kernel_fast_algo,
            name=name,
        )


class _InverseConv(SparseConvolution):
    _NDIM: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self._NDIM, in_channels, out_channels, kernel_size
        super().__init__(
            *sizes,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            large_kernel_fast_algo=large_kernel_fast_algo,
            name=name,
        )


class SubMConv3d(_SubMConv):
    """A submanifold convolution: ``[N, in]`` to ``[N, out]``, on the input's own rows and in their order.

    The kernel has odd sizes and is centred on each row, so `stride` and `padding` have no effect. A layer whose
    `indice_key` is in the input's dict trusts that the indices have not changed. Layers on the same indices share their
    table without a key, too. Rows that repeat a cell stay apart: each reads itself, and neighbours read the first.
    `SparseConvolution` describes the arguments.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor.spconv as sp
        >>> x = sp.SparseConvTensor(torch.ones(2, 4), torch.IntTensor([[0, 1, 2, 3], [0, 1, 2, 4]]), [8, 8, 8], 1)
        >>> sp.SubMConv3d(4, 16, 3)(x).features.shape
        torch.Size([2, 16])
    """

    _NDIM = 3


class SubMConv1d(_SubMConv):
    """`SubMConv3d` on one axis."""

    _NDIM = 1


class SubMConv2d(_SubMConv):
    """`SubMConv3d` on two axes."""

    _NDIM = 2


class SubMConv4d(_SubMConv):
    """`SubMConv3d` on four axes."""

    _NDIM = 4


class SparseConv3d(_SlidingConv):
    """``nn.Conv3d`` at the output cells whose window holds a row: ``[N, in]`` to ``[M, out]``.

    Output rows ascend by sample and then by each axis. Of rows that repeat a cell, the first is read.
    `SparseConvolution` describes the arguments.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor.spconv as sp
        >>> x = sp.SparseConvTensor(torch.ones(2, 4), torch.IntTensor([[0, 1, 2, 3], [0, 1, 2, 4]]), [8, 8, 8], 1)
        >>> y = sp.SparseConv3d(4, 16, 2, stride=2)(x)
        >>> y.indices.tolist(), y.spatial_shape
        ([[0, 0, 1, 1], [0, 0, 1, 2]], [4, 4, 4])
    """

    _NDIM = 3


class SparseConv1d(_SlidingConv):
    """`SparseConv3d` on one axis."""

    _NDIM = 1


class SparseConv2d(_SlidingConv):
    """`SparseConv3d` on two axes."""

    _NDIM = 2


class SparseConv4d(_SlidingConv):
    """`SparseConv3d` on four axes."""

    _NDIM = 4


class SparseConvTranspose3d(_SlidingConv):
    """``nn.ConvTranspose3d`` at the output cells that a row reaches: ``[N, in]`` to ``[M, out]``.

    An axis of size ``n`` becomes ``(n - 1) * stride - 2 * padding + kernel_size``, whatever the dilation. The rest is
    as in `SparseConv3d`.
    """

    _NDIM = 3
    _TRANSPOSED = True


class SparseConvTranspose1d(_SlidingConv):
    """`SparseConvTranspose3d` on one axis."""

    _NDIM = 1
    _TRANSPOSED = True


class SparseConvTranspose2d(_SlidingConv):
    """`SparseConvTranspose3d` on two axes."""

    _NDIM = 2
    _TRANSPOSED = True


class SparseConvTranspose4d(_SlidingConv):
    """`SparseConvTranspose3d` on four axes."""

    _NDIM = 4
    _TRANSPOSED = True


class SparseInverseConv3d(_InverseConv):
    """Goes back over the layer that has the same `indice_key`: ``[M, in]`` to ``[N, out]``, on that layer's input
    rows and in their order.

    It has that layer's kernel size, and takes its stride, padding and dilation. `SparseConvolution` describes the
    arguments.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor.spconv as sp
        >>> x = sp.SparseConvTensor(torch.ones(2, 4), torch.IntTensor([[0, 1, 2, 3], [0, 1, 2, 2]]), [8, 8, 8], 1)
        >>> y = sp.SparseConv3d(4, 16, 2, stride=2, indice_key="down")(x)
        >>> sp.SparseInverseConv3d(16, 4, 2, "down")(y).indices.tolist()
        [[0, 1, 2, 3], [0, 1, 2, 2]]
    """

    _NDIM = 3


class SparseInverseConv1d(_InverseConv):
    """`SparseInverseConv3d` on one axis."""

    _NDIM = 1


class SparseInverseConv2d(_InverseConv):
    """`SparseInverseConv3d` on two axes."""

    _NDIM = 2


class SparseInverseConv4d(_InverseConv):
    """`SparseInverseConv3d` on four axes."""

    _NDIM = 4

"""Local pooling.

A window holds the neighbours that are present, and an empty one gives 0. When `kernel_size == stride` on every axis,
the window is instead the cell of the inputs that round down to the output, whatever the dilation or region.
"""

from __future__ import annotations

from .._core.arguments import PerAxis
from .._core.kernel_maps import KernelMap, KernelMapCache
from .._core.maps import CoordinateMap
from .._core.pooling import Reduction, pool, unpool
from .._runtime.checks import FLOATING
from .._runtime.watchers import eager
from .construction import require_row_each
from .enums import PoolingMode
from .errors import AssertedValueError, require_dtype
from .kernel import KernelGenerator
from .left_out import keywords
from .sliding import SlidingLayer, Target
from .tensor import SparseTensor

_REDUCTIONS: dict[PoolingMode, Reduction] = {
    PoolingMode.LOCAL_SUM_POOLING: "sum",
    PoolingMode.LOCAL_AVG_POOLING: "mean",
    PoolingMode.LOCAL_MAX_POOLING: "max",
}


class MinkowskiPoolingBase(SlidingLayer):
    """The base of the local poolings: features ``[N, C]`` to ``[M, C]``.

    It has the arguments of `MinkowskiSumPooling`, and two more.

    Args:
        is_transpose: whether it acts as a `MinkowskiPoolingTranspose`, which always sums.
        pooling_mode: one of the three local modes.
    """

    pooling_mode = PoolingMode.LOCAL_AVG_POOLING

    @keywords()
    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        pooling_mode: PoolingMode = PoolingMode.LOCAL_AVG_POOLING,
        dimension: int | None = None,
    ) -> None:
        self.is_transpose, self.pooling_mode = bool(is_transpose), PoolingMode(pooling_mode)
        if self.pooling_mode not in _REDUCTIONS:
            raise AssertedValueError(f"pooling_mode is {self.pooling_mode.name}, expected one of local pooling")
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)

    @eager
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Features ``[N, C]`` to ``[M, C]``. `coordinates` chooses the output's map: a key or a tensor of the input's
        manager, or int32 ``[M, 1 + D]`` rows to insert."""
        self._require_input(input)
        require_dtype(input._features, "features", FLOATING)
        features, (key, kernel_map) = input._features, self._route(input, coordinates)
        require_row_each(features, kernel_map.coarse if self.is_transpose else kernel_map.fine)
        how = _REDUCTIONS[self.pooling_mode]
        if self.kernel_generator._pools_cells():
            out = getattr(kernel_map.cells(), "gather" if self.is_transpose else how)(features)
        else:
            out = unpool(features, kernel_map) if self.is_transpose else pool(features, kernel_map, how)
        return SparseTensor._on(out, key, input._manager)

    def _way(self, kernel_maps: KernelMapCache, fine: CoordinateMap, coarse: CoordinateMap) -> KernelMap:
        if self.kernel_generator._pools_cells():
            return kernel_maps.between(fine, coarse, None)
        return super()._way(kernel_maps, fine, coarse)


class _Pooling(MinkowskiPoolingBase):
    """One whose class says how it reduces."""

    @keywords()
    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        SlidingLayer.__init__(self, kernel_size, stride, dilation, kernel_generator, False, dimension)


class MinkowskiSumPooling(_Pooling):
    """The sum of the rows in each window: features ``[N, C]`` to ``[M, C]``.

    The windows and the output's map are those of `MinkowskiConvolution`, and an empty window gives 0. When
    `kernel_size` is `stride` on every axis, the window is instead the cell of the inputs that round down to the output.

    Args:
        kernel_size: the window's extent: an int, or one for each axis.
        stride: the factor by which the tensor stride grows: an int, or one for each axis.
        dilation: the distance between the window's sites, in cells of the input: an int, or one for each axis.
        kernel_generator: a `KernelGenerator`, which takes the place of the three above.
        dimension: D, the number of spatial axes. It is required unless `kernel_generator` is given.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.MinkowskiSumPooling(kernel_size=3, dimension=1)(x).F.tolist()
        [[3.0], [3.0], [4.0]]
    """

    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(_Pooling):
    """The mean of the rows that are present in each window: features ``[N, C]`` to ``[M, C]``.

    The arguments and windows are those of `MinkowskiSumPooling`.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.MinkowskiAvgPooling(kernel_size=3, dimension=1)(x).F.tolist()
        [[1.5], [1.5], [4.0]]
    """


class MinkowskiMaxPooling(_Pooling):
    """The channel-wise maximum of the rows in each window: features ``[N, C]`` to ``[M, C]``.

    The arguments and windows are those of `MinkowskiSumPooling`. A maximum's gradient goes to one winner.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> y = ME.MinkowskiMaxPooling(kernel_size=2, stride=2, dimension=1)(x)
        >>> y.dense()[0].tolist()
        [[[2.0, 4.0]]]
    """

    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Adds each row to every output in its window: features ``[N, C]`` to ``[M, C]`` on a finer map.

    It is a `MinkowskiConvolutionTranspose` whose taps are the identity, with that layer's output map. When
    `kernel_size` is `stride` on every axis, each output gets a copy of its cell's row.

    Args:
        kernel_size: the window's extent: an int, or one for each axis.
        stride: the factor by which the tensor stride shrinks: an int, or one for each axis.
        dilation: the distance between the window's sites, in cells of the output: an int, or one for each axis.
        kernel_generator: a `KernelGenerator`, which takes the place of the three above.
        expand_coordinates: whether the output is on a new map even if the manager has one at that tensor stride.
        dimension: D, the number of spatial axes. It is required unless `kernel_generator` is given.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> pooled = ME.MinkowskiSumPooling(2, 2, dimension=1)(x)
        >>> ME.MinkowskiPoolingTranspose(2, 2, dimension=1)(pooled).F.tolist()
        [[3.0], [3.0], [4.0]]
    """

    is_transpose = True

    @keywords()
    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        SlidingLayer.__init__(self, kernel_size, stride, dilation, kernel_generator, expand_coordinates, dimension)

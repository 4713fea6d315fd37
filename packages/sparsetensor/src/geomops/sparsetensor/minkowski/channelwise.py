"""The channel-wise convolution."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import PerAxis, checked_channels
from .._core.pooling import convolve_channelwise
from .._runtime.checks import AUTOCAST
from .._runtime.watchers import eager
from .construction import require_row_each
from .convolution import WeightedLayer
from .kernel import KernelGenerator
from .left_out import keywords
from .sliding import Target
from .tensor import SparseTensor


class MinkowskiChannelwiseConvolution(WeightedLayer):
    """A convolution that keeps channels apart: features ``[N, C]`` to ``[M, C]``.

    ``out[q] = bias + sum(input[q + offset[k]] * kernel[k])``. The offsets and the output's map are those of
    `MinkowskiConvolution`.

    Args:
        in_channels: C, the number of channels.
        kernel_size: the kernel's extent: an int, or one for each axis.
        stride: the factor by which the tensor stride grows: an int, or one for each axis.
        dilation: the distance between taps, in cells of the input: an int, or one for each axis.
        bias: whether to add a learnt bias to every output row.
        kernel_generator: a `KernelGenerator`, which takes the place of `kernel_size`, `stride` and `dilation`.
        dimension: D, the number of spatial axes. It is required unless `kernel_generator` is given.

    Attributes:
        kernel: ``[K, C]`` for K taps.
        bias: ``[1, C]``, or None.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> conv = ME.MinkowskiChannelwiseConvolution(1, kernel_size=3, dimension=1)
        >>> _ = conv.load_state_dict({"kernel": torch.tensor([[1.0], [10.0], [100.0]])})
        >>> conv(x).F.tolist()
        [[210.0], [21.0], [40.0]]
    """

    @keywords()
    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = -1,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)
        channels = checked_channels(in_channels, "in_channels")
        self._make_parameters(channels, channels, (self.kernel_generator.kernel_volume, channels), bias)

    @property
    def kernel_shape(self) -> tuple[int, int]:
        """``[K, C]``."""
        return self.kernel_generator.kernel_volume, self.in_channels

    @eager
    @keywords(coords="coordinates")
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Features ``[N, C]`` to ``[M, C]``. `coordinates` chooses the output's map: a key or a tensor of the input's
        manager, or int32 ``[M, 1 + D]`` rows to insert."""
        features = self._checked_features(input)
        kernel: Tensor = self.kernel
        bias: Tensor | None = self.bias
        kind = "cuda" if features.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
            features, kernel = (each.to(dtype) if each.dtype in AUTOCAST else each for each in (features, kernel))
            bias = bias.to(dtype) if bias is not None and bias.dtype in AUTOCAST else bias
        key, kernel_map = self._route(input, coordinates)
        require_row_each(features, kernel_map.fine)
        return SparseTensor._on(convolve_channelwise(features, kernel, bias, kernel_map), key, input._manager)


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """`MinkowskiChannelwiseConvolution`, with the name and arguments that ConvNeXt-V2's fork of MinkowskiEngine has.

    It takes features ``[N, C]`` to ``[M, C]``. `convolution_mode` and `use_cuda_kernel` are hints that change nothing.
    """

    @keywords()
    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = -1,
        use_cuda_kernel: bool = True,
    ) -> None:
        super().__init__(in_channels, kernel_size, stride, dilation, bias, kernel_generator, dimension)
        self.convolution_mode, self.use_cuda_kernel = convolution_mode or self.convolution_mode, use_cuda_kernel

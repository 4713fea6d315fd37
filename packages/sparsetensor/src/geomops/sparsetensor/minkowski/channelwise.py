"""The channel-wise convolution."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.arguments import PerAxis, checked_channels
from .._core.pooling import convolve_channelwise
from .._runtime.checks import AUTOCAST
from .._runtime.watchers import eager
from .construction import require_row_each
from .convolution import WeightedLayer
from .kernel import KernelGenerator
from .sliding import Target
from .tensor import SparseTensor


class MinkowskiChannelwiseConvolution(WeightedLayer):
    """A convolution that keeps channels apart: `kernel` is `[K, C]`, and multiplies element by element."""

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

    @eager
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

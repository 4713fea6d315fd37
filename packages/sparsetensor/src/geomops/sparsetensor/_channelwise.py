"""The channel-wise convolution."""

from __future__ import annotations

import torch

from ._construction import require_row_each
from ._convolution import WeightedLayer, checked_channels
from ._eager import eager
from ._kernels import KernelGenerator
from ._keys import PerAxis
from ._runtime import FLOATING
from ._sliding import Target
from ._sparse_tensor import SparseTensor
from ._window_ops import Direction, window_sum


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
        operands = [features, self.kernel, self.bias]
        kind = "cuda" if features.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
            operands = [
                each.to(dtype) if each is not None and each.dtype in FLOATING[:3] else each for each in operands
            ]
        key, window = self._route(input, coordinates)
        require_row_each(features, window.fine)
        back = window.back() if features.requires_grad and torch.is_grad_enabled() else Direction()
        return SparseTensor._on(window_sum(*operands, *window.ahead(), *back), key, input._manager)
